package watchcache

import (
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/crowsnest/crowsnest/ringbuffer"
)

// maxPin is how much longer than the window history waits for a watcher that is starting.
const maxPin = 10 * time.Minute

// event is one key's change. before is nil for a creation, and after for a deletion.
type event struct {
	before, after *Entry
	revision      int64
	time          time.Time
	// following counts the later events of the same revision.
	following int
	// bytes is what only this event and earlier ones keep alive: see footprint.
	bytes int64
	// departed is before under this revision, made when the first watcher needs it.
	departed atomic.Pointer[Entry]
}

func (ev *event) key() string {
	if ev.after != nil {
		return ev.after.key
	}
	return ev.before.key
}

// revisionEnd is the position after the event's revision, given the event's own.
func (ev *event) revisionEnd(position int64) int64 { return position + 1 + int64(ev.following) }

// size leaves out after, which is counted in the snapshot or as a later event's before.
func (ev *event) size() int64 { return ev.bytes }

func (ev *event) unreadable() bool {
	return ev.before != nil && ev.before.unreadable != nil || ev.after != nil && ev.after.unreadable != nil
}

// delivery is an event as the watchers with one selector see it. The zero value is no event.
type delivery struct {
	kind            watch.EventType
	entry, previous *Entry
}

func (ev *event) seenBy(selector *Selector) delivery {
	was, is := selector.matches(ev.before), selector.matches(ev.after)
	switch {
	case was && is:
		return delivery{kind: watch.Modified, entry: ev.after, previous: ev.before}
	case is:
		return delivery{kind: watch.Added, entry: ev.after}
	case was:
		if ev.departed.Load() == nil {
			ev.departed.CompareAndSwap(nil, ev.before.at(ev.revision))
		}
		return delivery{kind: watch.Deleted, entry: ev.departed.Load()}
	}
	return delivery{}
}

func (d delivery) event() watch.Event {
	return watch.Event{Type: d.kind, Object: &eventObject{entry: d.entry, previous: d.previous}}
}

// history is every event after the floor revision, in order. The writer appends to it; dispatch
// and watchers that are catching up read it, each at its own position. It loses only whole
// revisions, and none that dispatch has yet to read.
type history struct {
	budget               *Budget
	window               time.Duration
	minEvents, maxEvents int

	mu     sync.RWMutex // guards the fields below
	events ringbuffer.Buffer[*event]
	floor  int64
	bytes  int64
	// trimmed is set once anything has been dropped, after which the past stays closed.
	trimmed bool
}

func countFollowing(events []*event) {
	for i := len(events) - 2; i >= 0; i-- {
		if events[i].revision == events[i+1].revision {
			events[i].following = events[i+1].following + 1
		}
	}
}

// append adds whole revisions, and returns the position after them.
func (h *history) append(events []*event) int64 {
	countFollowing(events)
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, ev := range events {
		h.events.Push(ev)
		h.resize(ev.size())
	}
	return h.events.End()
}

// prepend adds every event in (floor, upTo], if upTo is where history still begins.
func (h *history) prepend(events []*event, floor, upTo int64) {
	countFollowing(events)
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.trimmed || h.floor != upTo {
		return
	}
	for i := len(events) - 1; i >= 0; i-- {
		h.events.PushFront(events[i])
		h.resize(events[i].size())
	}
	h.floor = floor
}

func (h *history) resize(by int64) {
	h.budget.resizeHistory(h.bytes, h.bytes+by)
	h.bytes += by
}

// after returns the position of the first event after the revision, unless some of those are gone.
func (h *history) after(revision int64) (int64, bool) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return h.events.Search(func(ev *event) bool { return ev.revision > revision }), revision >= h.floor
}

// read appends the events at [from, to) to dst, unless some of those are gone.
func (h *history) read(dst []*event, from, to int64) ([]*event, bool) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	if from < h.events.Start() {
		return dst, false
	}
	return h.events.AppendTo(dst, from, to), true
}

// shrink enforces the bounds on size, as far as it can without reaching the position
// undispatched. It reports whether that was enough.
func (h *history) shrink(undispatched int64) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	for h.events.Len() > h.maxEvents || h.budget.historyExceeds(h.bytes) {
		if h.events.Start() >= undispatched {
			return false
		}
		h.dropRevision()
	}
	return true
}

// expire enforces the bound on age. It keeps the events from the position pinned on for longer.
func (h *history) expire(now time.Time, pinned, undispatched int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for h.events.Len() > h.minEvents && h.events.Start() < undispatched {
		oldest, lifetime := h.events.At(h.events.Start()), h.window
		if h.events.Start()+int64(oldest.following) >= pinned {
			lifetime += maxPin
		}
		if now.Sub(oldest.time) <= lifetime {
			return
		}
		h.dropRevision()
	}
}

func (h *history) clear() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for h.events.Len() > 0 {
		h.dropRevision()
	}
	h.trimmed = true
}

func (h *history) dropRevision() {
	for {
		ev := h.events.Pop()
		h.resize(-ev.size())
		if ev.following == 0 {
			h.floor, h.trimmed = ev.revision, true
			return
		}
	}
}

// extent describes history at one moment.
type extent struct {
	start, floor, bytes int64
	events              int
	trimmed             bool
}

func (h *history) extent() extent {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return extent{start: h.events.Start(), floor: h.floor, bytes: h.bytes, events: h.events.Len(), trimmed: h.trimmed}
}
