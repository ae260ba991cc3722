package fanout

import (
	"cmp"
	"iter"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	stock "k8s.io/apiserver/pkg/storage/cacher/metrics"

	"github.com/crowsnest/crowsnest/bookmark"
	"github.com/crowsnest/crowsnest/internal/apiwatch"
	"github.com/crowsnest/crowsnest/internal/encoded"
	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/internal/quota"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/internal/worker"
	"github.com/crowsnest/crowsnest/watchcache/internal/history"
	"github.com/crowsnest/crowsnest/watchcache/internal/selector"
	"github.com/crowsnest/crowsnest/watchcache/internal/snapshot"
)

const (
	// dispatchStep is how many events are dispatched under one hold of the lock, rounded up to a
	// whole revision.
	dispatchStep = 32
	// NoticeTicks is how many ticks before a bookmark Options.BookmarksDue is called.
	NoticeTicks = 2
)

// Options say how a resource is watched. All are required, unless they say otherwise.
type Options struct {
	// Prefix starts every key, and ends with a slash.
	Prefix string
	// ReadError makes the error for a request that covers unreadable keys, or nil if there are none.
	ReadError func(iter.Seq2[string, error]) error
	// MaxWatchers bounds the watchers, and with that each user's share of them: see package quota.
	MaxWatchers      int
	BookmarkInterval time.Duration
	// BookmarkDelay, which is optional, is how old a revision without events must be for a bookmark to name it.
	BookmarkDelay time.Duration
	// BookmarksDue, which may be nil, is called about once a tick while some watcher's bookmark is nearly
	// due. That is the time to apply a recent revision. It is called under no lock, and must not block.
	BookmarksDue func()
}

// Tick is the time between two rounds of maintenance in a busy cache.
func (o Options) Tick() time.Duration { return min(time.Second, o.BookmarkInterval) }

// Config is what a Dispatcher works with.
type Config struct {
	Options
	NewFunc   func() runtime.Object
	Declared  []selector.Attribute
	Limits    history.Limits
	History   *history.History
	Snapshots *snapshot.Store
	Encoded   *encoded.Store
	Tracker   *memory.Tracker
	Metrics   *telemetry.Resource
	// Activity is sent when maintenance has something new to look after.
	Activity worker.Signal
}

// Dispatcher sends history to the live watchers, and keeps track of the others. It never waits
// for a watcher: one whose channel is full is left to catch up, and one whose selector is costly
// filters for itself. Nothing whose cost a client chooses runs under its lock.
type Dispatcher struct {
	Config
	// position is the first event not yet dispatched. It is always at the start of a revision,
	// and changes only under mu.
	position  atomic.Int64
	retention *retention
	quota     *quota.Quota
	// outboxShare is apart, because outboxes point to it.
	outboxShare *atomic.Int64

	mu        sync.Mutex // guards the fields below, and the watchers' states
	revision  int64      // live watchers have had everything up to here
	index     watcherIndex
	behind    map[*Watcher]struct{} // those that have a position which history must not pass
	counts    [ended + 1]int
	bookmarks *bookmark.Schedule[*Watcher]
	delay     *bookmark.Delay
	closedBy  error
	events    []*history.Event // scratch
	groups    []*group         // scratch
}

// New returns a dispatcher without watchers.
func New(config Config) *Dispatcher {
	d := &Dispatcher{
		Config:      config,
		outboxShare: new(atomic.Int64),
		index:       newWatcherIndex(config.Prefix, config.Declared),
		quota:       quota.New(config.MaxWatchers, config.Metrics.String(), "watchers"),
		behind:      map[*Watcher]struct{}{},
		bookmarks:   bookmark.NewSchedule[*Watcher](config.BookmarkInterval),
		delay:       bookmark.NewDelay(config.BookmarkDelay),
	}
	d.retention = newRetention(d)
	return d
}

// Dispatch sends every event up to the latest snapshot.
func (d *Dispatcher) Dispatch() {
	for s := d.Snapshots.Latest(); s != nil && d.step(s); {
	}
}

// SkipIfUnwatched does the work of Dispatch if there are no watchers, which saves waking a goroutine for it.
func (d *Dispatcher) SkipIfUnwatched() bool {
	if !d.mu.TryLock() {
		return false
	}
	defer d.mu.Unlock()
	if len(d.index.groups) > 0 {
		return false
	}
	s := d.Snapshots.Latest()
	d.Metrics.Dispatched.Add(float64(s.Position() - d.position.Swap(s.Position())))
	d.revision = s.Revision()
	return true
}

// Position is that of the first event which has not been dispatched.
func (d *Dispatcher) Position() int64 { return d.position.Load() }

