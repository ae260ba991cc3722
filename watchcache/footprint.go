package watchcache

import (
	"sync/atomic"
	"unsafe"

	"github.com/crowsnest/crowsnest/internal/compact"
)

// eventSize is an event and its place in history.
var eventSize = int64(compact.AllocSize(int(unsafe.Sizeof(event{}))) + 8)

// footprint counts the memory of the latest entries.
//
// Entries share memory: a base with their siblings, and more with other versions of their key. It
// counts here while any live entry uses it. The event that ends the last of those is then charged
// with it, and since history loses its oldest events first, that event is the last to need it.
type footprint struct {
	packer *compact.Packer
	shells atomic.Int64
}

func (f *footprint) add(e *Entry) {
	if e == nil {
		return
	}
	f.shells.Add(e.shellSize())
	if e.unreadable == nil {
		f.packer.Hold(e.packed.Load())
	}
}

// remove returns the bytes that are live no longer.
func (f *footprint) remove(e *Entry, revision int64) int64 {
	if e == nil {
		return 0
	}
	size := e.shellSize()
	f.shells.Add(-size)
	if e.unreadable == nil {
		size += int64(f.packer.Release(e.packed.Load(), revision))
	}
	return size
}

// replace is for a change without an event.
func (f *footprint) replace(old, e *Entry) {
	f.add(e)
	f.remove(old, 0)
}

// apply follows events, and sets their sizes. Additions come first, so that what the events hand
// from one entry to another is charged to none of them, or only to the last.
func (f *footprint) apply(events []*event) {
	for _, ev := range events {
		f.add(ev.after)
	}
	f.charge(events)
}

// backfill sets the sizes of events from before the fill, as if their entries had been live. A
// key's last version among them is a copy, which no later event accounts for, unless it is live still.
func (f *footprint) backfill(events []*event, latest *Snapshot) {
	replaced := make(map[*Entry]bool, len(events))
	for _, ev := range events {
		f.add(ev.before)
		replaced[ev.before] = true
	}
	f.charge(events)
	for _, ev := range events {
		if ev.ownsAfter = ev.after != nil && !replaced[ev.after] && latest.Get(ev.after.key) != ev.after; ev.ownsAfter {
			ev.bytes += ev.after.size()
		}
	}
}

func (f *footprint) charge(events []*event) {
	for _, ev := range events {
		ev.bytes = eventSize + f.remove(ev.before, ev.revision)
		if ev.before != nil && ev.before.sharesText(ev.after) {
			ev.bytes -= ev.before.textSize()
		}
		if ev.after == nil {
			ev.bytes += entrySize // for departed
		}
	}
}

// liveBytes is the memory of the latest entries, with their tree and declared indexes.
func (c *Cache) liveBytes() int64 {
	s := c.Snapshot()
	packed, _ := c.footprint.packer.Size()
	size := int64(packed) + c.footprint.shells.Load() + c.origin.names.size.Load()
	size += int64(s.entries.Len()+s.unreadable.Len()) * slotSize
	for _, x := range s.indexes {
		if x.declared() {
			size += int64(x.Len()) * slotSize
		}
	}
	return size
}
