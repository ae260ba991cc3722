package watchcache

import (
	"iter"
	"math"
	"sort"

	"github.com/tidwall/btree"
)

// treeDegree is lower than the library's default because every published revision makes the
// next write copy its path.
const treeDegree = 16

// slot files an entry under a value of some attribute. In a tree by key, the value is empty.
type slot struct {
	value, key string
	entry      *Entry
}

func (s slot) less(than slot) bool {
	if s.value != than.value {
		return s.value < than.value
	}
	return s.key < than.key
}

// tree is a copy-on-write set of slots. Any number of goroutines may read one that nobody writes.
type tree struct {
	*btree.BTreeG[slot]
}

func newTree() tree {
	return tree{btree.NewBTreeGOptions(slot.less, btree.Options{Degree: treeDegree, NoLocks: true})}
}

// fork returns an independent copy in constant time. It does not disturb readers, but two
// goroutines must not fork one tree at once.
func (t tree) fork() tree { return tree{t.Copy()} }

// between yields the entries with the value whose keys are in [start, end).
func (t tree) between(value, start, end string) iter.Seq[*Entry] {
	return func(yield func(*Entry) bool) {
		t.Ascend(slot{value: value, key: start}, func(s slot) bool {
			return s.value == value && s.key < end && yield(s.entry)
		})
	}
}

// rank is the number of slots before the pivot, found from the sizes of subtrees.
func (t tree) rank(pivot slot) int {
	return sort.Search(t.Len(), func(i int) bool {
		s, _ := t.GetAt(i)
		return !s.less(pivot)
	})
}

// count is the length of between.
func (t tree) count(value, start, end string) int {
	return max(0, t.rank(slot{value: value, key: end})-t.rank(slot{value: value, key: start}))
}

// sample returns n entries from all over [start, end) of a tree by key. The range must not be
// empty. Steps of the golden ratio do not fall in with any pattern in the keys.
func (t tree) sample(start, end string, n int) []*Entry {
	first, keys := t.rank(slot{key: start}), t.count("", start, end)
	sample := make([]*Entry, n)
	for i := range sample {
		_, along := math.Modf(float64(i) * math.Phi)
		s, _ := t.GetAt(first + int(along*float64(keys)))
		sample[i] = s.entry
	}
	return sample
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
