// Package btree is an ordered set that forks in constant time and knows the rank of its items.
//
// It never refers to an item that it does not contain, so a removed one can be collected. That is
// why it is not a library: in github.com/tidwall/btree the halves of a split node share one array,
// through which each keeps alive what has left the other, and github.com/google/btree has no ranks.
package btree

import (
	"iter"
	"slices"
	"sync/atomic"
)

const (
	// Degree is the fewest children of a node below the root. It is low because the first write after
	// a fork copies its path.
	Degree   = 16
	minItems = Degree - 1
	maxItems = 2*Degree - 1
)

// generations numbers the trees, anew at each fork.
var generations atomic.Uint64

// Tree is a copy-on-write B-tree. Any number of goroutines may read one that nobody writes.
type Tree[T any] struct {
	compare func(a, b T) int
	root    *node[T]
	// generation marks the nodes that no other tree has, which may be changed in place.
	generation uint64
}

// node is a leaf, or has one child more than items. It shares its arrays with no other node.
type node[T any] struct {
	generation uint64
	size       int // the items here and below
	items      []T
	children   []*node[T]
}

func (n *node[T]) leaf() bool { return len(n.children) == 0 }

// New returns an empty tree. Items that compare as equal replace each other.
func New[T any](compare func(a, b T) int) *Tree[T] {
	return &Tree[T]{compare: compare, root: &node[T]{}, generation: generations.Add(1)}
}

// Fork returns an independent copy. It does not disturb readers, but two goroutines must not fork
// one tree at once.
func (t *Tree[T]) Fork() *Tree[T] {
	t.generation = generations.Add(1)
	return &Tree[T]{compare: t.compare, root: t.root, generation: generations.Add(1)}
}

// Len is the number of items.
func (t *Tree[T]) Len() int { return t.root.size }

func (t *Tree[T]) find(n *node[T], key T) (int, bool) {
	return slices.BinarySearchFunc(n.items, key, t.compare)
}

// Get returns the item that equals key, or the zero value.
func (t *Tree[T]) Get(key T) (item T) {
	for n := t.root; ; {
		i, found := t.find(n, key)
		if found {
			return n.items[i]
		}
		if n.leaf() {
			return item
		}
		n = n.children[i]
	}
}

// Rank is the number of items before key.
func (t *Tree[T]) Rank(key T) (rank int) {
	for n := t.root; ; {
		i, _ := t.find(n, key)
		if rank += i; n.leaf() {
			return rank
		}
		rank += sizeOf(n.children[:i])
		n = n.children[i]
	}
}

func sizeOf[T any](nodes []*node[T]) (size int) {
	for _, n := range nodes {
		size += n.size
	}
	return size
}

// At returns the item of a rank, which must be less than Len.
func (t *Tree[T]) At(rank int) T {
	n := t.root
	for !n.leaf() {
		i := 0
		for ; rank > n.children[i].size; i++ {
			rank -= n.children[i].size + 1
		}
		if rank == n.children[i].size {
			return n.items[i]
		}
		n = n.children[i]
	}
	return n.items[rank]
}

// All yields the items in order. The tree must not be written meanwhile.
func (t *Tree[T]) All() iter.Seq[T] {
	return func(yield func(T) bool) { t.root.all(yield) }
}

// From is All without the items before key.
func (t *Tree[T]) From(key T) iter.Seq[T] {
	return func(yield func(T) bool) { t.from(t.root, key, yield) }
}

func (t *Tree[T]) from(n *node[T], key T, yield func(T) bool) bool {
	i, _ := t.find(n, key)
	return (n.leaf() || t.from(n.children[i], key, yield)) && n.rest(i, yield)
}

func (n *node[T]) all(yield func(T) bool) bool {
	return (n.leaf() || n.children[0].all(yield)) && n.rest(0, yield)
}

// rest yields what follows the child at i.
func (n *node[T]) rest(i int, yield func(T) bool) bool {
	for ; i < len(n.items); i++ {
		if !yield(n.items[i]) || !n.leaf() && !n.children[i+1].all(yield) {
			return false
		}
	}
	return true
}
