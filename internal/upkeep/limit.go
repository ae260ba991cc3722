package upkeep

import "context"

// maxScans is how many audits, confirmations and backfills read etcd at once. One place is kept
// for confirmations, so that no number of stuck backfills can hold up a cache's events.
const maxScans = 4

// Urgency says whether a scan may wait behind the others.
type Urgency bool

const (
	// Deferrable is for audits and backfills.
	Deferrable Urgency = false
	// Urgent is for a confirmation, before which a cache applies no change.
	Urgent Urgency = true
)

// limit has a token in all for each scan under way, and another in deferrable unless it is urgent.
type limit struct{ all, deferrable chan struct{} }

func newLimit() limit {
	return limit{all: make(chan struct{}, maxScans), deferrable: make(chan struct{}, maxScans-1)}
}

// Scan waits for a place among the cluster's background scans, and calls scan in it.
func (s *Scheduler) Scan(ctx context.Context, urgency Urgency, scan func() error) error {
	if urgency == Urgent {
		return holding(ctx, s.limit.all, scan)
	}
	return holding(ctx, s.limit.deferrable, func() error { return holding(ctx, s.limit.all, scan) })
}

func holding(ctx context.Context, places chan struct{}, work func() error) error {
	select {
	case places <- struct{}{}:
		defer func() { <-places }()
		return work()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
