package history

import (
	"cmp"
	"time"
	"unsafe"

	"github.com/crowsnest/crowsnest/internal/compact"
	"github.com/crowsnest/crowsnest/watchcache/internal/entry"
)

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

// Released calls release for the entries that leave the cache when history drops the event.
func (ev *Event) Released(release func(*entry.Entry)) {
	if ev.Before != nil {
		release(ev.Before)
	}
	if ev.ownsAfter {
		release(ev.After)
	}
}
