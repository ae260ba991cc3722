// Package schedule paces what the caches on one store, such as an etcd cluster, ask of it unprompted.
//
// Left to itself each cache would poll, and all would audit at the same moment after an
// outage. A [Scheduler] reads the revision once for all of them, lets them catch up a few at a time, runs
// their periodic audits one by one, and limits the scans that no client has asked for.
//
// All work reaches it as functions.
package schedule

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/pause"
	"github.com/crowsnest/crowsnest/internal/worker"
)

// Member is one cache.
type Member struct {
	// Current reads the store's revision, and Revision returns the cache's.
	Current  func(context.Context) (int64, error)
	Revision func() int64
	// OnBeat is called at each heartbeat, by one goroutine for all members. It must not block.
	OnBeat func(Beat)
	// Audit is called once an AuditInterval, or never if that is zero.
	Audit         func()
	AuditInterval time.Duration

	// Each of these belongs to one of the scheduler's two goroutines.
	lastCatchUp int64 // the number of the beat at which the member was last told to catch up
	auditAt     time.Time
}

// Scheduler serves the members of one store for as long as Run lasts.
type Scheduler struct {
	store     string
	heartbeat time.Duration
	compacted func() int64
	// scans has a place for each scan under way, and deferrable another unless it is urgent.
	scans, deferrable *semaphore.Weighted
	joined            worker.Signal

	mu      sync.Mutex // guards members
	members []*Member
}

// New takes the name of the store, the time between heartbeats, and a function that returns the last revision
// announced for compaction.
func New(store string, heartbeat time.Duration, compacted func() int64) *Scheduler {
	return &Scheduler{store: store, heartbeat: heartbeat, compacted: compacted, joined: worker.NewSignal(),
		scans: semaphore.NewWeighted(maxScans), deferrable: semaphore.NewWeighted(maxScans - 1)}
}

// Run returns when ctx has ended and no member is being called.
func (s *Scheduler) Run(ctx context.Context) {
	var wg sync.WaitGroup
	wg.Go(func() { s.audit(ctx) })
	s.beat(ctx)
	wg.Wait()
}

// Join adds a member. A call that is under way may outlast leave.
func (s *Scheduler) Join(m *Member) (leave func()) {
	m.auditAt = time.Now().Add(wait.Jitter(m.AuditInterval, auditJitter))
	s.mu.Lock()
	defer s.mu.Unlock()
	s.members = append(s.members, m)
	s.joined.Send()
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.members = slices.DeleteFunc(s.members, func(other *Member) bool { return other == m })
	}
}

func (s *Scheduler) all() []*Member {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.members)
}

// auditJitter spreads out the audits of caches that were filled together.
const auditJitter = 0.2

// audit runs the periodic audits, one at a time.
func (s *Scheduler) audit(ctx context.Context) {
	for ctx.Err() == nil {
		var due <-chan time.Time
		if m := s.nextToAudit(); m != nil {
			if !m.auditAt.After(time.Now()) {
				m.Audit()
				m.auditAt = time.Now().Add(wait.Jitter(m.AuditInterval, auditJitter))
				continue
			}
			due = time.After(time.Until(m.auditAt))
		}
		select {
		case <-due:
		case <-s.joined:
		case <-ctx.Done():
		}
	}
}

func (s *Scheduler) nextToAudit() (next *Member) {
	for _, m := range s.all() {
		if m.AuditInterval > 0 && (next == nil || m.auditAt.Before(next.auditAt)) {
			next = m
		}
	}
	return next
}

// maxScans is how many audits, confirmations and backfills read the store at once. One place is kept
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

// Scan waits for a place among the background scans, and calls scan in it.
func (s *Scheduler) Scan(ctx context.Context, urgency Urgency, scan func() error) error {
	if urgency == Deferrable {
		if s.deferrable.Acquire(ctx, 1) != nil {
			return context.Cause(ctx)
		}
		defer s.deferrable.Release(1)
	}
	if s.scans.Acquire(ctx, 1) != nil {
		return context.Cause(ctx)
	}
	defer s.scans.Release(1)
	return scan()
}

const (
	// A quiet cache has to follow the store's revision, or its stream could not resume after a
	// compaction. Each catches up at least once in beatsPerRound heartbeats, and a server with
	// few resources can afford minCatchUps at each.
	beatsPerRound = 12
	minCatchUps   = 8

	// minBeatTimeout keeps a short heartbeat from taking a busy store for a lost one.
	minBeatTimeout = 5 * time.Second
	// beatReaders is how many members may fail to read the revision before the fault is the
	// cluster's. One alone may just have lost its rights.
	beatReaders = 3
)

// Beat is what a heartbeat tells one member.
type Beat struct {
	// Revision is the store's, unless Err says why it could not be read.
	Revision int64
	Err      error
	// CatchUp says that the member is to ask for progress.
	CatchUp bool
}

func (s *Scheduler) beat(ctx context.Context) {
	logger, failing := klog.FromContext(ctx), false
	for number := int64(1); pause.For(ctx, s.heartbeat); number++ {
		members := s.all()
		if len(members) == 0 {
			continue
		}
		revision, err := s.current(ctx, members, number)
		switch {
		case ctx.Err() != nil:
			return
		case err != nil && !failing:
			logger.Error(err, "Cannot read "+s.store+"'s revision, so no cache can tell whether it is current")
		case err == nil && failing:
			logger.Info("The revision of " + s.store + " can be read again")
		}
		failing = err != nil

		positions := make([]position, len(members))
		for i, m := range members {
			positions[i] = position{revision: m.Revision(), lastCatchUp: m.lastCatchUp}
		}
		for _, i := range dueToCatchUp(positions, revision, s.compacted()) {
			members[i].lastCatchUp = number
		}
		for _, m := range members {
			m.OnBeat(Beat{Revision: revision, Err: err, CatchUp: m.lastCatchUp == number})
		}
	}
}

func (s *Scheduler) current(ctx context.Context, members []*Member, number int64) (revision int64, err error) {
	ctx, cancel := context.WithTimeout(ctx, max(s.heartbeat, minBeatTimeout))
	defer cancel()
	for i := range min(beatReaders, len(members)) {
		if revision, err = members[(int(number)+i)%len(members)].Current(ctx); err == nil {
			return revision, nil
		}
	}
	return 0, err
}

// position is what decides whether a member is told to catch up.
type position struct{ revision, lastCatchUp int64 }

// dueToCatchUp returns the indexes of the members that catch up at this beat: of those behind the store, the
// ones that have waited longest, and all that compaction has overtaken.
func dueToCatchUp(members []position, current, compacted int64) []int {
	var behind []int
	for i, m := range members {
		if m.revision < current {
			behind = append(behind, i)
		}
	}
	slices.SortStableFunc(behind, func(a, b int) int { return cmp.Compare(members[a].lastCatchUp, members[b].lastCatchUp) })
	quota := max(minCatchUps, (len(members)+beatsPerRound-1)/beatsPerRound)
	var chosen []int
	for place, i := range behind {
		if place < quota || members[i].revision < compacted {
			chosen = append(chosen, i)
		}
	}
	return chosen
}
