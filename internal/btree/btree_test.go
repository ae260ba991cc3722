package btree

import (
	"cmp"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"testing"
	"weak"

	"github.com/crowsnest/crowsnest/internal/expect"
)

type item struct{ Key, Version int }

func byKey(a, b item) int { return cmp.Compare(a.Key, b.Key) }

// modelled is a tree, and a sorted slice that gets the same writes.
type modelled struct {
	tree  *Tree[item]
	items []item
}

func (m *modelled) write(t *testing.T, it item, remove bool) {
	i, found := slices.BinarySearchFunc(m.items, it, byKey)
	var want, got item
	if found {
		want = m.items[i]
		m.items = slices.Delete(m.items, i, i+1)
	}
	if remove {
		got = m.tree.Delete(it)
	} else {
		got, m.items = m.tree.Set(it), slices.Insert(m.items, i, it)
	}
	if got != want {
		t.Fatalf("writing %v (remove: %t) returned %v, want %v", it, remove, got, want)
	}
}

func (m *modelled) check(t *testing.T, key item) {
	checkShape(t, m.tree.root, true)
	if got := slices.Collect(m.tree.All()); !slices.Equal(got, m.items) || m.tree.Len() != len(got) {
		t.Fatalf("the tree has a length of %d and holds %v, want %v", m.tree.Len(), got, m.items)
	}
	for rank, want := range m.items {
		if m.tree.At(rank) != want || m.tree.Rank(want) != rank || m.tree.Get(item{Key: want.Key}) != want {
			t.Fatalf("%v is not found at rank %d", want, rank)
		}
	}
	rank, found := slices.BinarySearchFunc(m.items, key, byKey)
	expect.Equal(t, "the rank", m.tree.Rank(key), rank)
	expect.Equal(t, "found", m.tree.Get(key) != item{}, found)
	var page []item
	for it := range m.tree.From(key) {
		if page = append(page, it); len(page) == 700 {
			break
		}
	}
	if want := m.items[rank:min(rank+700, len(m.items))]; !slices.Equal(page, want) {
		t.Fatalf("from %v come %v, want %v", key, page, want)
	}
}

func checkShape(t *testing.T, n *node[item], root bool) (height int) {
	if len(n.items) > maxItems || !root && len(n.items) < minItems || !n.leaf() && len(n.children) != len(n.items)+1 {
		t.Fatalf("a node has %d items and %d children", len(n.items), len(n.children))
	}
	if usesSpareRoom(n.items) || usesSpareRoom(n.children) {
		t.Fatal("a node refers to something past the end of a slice")
	}
	for i, child := range n.children {
		below := checkShape(t, child, false)
		if i > 0 && below != height {
			t.Fatalf("siblings have the heights %d and %d", height, below)
		}
		height = below
	}
	return height + 1
}

func usesSpareRoom[T comparable](s []T) bool {
	var zero T
	return slices.ContainsFunc(s[len(s):cap(s)], func(v T) bool { return v != zero })
}

// TestForksAgreeWithSlices grows and shrinks several trees, which are forked from each other on the way.
func TestForksAgreeWithSlices(t *testing.T) {
	const keys = 4000
	for seed := range uint64(4) {
		random := rand.New(rand.NewPCG(seed, 0))
		trees := make([]*modelled, 3)
		for i := range trees {
			trees[i] = &modelled{tree: New(byKey)}
		}
		tallest := 0
		for round := range 200 {
			m, removals := trees[random.IntN(len(trees))], []float64{0.1, 0.5, 1, 0.1, 1}[round/40]
			for key, n := random.IntN(keys), random.IntN(1000); n > 0; n-- {
				if key = (key + 1) % keys; round%2 == 0 {
					key = random.IntN(keys)
				}
				m.write(t, item{key, round + 1}, random.Float64() < removals)
			}
			for _, m := range trees {
				m.check(t, item{Key: random.IntN(keys+2) - 1})
			}
			tallest = max(tallest, checkShape(t, m.tree.root, true))
			trees[random.IntN(len(trees))] = &modelled{tree: m.tree.Fork(), items: slices.Clone(m.items)}
		}
		expect.Equal(t, "the greatest height", tallest, 3)
		for _, m := range trees {
			for len(m.items) > 0 {
				m.write(t, m.items[random.IntN(len(m.items))], true)
			}
			m.check(t, item{})
		}
	}
}

// TestForksDoNotDisturbReaders says most under the race detector.
func TestForksDoNotDisturbReaders(t *testing.T) {
	m := &modelled{tree: New(byKey)}
	for key := range 2000 {
		m.write(t, item{2 * key, 1}, false)
	}
	var writer sync.WaitGroup
	defer writer.Wait()
	writer.Go(func() {
		for key := range 4000 {
			fork := m.tree.Fork()
			fork.Set(item{key, 2})
			fork.Delete(item{Key: key + 1})
		}
	})
	for key := range 20 {
		m.check(t, item{Key: 200 * key})
	}
}

// TestWhatLeavesIsCollected replaces or removes stretches of a tree, and leaves their neighbours alone.
func TestWhatLeavesIsCollected(t *testing.T) {
	for _, forked := range []bool{false, true} {
		tree := New(func(a, b *item) int { return byKey(*a, *b) })
		for key := range 5000 {
			tree.Set(&item{Key: key})
		}
		var gone []weak.Pointer[item]
		for key := range 5000 {
			if forked {
				tree = tree.Fork()
			}
			switch key / 40 % 4 {
			case 0:
				gone = append(gone, weak.Make(tree.Set(&item{Key: key})))
			case 2:
				gone = append(gone, weak.Make(tree.Delete(&item{Key: key})))
			}
		}
		runtime.GC()
		alive := slices.DeleteFunc(gone, func(it weak.Pointer[item]) bool { return it.Value() == nil })
		expect.Equal(t, "items that have left and are alive", len(alive), 0)
		runtime.KeepAlive(tree)
	}
}