func (d *Dispatcher) step(s *snapshot.Snapshot) (more bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	from := d.position.Load()
	if from >= s.Position() {
		return false
	}
	// History keeps what is undispatched, so these reads cannot fail.
	to := min(s.Position(), from+dispatchStep)
	events, _ := d.History.Read(d.events[:0], from, to)
	last := events[len(events)-1]
	events, _ = d.History.Read(events, to, last.RevisionEnd(to-1))
	for i, ev := range events {
		d.dispatch(ev, from+int64(i))
	}
	d.position.Store(from + int64(len(events)))
	d.revision = last.Revision
	d.Metrics.Dispatched.Add(float64(len(events)))
	if clear(events); len(events) <= 2*dispatchStep {
		d.events = events
	}
	return true
}

func (d *Dispatcher) dispatch(ev *history.Event, position int64) {
	d.groups = d.index.find(d.groups[:0], ev)
	defer clear(d.groups)
	// An unreadable event ends the watches that cover it, which is done on the way of catching up.
	unreadable := ev.Unreadable()
	for _, g := range d.groups {
		if g.notifier != nil {
			g.notifier.notify(ev, position)
			continue
		}
		seen := deliveryOf(ev, g.selector)
		if seen.entry == nil && !unreadable {
			d.countFiltered(ev, g.selector, len(g.watchers))
			continue
		}
		for _, w := range g.watchers {
			if w.state != live || ev.Revision <= w.after {
				continue
			}
			if unreadable || !w.out.offer(seen.eventFor(w), seen.bytes) {
				d.stall(w, position)
				continue
			}
			w.wakeSuspended()
			w.revisionEnd = ev.RevisionEnd(position)
			if oversized := seen.bytes > w.out.limit; oversized || w.behind {
				w.position.Store(position)
				d.setBehind(w, oversized)
			}
		}
	}
}

// stall makes a live watcher lag, from the position or from an oversized event that it has not read.
func (d *Dispatcher) stall(w *Watcher, position int64) {
	d.Metrics.Resync.Stalls.Inc()
	if w.out.oversized() {
		d.startCatchUp(w, lagging, w.pass)
		return
	}
	w.position.Store(position)
	d.startCatchUp(w, lagging, nil)
}

// countFiltered counts an event that the watchers with a selector did not get, if that is only because of their shard.
func (d *Dispatcher) countFiltered(ev *history.Event, sel *selector.Selector, watchers int) {
	if sel.Sharded() && (sel.MatchesAnyShard(ev.Before) || sel.MatchesAnyShard(ev.After)) {
		stock.WatchFilteredEventsTotal.WithLabelValues(d.Metrics.Group, d.Metrics.Resource).Add(float64(watchers))
	}
}

// SendBookmarks returns when the next is due, or zero, and whether one had to be put off.
func (d *Dispatcher) SendBookmarks(now time.Time) (next time.Time, overdue bool) {
	defer func() { d.announceBookmark(now, next) }()
	d.mu.Lock()
	defer d.mu.Unlock()
	if latest := d.Snapshots.Latest(); d.position.Load() >= latest.Position() {
		d.revision = latest.Revision()
	}
	revision := max(d.delay.Revision(now, d.revision), d.History.RevisionBefore(d.position.Load()))
	d.bookmarks.Offer(now, func(w *Watcher) bool {
		// Nothing else sends to a watcher that is up to date, for as long as the lock is held.
		upToDate := w.state == live || w.state == selfFiltering && w.notifier.caughtUp(w)
		sent := upToDate && d.revision >= w.after && w.out.offer(bookmark.At(d.NewFunc(), max(revision, w.after)), 0)
		if overdue = overdue || !sent; sent {
			w.wakeSuspended()
		}
		return sent
	})
	return d.bookmarks.Next(now), overdue
}

func (d *Dispatcher) announceBookmark(now, due time.Time) {
	if d.BookmarksDue != nil && !due.IsZero() && due.Sub(now) <= NoticeTicks*d.Tick() {
		d.BookmarksDue()
	}
}

// FirstStarting returns the earliest position of a watcher that is starting.
func (d *Dispatcher) FirstStarting() int64 {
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

// Pins returns what the watchers that are starting hold of old snapshots.
func (d *Dispatcher) Pins() (pins []snapshot.Pin) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for w := range d.behind {
		if w.pin != nil {
			pins = append(pins, *w.pin)
		}
	}
	return pins
}

// Watchers counts the open ones.
func (d *Dispatcher) Watchers() telemetry.Watchers {
	d.mu.Lock()
	defer d.mu.Unlock()
	return telemetry.Watchers{Starting: d.counts[starting], Live: d.counts[live] + d.counts[selfFiltering], Lagging: d.counts[lagging]}
}

// Close sends what is left, ends all watches with the cause or else cleanly, and refuses new ones.
func (d *Dispatcher) Close(cause error) {
	d.Dispatch()
	defer d.retention.close()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closedBy = cmp.Or(cause, errClosed)
	var all []*Watcher
	for _, g := range d.index.groups {
		all = append(all, g.watchers...)
	}
	_, ifBookmarked := cause.(apiwatch.IfBookmarked)
	for _, w := range all {
		if ifBookmarked && !w.bookmarked {
			d.end(w, errClosed)
		} else {
			d.end(w, d.closedBy)
		}
	}
}
