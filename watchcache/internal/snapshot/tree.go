package snapshot

import (
	"iter"
	"math"
	"strings"

	"github.com/crowsnest/crowsnest/internal/btree"
	"github.com/crowsnest/crowsnest/watchcache/internal/entry"
	"github.com/crowsnest/crowsnest/watchcache/internal/selector"
)

// treeBytes estimates, from above, what entries cost in a tree, with the nodes and their spare room.
func treeBytes(entries int) int64 { return 48 * int64(entries) }

// keyTree is a copy-on-write set of entries. Any number of goroutines may read one that nobody writes.
// Its items have the key for their value, which spares a search half of its cache misses.
type keyTree struct {
	*btree.Tree[item]
}

func newKeyTree() keyTree {
	return keyTree{btree.New(func(a, b item) int { return strings.Compare(a.value, b.value) })}
}

// get, put and remove return the entry that was there, or nil.
func (t keyTree) get(key string) *entry.Entry { return t.Get(item{value: key}).entry }

func (t keyTree) put(e *entry.Entry) *entry.Entry { return t.Set(item{e.Key(), e}).entry }

func (t keyTree) remove(key string) *entry.Entry { return t.Delete(item{value: key}).entry }

func (t keyTree) fork() keyTree { return keyTree{t.Fork()} }

// between yields the entries whose keys are in [start, end).
func (t keyTree) between(start, end string) iter.Seq[*entry.Entry] {
	return func(yield func(*entry.Entry) bool) {
		t.From(item{value: start})(func(s item) bool { return s.value < end && yield(s.entry) })
	}
}

// count is the length of between.
func (t keyTree) count(start, end string) int {
	return max(0, t.Rank(item{value: end})-t.Rank(item{value: start}))
}

// sample returns n entries from all over [start, end), which must not be empty. Steps of the
// golden ratio do not fall in with any pattern in the keys.
func (t keyTree) sample(start, end string, n int) []*entry.Entry {
	first, keys := t.Rank(item{value: start}), t.count(start, end)
	sample := make([]*entry.Entry, n)
	for i := range sample {
		_, along := math.Modf(float64(i) * math.Phi)
		sample[i] = t.At(first + int(along*float64(keys))).entry
	}
	return sample
}

// item files an entry under its key, or under a value of some attribute.
type item struct {
	value string
	entry *entry.Entry
}

func (s item) compare(to item) int {
	if order := strings.Compare(s.value, to.value); order != 0 {
		return order
	}
	return strings.Compare(s.entry.Key(), to.entry.Key())
}

// tree is a keyTree that is ordered by an attribute first.
type tree struct {
	*btree.Tree[item]
}

func newTree() tree { return tree{btree.New(item.compare)} }

func (t tree) fork() tree { return tree{t.Fork()} }

// between yields the entries with the value whose keys are in [start, end).
func (t tree) between(value, start, end string) iter.Seq[*entry.Entry] {
	return func(yield func(*entry.Entry) bool) {
		t.From(item{value, entry.Pivot(start)})(func(s item) bool {
			return s.value == value && s.entry.Key() < end && yield(s.entry)
		})
	}
}

// count is the length of between.
func (t tree) count(value, start, end string) int {
	return max(0, t.Rank(item{value, entry.Pivot(end)})-t.Rank(item{value, entry.Pivot(start)}))
}

// merged yields what between does for each of the values, all in key order.
func (t tree) merged(values []string, start, end string) iter.Seq[*entry.Entry] {
	if len(values) == 1 {
		return t.between(values[0], start, end)
	}
	return func(yield func(*entry.Entry) bool) {
		heads := make([]*entry.Entry, len(values))
		seek := func(i int, from string) {
			heads[i] = nil
			for e := range t.between(values[i], from, end) {
				heads[i] = e
				break
			}
		}
		for i := range values {
			seek(i, start)
		}
		for {
			first := -1
			for i, e := range heads {
				if e != nil && (first < 0 || e.Key() < heads[first].Key()) {
					first = i
				}
			}
			if first < 0 || !yield(heads[first]) {
				return
			}
			seek(first, heads[first].Key()+"\x00")
		}
	}
}

// index files entries by one label or field. It is part of every snapshot from the fill on, if it
// is declared, or else from when a selector needs it: see indexer.
type index struct {
	selector.Attribute
	tree
	// demand is nil for a declared index. It is shared between the index's forks.
	demand *demand
}

func (x index) declared() bool { return x.demand == nil }

func (x index) replace(old, e *entry.Entry) {
	was, wasFiled := x.Of(old)
	is, isFiled := x.Of(e)
	if wasFiled && (!isFiled || was != is) {
		x.Delete(item{value: was, entry: old})
	}
	if isFiled {
		x.Set(item{value: is, entry: e})
	}
}

func (c *contents) index(a selector.Attribute) (index, bool) {
	for _, x := range c.indexes {
		if x.Attribute == a {
			return x, true
		}
	}
	return index{}, false
}

// lookup is one way to find a selector's candidates.
type lookup struct {
	index      index
	term       selector.Term
	candidates int
}

// narrowest returns the existing index that leaves the fewest candidates.
func (c *contents) narrowest(sel *selector.Selector, start string) (best lookup, found bool) {
	if !sel.Recursive {
		return best, false
	}
	for _, t := range sel.Terms {
		x, ok := c.index(t.Attribute)
		if !ok {
			continue
		}
		l := lookup{index: x, term: t}
		for _, value := range t.Values {
			l.candidates += x.count(value, start, sel.End)
		}
		if !found || l.candidates < best.candidates {
			best, found = l, true
		}
	}
	return best, found
}
