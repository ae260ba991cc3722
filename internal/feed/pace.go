package feed

import "time"

const (
	// A request that could bring nothing new is repeated at growing intervals, however many ask.
	minProgressInterval = 2 * time.Millisecond
	maxProgressInterval = 100 * time.Millisecond
	// idleInterval is how soon a caller looks again who needs no request.
	idleInterval = 10 * time.Millisecond
)

// Need is a caller who wants a revision, when the watch has received another and the store is known
// to have a third.
type Need struct{ Wanted, Received, Known int64 }

// Pace spaces out the progress requests of one watch, which a store may drop. The zero value has sent none.
type Pace struct {
	last     Need
	at       time.Time
	interval time.Duration
}

// Allow reports whether to send a request, and how soon another would be allowed. One goes at once if
// the last was met, or was sent before the revision was known to exist. Otherwise it is a repetition,
// perhaps on behalf of a revision that the store will never reach.
func (p *Pace) Allow(need Need, now time.Time) (send bool, again time.Duration) {
	switch {
	case need.Received >= p.last.Wanted, p.last.Known < need.Wanted && need.Wanted <= need.Known:
		p.interval = minProgressInterval
	case now.Sub(p.at) >= p.interval:
		p.interval = min(2*p.interval, maxProgressInterval)
	default:
		return false, p.interval - now.Sub(p.at)
	}
	p.last, p.at = need, now
	return true, p.interval
}
