package watchcache

import (
	"math"
	"sync"
	"sync/atomic"
	"time"

	stock "k8s.io/apiserver/pkg/storage/cacher/metrics"

	"github.com/crowsnest/crowsnest/bookmark"
	"github.com/crowsnest/crowsnest/internal/apiwatch"
	"github.com/crowsnest/crowsnest/internal/quota"
	"github.com/crowsnest/crowsnest/internal/telemetry"
)

// dispatchChunk is how many events are dispatched under one hold of the lock, rounded up to a
// whole revision.
const dispatchChunk = 32

// dispatcher sends history to the live watchers, and keeps track of the others. It never waits
// for a watcher: one whose channel is full is left to catch up, and one whose selector is costly
// serves itself. Nothing whose cost a client chooses runs under its lock.
type dispatcher struct {
	config   Config
	history  *history
	metrics  *telemetry.Resource
	activity activity

	// position is the first event not yet dispatched. It is always at the start of a revision,
	// and changes only under mu.
	position atomic.Int64

	backlogs  backlogs
	retention *retention

	mu        sync.Mutex // guards the fields below, and the watchers' states
	places    *quota.Quota
	revision  int64 // live watchers have had everything up to here
	audience  audience
	behind    map[*Watcher]struct{} // the starting and lagging ones
	counts    [ended]int
	bookmarks *bookmark.Schedule[*Watcher]
	delay     *bookmark.Delay
	closedBy  error
	events    []*event // scratch
	groups    []*group // scratch
}

func newDispatcher(config Config, declared []attribute, history *history, metrics *telemetry.Resource, activity activity) *dispatcher {
	d := &dispatcher{
		config:    config,
		history:   history,
		metrics:   metrics,
		activity:  activity,
		audience:  newAudience(config.Prefix, declared),
		places:    quota.New(config.MaxWatchers, config.Resource.String(), "watchers"),
		backlogs:  backlogs{budget: config.Budget.ledger.Limit()},
		behind:    map[*Watcher]struct{}{},
		bookmarks: bookmark.NewSchedule[*Watcher](config.BookmarkInterval),
		delay:     bookmark.NewDelay(config.BookmarkDelay),
	}
	d.retention = newRetention(d, config.Budget.ledger)
	// Only upkeep may withdraw events.
	d.backlogs.account = config.Budget.ledger.Open(func(int64) { activity.signal() })
	return d
}

// advance dispatches everything up to the snapshot.
func (d *dispatcher) advance(s *Snapshot) {
	for d.advanceChunk(s) {
	}
}

// skipTo does the work of advance if there are no watchers, which saves waking a goroutine for it.
func (d *dispatcher) skipTo(s *Snapshot) bool {
	if !d.mu.TryLock() {
		return false
	}
	defer d.mu.Unlock()
	if len(d.audience.groups) > 0 {
		return false
	}
	d.metrics.Dispatched.Add(float64(s.position - d.position.Swap(s.position)))
	d.revision = s.revision
	return true
}

func (d *dispatcher) advanceChunk(s *Snapshot) (more bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	from := d.position.Load()
	if from >= s.position {
		d.revision = max(d.revision, s.revision)
		return false
	}
	// History keeps what is undispatched, so these reads cannot fail.
	to := min(s.position, from+dispatchChunk)
	events, _ := d.history.read(d.events[:0], from, to)
	last := events[len(events)-1]
	events, _ = d.history.read(events, to, to+int64(last.following))

	for i, ev := range events {
		d.dispatch(ev, from+int64(i))
	}
	d.position.Store(from + int64(len(events)))
	d.revision = last.revision
	d.metrics.Dispatched.Add(float64(len(events)))
	clear(events)
	if len(events) <= 2*dispatchChunk {
		d.events = events
	}
	return true
}

func (d *dispatcher) dispatch(ev *event, position int64) {
	d.groups = d.audience.find(d.groups[:0], ev)
	defer clear(d.groups)
	// An unreadable event ends the watches that cover it, which is done on the way of catching up.
	unreadable := ev.unreadable()
	for _, g := range d.groups {
		if g.bell != nil {
			g.bell.ring(ev, position)
			continue
		}
		seen := ev.seenBy(g.selector)
		if seen.entry == nil && !unreadable {
			d.countFiltered(ev, g.selector, len(g.watchers))
			continue
		}
		weight := seen.weight()
		for _, w := range g.watchers {
			if w.state != live || ev.revision <= w.after {
				continue
			}
			if queued := len(w.result); !unreadable && w.offer(seen.eventFor(w)) {
				w.revisionEnd = ev.revisionEnd(position)
				w.noteSent(queued, weight, position)
			} else {
				d.metrics.Resync.Stalls.Inc()
				d.leaveBehind(w, lagging, position, nil)
			}
		}
	}
}

// countFiltered counts an event that the watchers with a selector did not get, if that is only because of their shard.
func (d *dispatcher) countFiltered(ev *event, s *Selector, watchers int) {
	if s.shard != nil && (s.matchesAnyShard(ev.before) || s.matchesAnyShard(ev.after)) {
		stock.WatchFilteredEventsTotal.WithLabelValues(d.metrics.Group, d.metrics.Resource).Add(float64(watchers))
	}
}

// sendBookmarks returns when the next is due, or zero, and whether one had to be put off.
func (d *dispatcher) sendBookmarks(now time.Time, latest *Snapshot) (next time.Time, overdue bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.position.Load() >= latest.position {
		d.revision = max(d.revision, latest.revision)
	}
	revision := max(d.delay.Revision(now, d.revision), d.history.revisionBefore(d.position.Load()))
	d.bookmarks.Offer(now, func(w *Watcher) bool {
		queued := len(w.result)
		sent := w.upToDate() && w.mayBookmark() && d.revision >= w.after && w.offer(bookmark.At(d.config.NewFunc(), max(revision, w.after)))
		if sent {
			w.noteSent(queued, 0, d.position.Load())
		}
		overdue = overdue || !sent
		return sent
	})
	return d.bookmarks.Next(now), overdue
}

// firstStarting returns the earliest position of a watcher that is starting.
func (d *dispatcher) firstStarting() int64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	first := int64(math.MaxInt64)
	for w := range d.behind {
		if w.state == starting {
			first = min(first, w.position.Load())
		}
	}
	return first
}

func (d *dispatcher) census() [ended]int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.counts
}

// close ends all watches, and refuses new ones.
func (d *dispatcher) close(cause error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if cause == nil {
		cause = errClosed
	}
	d.closedBy = cause
	var all []*Watcher
	for _, g := range d.audience.groups {
		all = append(all, g.watchers...)
	}
	_, ifBookmarked := cause.(apiwatch.IfBookmarked)
	for _, w := range all {
		if ifBookmarked && !w.bookmarked {
			d.end(w, errClosed)
		} else {
			d.end(w, cause)
		}
	}
}
