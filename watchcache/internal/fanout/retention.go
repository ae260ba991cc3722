package fanout

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/internal/quota"
	"github.com/crowsnest/crowsnest/ringbuffer"
	"github.com/crowsnest/crowsnest/watchcache/internal/entry"
	"github.com/crowsnest/crowsnest/watchcache/internal/history"
)

const (
	// maxRetaining bounds the watchers that each dropped event is matched against. One user gets a share.
	maxRetaining = 1024
	// retainedSlot is what an event costs in one queue, with room for growth.
	retainedSlot = 32
)

// retention keeps other clients' writes from ending a selective watcher that is behind. When history
// drops events at such a watcher's position, those that concern it move to a queue of its own.
//
// A queue has every such event from the watcher's position to the start of history, because mu is held
// from before history drops any until they are queued. A queue that cannot is removed, and a watcher
// that history has passed and that has none gets 410.
type retention struct {
	dispatcher *Dispatcher
	account    *memory.Account
	// minPosition is at most the position of any selective watcher that is behind, and that history has
	// not passed. It changes under the dispatcher's lock.
	minPosition atomic.Int64

	mu      sync.Mutex // guards the fields below; taken before the dispatcher's lock and history's
	queues  map[*Watcher]*retainedQueue
	quota   *quota.Quota // one for each queue
	charges map[*history.Event]charge
	closed  bool
}

type retainedQueue struct {
	events ringbuffer.Buffer[retainedEvent]
	bytes  int64
	// since is when the watcher was first seen at position.
	position int64
	since    time.Time
}

type retainedEvent struct {
	*history.Event
	position int64
}

// charge counts an event once, however many queues have it.
type charge struct{ queues, bytes int64 }

func newRetention(d *Dispatcher) *retention {
	r := &retention{dispatcher: d, queues: map[*Watcher]*retainedQueue{}, charges: map[*history.Event]charge{}}
	r.quota = quota.New(maxRetaining, d.Metrics.String(), "queues")
	r.account = d.Tracker.Open(memory.Snapshots, r.evict)
	r.minPosition.Store(math.MaxInt64)
	return r
}

// DropHistory has history drop the dispatched events that the rule names. It calls release for the
// entries that leave the cache with them.
func (d *Dispatcher) DropHistory(rule history.Rule, release func(*entry.Entry)) {
	for more := true; more; {
		dropped := d.retention.drop(rule)
		for _, ev := range dropped {
			ev.Release(release)
		}
		more = len(dropped) == memory.EvictionStep
	}
}

func (r *retention) drop(rule history.Rule) []*history.Event {
	r.mu.Lock()
	defer r.mu.Unlock()
	d := r.dispatcher
	dropped, first := d.History.Drop(rule, d.position.Load())
	if len(dropped) == 0 || r.closed {
		return dropped
	}
	if end := first + int64(len(dropped)); r.minPosition.Load() < end {
		r.openQueues(dropped, first, end)
	}
	for w, q := range r.queues {
		for i := max(0, w.position.Load()-first); i < int64(len(dropped)); i++ {
			if w.mayWant(dropped[i]) {
				r.push(q, retainedEvent{dropped[i], first + i})
			}
		}
		if q.events.Len() > d.Limits.MaxEvents {
			r.remove(w)
		}
	}
	return dropped
}

// openQueues is for the watchers that stand among the dropped events.
func (r *retention) openQueues(dropped []*history.Event, first, end int64) {
	d, minPosition := r.dispatcher, int64(math.MaxInt64)
	d.mu.Lock()
	defer d.mu.Unlock()
	for w := range d.behind {
		switch position := w.position.Load(); {
		case !w.selective:
		case position >= end:
			minPosition = min(minPosition, position)
		case position >= first && r.queues[w] == nil && len(r.queues) < maxRetaining && r.quota.Take(w.client) == nil:
			r.queues[w] = &retainedQueue{position: position, since: dropped[position-first].Time}
		}
	}
	r.minPosition.Store(minPosition)
}

// mayWant is true of every event that the watcher would be sent, or that would end it.
func (w *Watcher) mayWant(ev *history.Event) bool {
	s := w.selector
	return ev.Revision > w.after && s.Covers(ev.Key()) && (ev.Unreadable() || s.MayMatch(ev.Before) || s.MayMatch(ev.After))
}

func (r *retention) push(q *retainedQueue, ev retainedEvent) {
	c := r.charges[ev.Event]
	if c.queues++; c.queues == 1 {
		c.bytes = ev.MaxBytes()
		r.account.Add(c.bytes)
	}
	r.charges[ev.Event] = c
	r.account.Add(retainedSlot)
	q.events.Push(ev)
	q.bytes += c.bytes
}

// trim takes out the events before the position.
func (r *retention) trim(q *retainedQueue, position int64) {
	for q.events.Len() > 0 && q.events.At(q.events.Start()).position < position {
		ev := q.events.Pop().Event
		c := r.charges[ev]
		q.bytes -= c.bytes
		r.account.Add(-retainedSlot)
		if c.queues--; c.queues > 0 {
			r.charges[ev] = c
		} else {
			delete(r.charges, ev)
			r.account.Add(-c.bytes)
		}
	}
}

func (r *retention) remove(w *Watcher) {
	r.trim(r.queues[w], math.MaxInt64)
	r.quota.Return(w.client)
	if delete(r.queues, w); len(r.queues) == 0 {
		r.charges = map[*history.Event]charge{} // A map does not shrink.
	}
}

// next is for a watcher that history has passed. It returns the watcher's next event, or else none at
// the start of history, or false if some are lost.
func (r *retention) next(w *Watcher) (retainedEvent, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	q := r.queues[w]
	if q == nil {
		return retainedEvent{}, false
	}
	if r.trim(q, w.position.Load()); q.events.Len() > 0 {
		return q.events.At(q.events.Start()), true
	}
	return retainedEvent{position: r.dispatcher.History.Extent().Start}, true
}

// evict removes the largest queues.
func (r *retention) evict(target int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, w := range slices.SortedFunc(maps.Keys(r.queues), func(a, b *Watcher) int { return cmp.Compare(r.queues[b].bytes, r.queues[a].bytes) }) {
		if r.account.Bytes() > target {
			r.remove(w)
		}
	}
}

// ReviewBehind notes which oversized events have been read. It removes the queues of the watchers that have caught
// up, ended, or stood still for as long as history itself would have waited. Then it ends the watches that
// have lost events. It reports whether any watcher is behind.
func (d *Dispatcher) ReviewBehind(now time.Time) bool {
	r := d.retention
	r.mu.Lock()
	defer r.mu.Unlock()
	d.mu.Lock()
	defer d.mu.Unlock()
	for w := range d.behind {
		if w.state == live && !w.out.oversized() {
			d.setBehind(w, false)
		}
	}
	start := d.History.Extent().Start
	for w, q := range r.queues {
		position, patience := w.position.Load(), d.Limits.Window
		if position != q.position || position >= start {
			q.position, q.since = position, now
		}
		if w.state == starting {
			patience += history.MaxPin
		}
		if !w.behind || now.Sub(q.since) > patience {
			r.remove(w)
		} else {
			r.trim(q, position)
		}
	}
	for w := range d.behind {
		if w.position.Load() < start && r.queues[w] == nil {
			d.end(w, errTooSlow)
		}
	}
	return len(d.behind) > 0
}

// close is for when all watches have been told to end.
func (r *retention) close() {
	r.mu.Lock()
	r.closed = true
	r.mu.Unlock()
	r.evict(-1)
}
