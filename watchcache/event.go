package watchcache

import (
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/watch"
)

// event is one key's change. before is nil for a creation, and after for a deletion.
type event struct {
	before, after *Entry
	revision      int64
	time          time.Time
	// digestBefore is that of the whole resource.
	digestBefore uint64
	// bytes is what only this event and earlier ones keep alive: see footprint.
	bytes int64
	// following counts the later events of the same revision.
	following int32
	// ownsAfter is set for a backfilled event whose after nothing else has.
	ownsAfter bool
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

// retire is called when history lets the event go, and with it the version that it replaced.
func (ev *event) retire() {
	ev.before.retire()
	ev.departed.Load().retire()
	if ev.ownsAfter {
		ev.after.retire()
	}
}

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
			if ev.before.forms.Load() == retired {
				ev.departed.Load().retire()
			}
		}
		return delivery{kind: watch.Deleted, entry: ev.departed.Load()}
	}
	return delivery{}
}

func (d delivery) weight() int64 { return d.entry.weight() + d.previous.weight() }

func (d delivery) eventFor(w *Watcher) watch.Event {
	return watch.Event{Type: d.kind, Object: &eventObject{entry: d.entry, previous: d.previous, voided: w.voided}}
}
