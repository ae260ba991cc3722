package watchcache

import (
	"iter"
	"slices"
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
	// shed is the bytes of all indexes that have been dropped, which older snapshots may still hold.
	// undone counts the events that were undone on the way from a published snapshot to this one.
	shed, undone int64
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
func (c *contents) set(key string, e *Entry) *Entry {
	var old *Entry
	if e == nil {
		old = c.entries.remove(key)
	} else {
		old = c.entries.put(e)
		c.storedBytes += int64(e.storedSize)
	}
	c.digest += e.digest() - old.digest()
	if old != nil {
		c.storedBytes -= int64(old.storedSize)
		if old.unreadable != nil {
			c.unreadable.remove(key)
		}
	}
	if e != nil && e.unreadable != nil {
		c.unreadable.put(e)
	}
	for _, index := range c.indexes {
		index.replace(old, e)
	}
	return old
}

func (c *contents) removeIndexes(attributes ...attribute) {
	c.indexes = slices.DeleteFunc(c.indexes, func(x index) bool {
		gone := slices.Contains(attributes, x.attribute)
		if gone {
			c.shed += indexBytes(x.Len())
		}
		return gone
	})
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

// Size returns the number of entries, and the total size of their values as stored.
func (s *Snapshot) Size() (entries int, storedBytes int64) { return s.entries.Len(), s.storedBytes }

// KeysWithin returns how many keys, from one on, have values that take at most bytes as stored. It
// is limit if that many do, or all that are left.
func (s *Snapshot) KeysWithin(from string, bytes, limit int64) (keys int64) {
	for slot := range s.entries.From(slot{value: from}) {
		if bytes -= int64(slot.entry.storedSize); bytes < 0 || keys == limit {
			return keys
		}
		keys++
	}
	return limit
}

// Get returns the key's entry, or nil.
func (s *Snapshot) Get(key string) *Entry {
	return s.entries.get(key)
}

// Covered yields every entry in the selector's range, in key order, whether or not it matches or is readable.
func (s *Snapshot) Covered(selector *Selector) iter.Seq[*Entry] {
	return s.entries.between(selector.start, selector.end)
}

// Select yields the entries that the selector matches, in key order, starting at the key from.
// It leaves out unreadable ones, so check Unreadable too. It does no work until it is iterated.
func (s *Snapshot) Select(selector *Selector, from string) iter.Seq[*Entry] {
	return func(yield func(*Entry) bool) {
		start := max(selector.start, from)
		candidates := s.entries.between(start, selector.end)
		if best, ok := s.narrowest(selector, start); ok {
			candidates = best.index.merged(best.term.values, start, selector.end)
		}
		matching(selector, candidates)(yield)
	}
}

func matching(selector *Selector, candidates iter.Seq[*Entry]) iter.Seq[*Entry] {
	return func(yield func(*Entry) bool) {
		for e := range candidates {
			if selector.matches(e) && !yield(e) {
				return
			}
		}
	}
}

// Count is the number of keys in the selector's range, starting at the key from, whether or not they match.
func (s *Snapshot) Count(selector *Selector, from string) int {
	return s.entries.count(max(selector.start, from), selector.end)
}

// Unreadable yields the unreadable entries in the selector's range, starting at the key from.
// Nobody can tell whether they match.
func (s *Snapshot) Unreadable(selector *Selector, from string) iter.Seq[*Entry] {
	return s.unreadable.between(max(selector.start, from), selector.end)
}

// Failures yields the key and error of each entry that is unreadable.
func Failures(entries iter.Seq[*Entry]) iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		for e := range entries {
			if e.unreadable != nil && !yield(e.key, e.unreadable.err) {
				return
			}
		}
	}
}
