package watchcache

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/crowsnest/crowsnest/internal/ledger"
	"github.com/crowsnest/crowsnest/ringbuffer"
)

const (
	// maxPin is how much longer than the window history waits for a watcher that is starting.
	maxPin = 10 * time.Minute
	// A bulk revision that does not fit stays until nobody has read it for bulkPause, or for maxBulkStay.
	bulkPause   = 2 * time.Second
	maxBulkStay = time.Minute
)

// history is every event after the floor revision, in order. The writer appends to it; dispatch
// and watchers that are catching up read it, each at its own position. It loses only whole
// revisions, and none that dispatch has yet to read.
type history struct {
	account              *ledger.Account
	window               time.Duration
	minEvents, maxEvents int
	// undispatched is dispatch's position, and activity is signalled when events are dropped.
	undispatched *atomic.Int64
	activity     activity
	retention    *retention
	// clogged is set when undispatched events have kept history from shrinking.
	clogged atomic.Bool
	// bulkReadAt is when the bulk revision was last read, in Unix nanoseconds.
	bulkReadAt atomic.Int64

	mu     sync.RWMutex // guards the fields below
	events ringbuffer.Buffer[*event]
	floor  int64
	// trimmed is set once anything has been dropped, after which the past stays closed.
	trimmed bool
	bulk    bulkRevision
}

// bulkRevision is the largest revision in history that has more events than a channel takes.
//
// Even the promptest watcher gets such a one from history, and it may be larger than all that
// history may hold. Its entries were live objects a moment ago, so they may stay a moment longer.
type bulkRevision struct{ start, end, bytes int64 }

// spared reports whether the bulk revision stays, when it is the oldest of a history that is too large.
func (b bulkRevision) spared(total, target int64, age, unread time.Duration) bool {
	return b.bytes > target/2 && total-b.bytes <= target && unread < bulkPause && age < maxBulkStay
}

func countFollowing(events []*event) {
	for i := len(events) - 2; i >= 0; i-- {
		if events[i].revision == events[i+1].revision {
			events[i].following = events[i+1].following + 1
		}
	}
}

func sizeOf(events []*event) (bytes int64) {
	for _, ev := range events {
		bytes += ev.size()
	}
	return bytes
}

// append adds whole revisions, and returns the position after them.
func (h *history) append(events []*event) int64 {
	countFollowing(events)
	h.mu.Lock()
	defer h.mu.Unlock()
	for len(events) > 0 {
		revision := events[:1+events[0].following]
		start, bytes := h.events.End(), sizeOf(revision)
		for _, ev := range revision {
			h.events.Push(ev)
		}
		if len(revision) > narrowBuffer && (bytes >= h.bulk.bytes || h.bulk.start < h.events.Start()) {
			h.bulk = bulkRevision{start: start, end: h.events.End(), bytes: bytes}
		}
		h.account.Add(bytes)
		events = events[len(revision):]
	}
	return h.events.End()
}

// prepend adds every event in (floor, upTo], if upTo is where history still begins.
func (h *history) prepend(events []*event, floor, upTo int64) {
	countFollowing(events)
	bytes := sizeOf(events)
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.trimmed || h.floor != upTo {
		return
	}
	for i := len(events) - 1; i >= 0; i-- {
		h.events.PushFront(events[i])
	}
	h.account.Add(bytes)
	h.floor = floor
}

// after returns the position of the first event after the revision, unless some of those are gone.
func (h *history) after(revision int64) (int64, bool) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return h.events.Search(func(ev *event) bool { return ev.revision > revision }), revision >= h.floor
}

// revisionBefore returns the revision of the event before the position, or the floor if that is gone.
func (h *history) revisionBefore(position int64) int64 {
	h.mu.RLock()
	defer h.mu.RUnlock()
	if position <= h.events.Start() {
		return h.floor
	}
	return h.events.At(position - 1).revision
}

// read appends the events at [from, to) to dst, unless some of those are gone.
func (h *history) read(dst []*event, from, to int64) ([]*event, bool) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	if from < h.events.Start() {
		return dst, false
	}
	if from < h.bulk.end && to > h.bulk.start {
		h.bulkReadAt.Store(time.Now().UnixNano())
	}
	return h.events.AppendTo(dst, from, to), true
}

// limitEvents enforces the bound on the number of events.
func (h *history) limitEvents() {
	h.dropWhile(true, func(*event) bool { return h.events.Len() > h.maxEvents })
}

// giveWay enforces the budget.
func (h *history) giveWay(target int64) {
	now := time.Now()
	h.dropWhile(true, func(oldest *event) bool {
		total, unread := h.account.Bytes(), now.Sub(time.Unix(0, h.bulkReadAt.Load()))
		return total > target && (h.events.Start() != h.bulk.start || !h.bulk.spared(total, target, now.Sub(oldest.time), unread))
	})
}

// expire enforces the bound on age. It keeps the events from the position pinned on for longer.
func (h *history) expire(now time.Time, pinned int64) {
	h.dropWhile(false, func(oldest *event) bool {
		lifetime := h.window
		if oldest.revisionEnd(h.events.Start()) > pinned {
			lifetime += maxPin
		}
		return h.events.Len() > h.minEvents && now.Sub(oldest.time) > lifetime
	})
}

// close is for when all has been dispatched.
func (h *history) close() {
	h.mu.Lock()
	h.trimmed = true
	h.mu.Unlock()
	h.dropWhile(false, func(*event) bool { return true })
	h.account.Close()
}

// dropWhile drops the oldest revision for as long as unwanted, which is called under the lock, says
// so of its first event. The floor rises with that event, and the rest may follow in later steps.
func (h *history) dropWhile(urgent bool, unwanted func(oldest *event) bool) {
	var dropped []*event
	for more := true; more; dropped = dropped[:0] {
		h.retention.during(func() ([]*event, int64) {
			h.mu.Lock()
			defer h.mu.Unlock()
			first := h.events.Start()
			for more && len(dropped) < evictionStep {
				if more = h.mayDrop(urgent, unwanted); more {
					ev := h.events.Pop()
					h.floor, h.trimmed = ev.revision, true
					h.account.Add(-ev.size())
					dropped = append(dropped, ev)
				}
			}
			return dropped, first
		})
		for _, ev := range dropped {
			ev.retire()
		}
		if len(dropped) > 0 {
			h.activity.signal()
		}
	}
}

func (h *history) mayDrop(urgent bool, unwanted func(*event) bool) bool {
	if h.events.Len() == 0 {
		return false
	}
	switch oldest := h.events.At(h.events.Start()); {
	case oldest.revision == h.floor:
		return true
	case !unwanted(oldest):
		return false
	case h.events.Start() < h.undispatched.Load():
		return true
	case urgent:
		h.clogged.Store(true)
	}
	return false
}

// extent describes history at one moment.
type extent struct {
	start, floor int64
	events       int
	trimmed      bool
}

func (h *history) extent() extent {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return extent{start: h.events.Start(), floor: h.floor, events: h.events.Len(), trimmed: h.trimmed}
}
