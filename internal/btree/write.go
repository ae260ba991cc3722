package btree

import "slices"

// A write changes the nodes on its path, after copying those that a fork shares. On the way back
// up, each parent rebalances the child that has become too large or too small.

// Set adds an item, and returns the one that it replaces, or the zero value.
func (t *Tree[T]) Set(item T) T {
	old, _ := t.set(t.own(&t.root), item)
	if len(t.root.items) > maxItems {
		t.root = t.newNode(nil, []*node[T]{t.root})
		t.rebalance(t.root, 0)
	}
	return old
}

func (t *Tree[T]) set(n *node[T], item T) (old T, replaced bool) {
	switch i, found := t.find(n, item); {
	case found:
		old, n.items[i], replaced = n.items[i], item, true
	case n.leaf():
		n.items = slices.Insert(n.items, i, item)
	default:
		old, replaced = t.set(t.own(&n.children[i]), item)
		t.rebalance(n, i)
	}
	if !replaced {
		n.size++
	}
	return old, replaced
}

// Delete removes the item that equals key, and returns it, or the zero value.
func (t *Tree[T]) Delete(key T) T {
	old, _ := t.delete(t.own(&t.root), key)
	if len(t.root.children) == 1 {
		t.root = t.root.children[0]
	}
	return old
}

func (t *Tree[T]) delete(n *node[T], key T) (old T, deleted bool) {
	switch i, found := t.find(n, key); {
	case found && n.leaf():
		old, deleted = n.items[i], true
		n.items = slices.Delete(n.items, i, i+1)
	case found:
		// The item before it takes its place.
		child := t.own(&n.children[i])
		old = n.items[i]
		n.items[i], deleted = t.delete(child, child.last())
		t.rebalance(n, i)
	case !n.leaf():
		old, deleted = t.delete(t.own(&n.children[i]), key)
		t.rebalance(n, i)
	}
	if deleted {
		n.size--
	}
	return old, deleted
}

func (n *node[T]) last() T {
	for !n.leaf() {
		n = n.children[len(n.children)-1]
	}
	return n.items[len(n.items)-1]
}

// own returns the node at a place, after putting a copy there if another tree may have it.
func (t *Tree[T]) own(place **node[T]) *node[T] {
	if n := *place; n.generation != t.generation {
		items := append(make([]T, 0, len(n.items)+1), n.items...)
		*place = &node[T]{generation: t.generation, size: n.size, items: items, children: slices.Clone(n.children)}
	}
	return *place
}

func (t *Tree[T]) newNode(items []T, children []*node[T]) *node[T] {
	return &node[T]{generation: t.generation, size: len(items) + sizeOf(children), items: items, children: children}
}

// rebalance joins the child at i with a sibling if it is too small, and splits it if it is, or so
// becomes, too large.
func (t *Tree[T]) rebalance(n *node[T], i int) {
	if len(n.children[i].items) < minItems {
		i = min(i, len(n.items)-1)
		left, right := n.children[i], n.children[i+1]
		joined := t.newNode(slices.Concat(left.items, n.items[i:i+1], right.items), slices.Concat(left.children, right.children))
		n.items, n.children = slices.Delete(n.items, i, i+1), slices.Replace(n.children, i, i+2, joined)
	}
	if child := n.children[i]; len(child.items) > maxItems {
		middle := len(child.items) / 2
		cut := min(middle+1, len(child.children))
		left := t.newNode(slices.Clone(child.items[:middle]), slices.Clone(child.children[:cut]))
		right := t.newNode(slices.Clone(child.items[middle+1:]), slices.Clone(child.children[cut:]))
		n.items, n.children = slices.Insert(n.items, i, child.items[middle]), slices.Replace(n.children, i, i+1, left, right)
	}
}
