package ready

import (
	"cmp"
	"context"
	"crypto/sha256"
	"sync/atomic"
	"unique"
	"weak"

	"github.com/crowsnest/crowsnest/internal/gzipjoin"
)

const (
	// allowance lets a cell keep its first object, which has no neighbour to be compressed against.
	allowance = 2 << 10
	// cellOverhead is roughly what a cell and its lease cost, and refOverhead what each ref to it does.
	cellOverhead = 400
	refOverhead  = 24
)

// Shelf holds the ready-made bytes of one object. The zero value is empty.
type Shelf struct {
	packs  row[pack]
	blocks row[gzipjoin.Piece] // of the runs that start with the object
}

// label tells apart the cells of a row.
type label struct {
	form unique.Handle[string]
	// casual cells are evicted when idle: the packs of groups, and the blocks of runs that are peculiar
	// to one selection. They have a place of their own, so no selector can push out what everyone uses.
	casual bool
}

// cell is a value that one sender makes while any others wait.
//
// Its maker first hangs it on the shelves, then makes the value without waiting for another cell
// or for a client, and then settles it, with or without a value. A settled cell without one, be it
// failed or evicted, is dead: the next sender to need it hangs a new one in its place.
type cell[T any] struct {
	label label
	// digest names the members of a block.
	digest  [sha256.Size]byte
	settled chan struct{}
	// Before settled is closed, either lent is set, or lease and kept are, or none.
	lent  weak.Pointer[T]
	lease Lease
	kept  atomic.Pointer[T]
}

func newCell[T any](l label) *cell[T] { return &cell[T]{label: l, settled: make(chan struct{})} }

// fill gives an unsettled cell its value, at the expense of the owner's budget. A value that takes much
// more memory than it is worth would be another copy of its objects, as a Secret's would in each form. That
// is only lent: it lasts for as long as some sender holds it.
func (c *cell[T]) fill(value *T, memory, worth int, owner Object) {
	if memory > worth+allowance {
		c.lent = weak.Make(value)
		return
	}
	c.kept.Store(value)
	c.lease = owner.Charge(tenant[T]{weak.Make(c)}, cellOverhead+memory, !c.label.casual)
}

func (c *cell[T]) value() *T { return cmp.Or(c.kept.Load(), c.lent.Value()) }

func (c *cell[T]) settle() { close(c.settled) }

func (c *cell[T]) isSettled() bool {
	select {
	case <-c.settled:
		return true
	default:
		return false
	}
}

func (c *cell[T]) dead() bool { return c.isSettled() && c.value() == nil }

// load returns the value, or nil if it is not there now.
func (c *cell[T]) load() *T {
	if !c.isSettled() {
		return nil
	}
	value := c.value()
	if value != nil && c.lease != nil {
		c.lease.Touch()
	}
	return value
}

// await returns the value once the cell is settled, or nil if it is dead.
func (c *cell[T]) await(ctx context.Context) (*T, error) {
	select {
	case <-c.settled:
		return c.load(), nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// tenant is a cell as the budget sees it: weakly, so that it goes when its objects do.
type tenant[T any] struct{ cell weak.Pointer[cell[T]] }

func (t tenant[T]) Gone() bool { return t.cell.Value() == nil }

func (t tenant[T]) Evict() {
	if c := t.cell.Value(); c != nil {
		c.kept.Store(nil)
	}
}

// row is a list with at most one ref for each label. It is replaced whole, and read without a lock.
type row[T any] struct{ head atomic.Pointer[ref[T]] }

// ref is an object's place in a cell. It never changes.
type ref[T any] struct {
	cell  *cell[T]
	index int
	next  *ref[T]
}

func (r *ref[T]) find(l label) *ref[T] {
	for r != nil && r.cell.label != l {
		r = r.next
	}
	return r
}

func (r *row[T]) find(l label) *ref[T] { return r.head.Load().find(l) }

// claim hangs c in the row and returns nil, unless a cell for the same thing is alive there.
func (r *row[T]) claim(c *cell[T], index int) (rival *ref[T]) {
	for {
		head := r.head.Load()
		if rival = head.find(c.label); rival != nil && rival.cell.digest == c.digest && !rival.cell.dead() {
			return rival
		}
		var others *ref[T]
		for old := head; old != nil; old = old.next {
			if old != rival && !old.cell.dead() {
				others = &ref[T]{cell: old.cell, index: old.index, next: others}
			}
		}
		if r.head.CompareAndSwap(head, &ref[T]{cell: c, index: index, next: others}) {
			return nil
		}
	}
}
