package watchcache

import (
	"iter"
	"math"
	"sort"

	"github.com/tidwall/btree"
)

const (
	// treeDegree is lower than the library's default because every published revision makes the
	// next write copy its path.
	treeDegree = 16

	// slotSize is what one entry costs in a tree, with the nodes and their spare room.
	slotSize = 48
)

func newBTree[T any](less func(a, b T) bool) *btree.BTreeG[T] {
	return btree.NewBTreeGOptions(less, btree.Options{Degree: treeDegree, NoLocks: true})
}

// rank is the number of items before the pivot, found from the sizes of subtrees.
func rank[T any](t *btree.BTreeG[T], pivot T) int {
	return sort.Search(t.Len(), func(i int) bool {
		item, _ := t.GetAt(i)
		return !t.Less(item, pivot)
	})
}

// pivot stands for a key in a search.
func pivot(key string) *Entry { return &Entry{body: body{key: key}} }

// keyTree is a copy-on-write set of entries. Any number of goroutines may read one that nobody writes.
// Its slots have the key for their value, which spares a search half of its cache misses.
type keyTree struct {
	*btree.BTreeG[slot]
}

func newKeyTree() keyTree {
	return keyTree{newBTree(func(a, b slot) bool { return a.value < b.value })}
}

// get, put and remove return the entry that was there, or nil.
func (t keyTree) get(key string) *Entry {
	found, _ := t.Get(slot{value: key})
	return found.entry
}

func (t keyTree) put(e *Entry) *Entry {
	old, _ := t.Set(slot{e.key, e})
	return old.entry
}

func (t keyTree) remove(key string) *Entry {
	old, _ := t.Delete(slot{value: key})
	return old.entry
}

// fork returns an independent copy in constant time. It does not disturb readers, but two
// goroutines must not fork one tree at once.
func (t keyTree) fork() keyTree { return keyTree{t.Copy()} }

// between yields the entries whose keys are in [start, end).
func (t keyTree) between(start, end string) iter.Seq[*Entry] {
	return func(yield func(*Entry) bool) {
		t.Ascend(slot{value: start}, func(s slot) bool { return s.value < end && yield(s.entry) })
	}
}

// count is the length of between.
func (t keyTree) count(start, end string) int {
	return max(0, rank(t.BTreeG, slot{value: end})-rank(t.BTreeG, slot{value: start}))
}

// sample returns n entries from all over [start, end), which must not be empty. Steps of the
// golden ratio do not fall in with any pattern in the keys.
func (t keyTree) sample(start, end string, n int) []*Entry {
	first, keys := rank(t.BTreeG, slot{value: start}), t.count(start, end)
	sample := make([]*Entry, n)
	for i := range sample {
		_, along := math.Modf(float64(i) * math.Phi)
		s, _ := t.GetAt(first + int(along*float64(keys)))
		sample[i] = s.entry
	}
	return sample
}

// slot files an entry under its key, or under a value of some attribute.
type slot struct {
	value string
	entry *Entry
}

func (s slot) less(than slot) bool {
	if s.value != than.value {
		return s.value < than.value
	}
	return s.entry.key < than.entry.key
}

// tree is a keyTree that is ordered by an attribute first.
type tree struct {
	*btree.BTreeG[slot]
}

func newTree() tree { return tree{newBTree(slot.less)} }

func (t tree) fork() tree { return tree{t.Copy()} }

// between yields the entries with the value whose keys are in [start, end).
func (t tree) between(value, start, end string) iter.Seq[*Entry] {
	return func(yield func(*Entry) bool) {
		t.Ascend(slot{value, pivot(start)}, func(s slot) bool {
			return s.value == value && s.entry.key < end && yield(s.entry)
		})
	}
}

// count is the length of between.
func (t tree) count(value, start, end string) int {
	return max(0, rank(t.BTreeG, slot{value, pivot(end)})-rank(t.BTreeG, slot{value, pivot(start)}))
}

// merged yields what between does for each of the values, all in key order.
func (t tree) merged(values []string, start, end string) iter.Seq[*Entry] {
	if len(values) == 1 {
		return t.between(values[0], start, end)
	}
	return func(yield func(*Entry) bool) {
		heads := make([]*Entry, len(values))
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
				if e != nil && (first < 0 || e.key < heads[first].key) {
					first = i
				}
			}
			if first < 0 || !yield(heads[first]) {
				return
			}
			seek(first, heads[first].key+"\x00")
		}
	}
}
