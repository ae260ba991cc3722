// Package history keeps a cache's recent events, in order.
package history

import (
	"cmp"
	"slices"
	"sort"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/crowsnest/crowsnest/internal/compact"
	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/ringbuffer"
	"github.com/crowsnest/crowsnest/watchcache/internal/entry"
)

const (
	// MaxPin is how much longer than the window history waits for a watcher that is starting.
	MaxPin = 10 * time.Minute
	// A bulk revision that does not fit stays until nobody has read it for bulkPause, or for maxBulkStay.
	bulkPause   = 2 * time.Second
	maxBulkStay = time.Minute
)

// Limits keep events for Window, and the last MinEvents for longer, but never more than MaxEvents.
type Limits struct {
	Window               time.Duration
	MinEvents, MaxEvents int
}

// History is every event after the floor revision. The writer appends to it, and readers each have a
// position in it. It loses only whole revisions.
type History struct {
	limits  Limits
	account *memory.Account
	entries *entry.Factory
	// bulkReadAt is when the bulk revision was last read, in Unix nanoseconds.
	bulkReadAt atomic.Int64

	mu     sync.RWMutex // guards the fields below
	events ringbuffer.Buffer[*Event]
	floor  int64
	// trimmed is set once anything has been dropped, after which the past stays closed.
	trimmed bool
	bulk    bulkRevision
}

// bulkRevision is the largest revision in history that has several events.
//
// Even the promptest watcher may need history for such a one, and it may be larger than all that
// history may hold. Its entries were live objects a moment ago, so they may stay a moment longer.
type bulkRevision struct{ start, end, bytes int64 }

// spared reports whether the bulk revision stays, when it is the oldest of a history that is too large.
func (b bulkRevision) spared(total, target int64, age, unread time.Duration) bool {
	return b.bytes > target/2 && total-b.bytes <= target && unread < bulkPause && age < maxBulkStay
}

func countFollowing(events []*Event) {
	for i := len(events) - 2; i >= 0; i-- {
		if events[i].Revision == events[i+1].Revision {
			events[i].following = events[i+1].following + 1
		}
	}
}

func sizeOf(events []*Event) (bytes int64) {
	for _, ev := range events {
		bytes += ev.bytes
	}
	return bytes
}

// New returns an empty history. It takes over from entries what is live no longer, and charges that to the account.
func New(limits Limits, account *memory.Account, entries *entry.Factory) *History {
	return &History{limits: limits, account: account, entries: entries}
}

// Start sets the floor, before there is any reader.
func (h *History) Start(floor int64) { h.floor = floor }

func (h *History) setSizes(events []*Event) {
	countFollowing(events)
	for _, ev := range events {
		ev.bytes = eventSize + h.entries.Release(ev.Before, ev.After)
	}
}

// Append adds whole revisions, and returns the position after them.
func (h *History) Append(events []*Event) int64 {
	// Additions come first, so that what the events hand from one entry to another is charged to none
	// of them, or only to the last.
	for _, ev := range events {
		h.entries.Hold(ev.After)
	}
	h.setSizes(events)

	h.mu.Lock()
	defer h.mu.Unlock()
	for len(events) > 0 {
		revision := events[:1+events[0].following]
		start, bytes := h.events.End(), sizeOf(revision)
		for _, ev := range revision {
			h.events.Push(ev)
		}
		if len(revision) > 1 && (bytes >= h.bulk.bytes || h.bulk.start < h.events.Start()) {
			h.bulk = bulkRevision{start: start, end: h.events.End(), bytes: bytes}
		}
		h.account.Add(bytes)
		events = events[len(revision):]
	}
	return h.events.End()
}

// Prepend adds every event in (floor, upTo], if upTo is where history still begins.
func (h *History) Prepend(events []*Event, floor, upTo int64, isLive func(*entry.Entry) bool) {
	replaced := make(map[*entry.Entry]bool, len(events))
	for _, ev := range events {
		h.entries.Hold(ev.Before)
		replaced[ev.Before] = true
	}
	h.setSizes(events)
	// A key's last version among them is a copy, which no later event accounts for, unless it is live still.
	for _, ev := range events {
		if ev.ownsAfter = ev.After != nil && !replaced[ev.After] && !isLive(ev.After); ev.ownsAfter {
			ev.bytes += ev.After.Bytes()
		}
	}

	h.mu.Lock()
	defer h.mu.Unlock()
	if h.trimmed || h.floor != upTo {
		return
	}
	for _, ev := range slices.Backward(events) {
		h.events.PushFront(ev)
	}
	h.account.Add(sizeOf(events))
	h.floor = floor
}

