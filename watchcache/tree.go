package watchcache

import (
	"iter"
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

// count is the length of between, found from the sizes of subtrees.
func (t tree) count(value, start, end string) int {
	rank := func(pivot slot) int {
		return sort.Search(t.Len(), func(i int) bool {
			s, _ := t.GetAt(i)
			return !s.less(pivot)
		})
	}
	return max(0, rank(slot{value: value, key: end})-rank(slot{value: value, key: start}))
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
