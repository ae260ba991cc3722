package snapshot

import (
	"iter"
	"slices"

	"github.com/crowsnest/crowsnest/watchcache/internal/entry"
	"github.com/crowsnest/crowsnest/watchcache/internal/selector"
)

// contents is a set of entries, with everything that is derived from it.
type contents struct {
	entries    keyTree
	unreadable keyTree // those of entries that have no object
	indexes    []index

	storedBytes int64
	digest      uint64
	// heals counts the entries that were replaced without an event.
	heals int64
	// dropped is the bytes of all indexes that have been dropped, which older snapshots may still hold.
	// undone counts the events that were undone on the way from a published snapshot to this one.
	dropped, undone int64
}

func (c *contents) fork() contents {
	fork := *c
	fork.entries, fork.unreadable, fork.indexes = c.entries.fork(), c.unreadable.fork(), slices.Clone(c.indexes)
	for i := range fork.indexes {
		fork.indexes[i].tree = c.indexes[i].fork()
	}
	return fork
}

// set makes e the key's entry, or removes the key if e is nil. It returns the entry that was there.
func (c *contents) set(key string, e *entry.Entry) *entry.Entry {
	var old *entry.Entry
	if e == nil {
		old = c.entries.remove(key)
	} else {
		old = c.entries.put(e)
		c.storedBytes += e.StoredSize()
	}
	c.digest += e.Digest() - old.Digest()
	if old != nil {
		c.storedBytes -= old.StoredSize()
		if !old.Readable() {
			c.unreadable.remove(key)
		}
	}
	if e != nil && !e.Readable() {
		c.unreadable.put(e)
	}
	for _, index := range c.indexes {
		index.replace(old, e)
	}
	return old
}

func (c *contents) removeIndex(a selector.Attribute) {
	if i := slices.IndexFunc(c.indexes, func(x index) bool { return x.Attribute == a }); i >= 0 {
		c.dropped += treeBytes(c.indexes[i].Len())
		c.indexes = slices.Delete(c.indexes, i, i+1)
	}
}

// Snapshot is the resource at one revision. It never changes.
type Snapshot struct {
	contents
	revision int64
	// position is where the first later event is, or will be, in history.
	position   int64
	superseded chan struct{}
	// partial is set if the snapshot is right only for the selector that Rewind made it for.
	partial bool
}

// Revision is the revision that the snapshot shows all of.
func (s *Snapshot) Revision() int64 { return s.revision }

// Superseded is closed when the cache publishes its next snapshot, or closes.
func (s *Snapshot) Superseded() <-chan struct{} { return s.superseded }

// Position is where the first later event is, or will be, in history.
func (s *Snapshot) Position() int64 { return s.position }

// Size counts the content of a snapshot.
type Size struct {
	Entries, Unreadable, Indexes int
	StoredBytes                  int64
}

// Size returns the snapshot's.
func (s *Snapshot) Size() Size {
	return Size{Entries: s.entries.Len(), Unreadable: s.unreadable.Len(), Indexes: len(s.indexes), StoredBytes: s.storedBytes}
}

// TreeBytes is the memory of the tree, with the declared indexes.
func (s *Snapshot) TreeBytes() int64 {
	return treeBytes(s.entries.Len()+s.unreadable.Len()) + s.indexBytes(true)
}

func (s *Snapshot) indexBytes(declared bool) (bytes int64) {
	for _, x := range s.indexes {
		if x.declared() == declared {
			bytes += treeBytes(x.Len())
		}
	}
	return bytes
}

// KeysWithin returns how many keys, from one on, have values that take at most bytes as stored. It
// is limit if that many do, or all that are left.
func (s *Snapshot) KeysWithin(from string, bytes, limit int64) (keys int64) {
	for item := range s.entries.From(item{value: from}) {
		if bytes -= item.entry.StoredSize(); bytes < 0 || keys == limit {
			return keys
		}
		keys++
	}
	return limit
}

// Get returns the key's entry, or nil.
func (s *Snapshot) Get(key string) *entry.Entry {
	return s.entries.get(key)
}

// All yields every entry in key order, readable or not.
func (s *Snapshot) All() iter.Seq[*entry.Entry] {
	return func(yield func(*entry.Entry) bool) {
		s.entries.All()(func(s item) bool { return yield(s.entry) })
	}
}

// Select yields the entries that the selector matches, in key order, starting at the key from.
// It leaves out unreadable ones, so check Unreadable too. It does no work until it is iterated.
func (s *Snapshot) Select(sel *selector.Selector, from string) iter.Seq[*entry.Entry] {
	return func(yield func(*entry.Entry) bool) {
		start := max(sel.Start, from)
		candidates := s.entries.between(start, sel.End)
		if best, ok := s.narrowest(sel, start); ok {
			candidates = best.index.merged(best.term.Values, start, sel.End)
		}
		Matching(sel, candidates)(yield)
	}
}

// Matching yields the candidates that the selector matches.
func Matching(sel *selector.Selector, candidates iter.Seq[*entry.Entry]) iter.Seq[*entry.Entry] {
	return func(yield func(*entry.Entry) bool) {
		for e := range candidates {
			if sel.Matches(e) && !yield(e) {
				return
			}
		}
	}
}

// Count is the number of keys in the selector's range, starting at the key from, whether or not they match.
func (s *Snapshot) Count(sel *selector.Selector, from string) int {
	return s.entries.count(max(sel.Start, from), sel.End)
}

// Unreadable yields the unreadable entries in the selector's range, starting at the key from.
// Nobody can tell whether they match.
func (s *Snapshot) Unreadable(sel *selector.Selector, from string) iter.Seq[*entry.Entry] {
	return s.unreadable.between(max(sel.Start, from), sel.End)
}

// CoversUnreadable reports whether Unreadable would yield any.
func (s *Snapshot) CoversUnreadable(sel *selector.Selector) bool {
	return s.unreadable.count(sel.Start, sel.End) > 0
}