// After returns the position of the first event after the revision, unless some of those are gone.
// The event is nil if there is none yet.
func (h *History) After(revision int64) (position int64, next *Event, ok bool) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	start := h.events.Start()
	position = start + int64(sort.Search(h.events.Len(), func(i int) bool { return h.events.At(start+int64(i)).Revision > revision }))
	if position < h.events.End() {
		next = h.events.At(position)
	}
	return position, next, revision >= h.floor
}

// RevisionBefore returns the revision of the event before the position, or the floor if that is gone.
func (h *History) RevisionBefore(position int64) int64 {
	h.mu.RLock()
	defer h.mu.RUnlock()
	if position <= h.events.Start() {
		return h.floor
	}
	return h.events.At(position - 1).Revision
}

// Read appends the events at [from, to) to dst, unless some of those are gone.
func (h *History) Read(dst []*Event, from, to int64) ([]*Event, bool) {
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

// Extent describes history at one moment.
type Extent struct {
	Start, Floor int64
	Events       int
	// Open is set while Prepend can still lower the floor.
	Open bool
}

// Extent returns the present one.
func (h *History) Extent() Extent {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return Extent{Start: h.events.Start(), Floor: h.floor, Events: h.events.Len(), Open: !h.trimmed}
}

// Rule says whether the oldest revision is to go, given its first event. It is called under the lock.
type Rule func(h *History, oldest *Event) bool

// All is the rule of a cache that closes.
func All(*History, *Event) bool { return true }

// TooMany is the bound on the number of events.
func TooMany(h *History, _ *Event) bool { return h.events.Len() > h.limits.MaxEvents }

// OverBytes is the bound on memory.
func OverBytes(target int64, now time.Time) Rule {
	return func(h *History, oldest *Event) bool {
		total, unread := h.account.Bytes(), now.Sub(time.Unix(0, h.bulkReadAt.Load()))
		return total > target && (h.events.Start() != h.bulk.start || !h.bulk.spared(total, target, now.Sub(oldest.Time), unread))
	}
}

// Expired is the bound on age. It keeps the events from the position pinned on for longer.
func Expired(now time.Time, pinned int64) Rule {
	return func(h *History, oldest *Event) bool {
		lifetime := h.limits.Window
		if oldest.RevisionEnd(h.events.Start()) > pinned {
			lifetime += MaxPin
		}
		return h.events.Len() > h.limits.MinEvents && now.Sub(oldest.Time) > lifetime
	}
}

// Drop takes out up to memory.EvictionStep events from before a position, and returns them with the
// position of the first. The floor rises with a revision's first event, and the rest follows whatever
// the rule says, perhaps in a later call.
func (h *History) Drop(rule Rule, before int64) (dropped []*Event, first int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	first = h.events.Start()
	for len(dropped) < memory.EvictionStep && h.events.Start() < before {
		if oldest := h.events.At(h.events.Start()); oldest.Revision != h.floor && !rule(h, oldest) {
			break
		}
		ev := h.events.Pop()
		h.floor, h.trimmed = ev.Revision, true
		h.account.Add(-ev.bytes)
		dropped = append(dropped, ev)
	}
	return dropped, first
}

// Close makes Prepend do nothing from now on.
func (h *History) Close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.trimmed = true
}

// eventSize is an event and its place in history.
var eventSize = int64(compact.AllocSize(int(unsafe.Sizeof(Event{}))) + 8)

// Event is one key's change. Before is nil for a creation, and After for a deletion.
type Event struct {
	Before, After *entry.Entry
	Revision      int64
	Time          time.Time
	// DigestBefore is that of the whole resource.
	DigestBefore uint64

	// bytes is what only this event and earlier ones keep alive. History loses its oldest events first,
	// so memory that entries share is charged to the event that ends the last of its live users.
	bytes int64
	// following counts the later events of the same revision.
	following int32
	// ownsAfter is set for a backfilled event whose After nothing else has.
	ownsAfter bool
}

// Key is the key that changed.
func (ev *Event) Key() string { return cmp.Or(ev.After, ev.Before).Key() }

// RevisionEnd is the position after the event's revision, given the event's own.
func (ev *Event) RevisionEnd(position int64) int64 { return position + 1 + int64(ev.following) }

// Unreadable reports whether either version is.
func (ev *Event) Unreadable() bool {
	return ev.Before != nil && !ev.Before.Readable() || ev.After != nil && !ev.After.Readable()
}

// MaxBytes is the most that the event may keep alive once history has dropped it.
func (ev *Event) MaxBytes() int64 { return eventSize + entry.MaxBytes(ev.Before, ev.After) }

// Release calls release for the entries that leave the cache when history drops the event.
func (ev *Event) Release(release func(*entry.Entry)) {
	if ev.Before != nil {
		release(ev.Before)
	}
	if ev.ownsAfter {
		release(ev.After)
	}
}
