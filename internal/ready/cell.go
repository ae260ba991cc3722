package ready

import (
	"cmp"
	"context"
	"crypto/sha256"
	"sync/atomic"
	"unique"
	"weak"
)

const (
	// keepRatio is the least by which a pack must shrink to be kept.
	keepRatio = 2
	// allowance lets a cell keep its first object, which has no neighbour to be compressed against.
	allowance = 2 << 10
	// cellOverhead is roughly what a cell and its lease cost, and refOverhead what each ref to it does.
	cellOverhead = 464
	refOverhead  = 24
)

// label tells apart the cells of a row.
type label struct {
	form unique.Handle[string]
	// casual cells are evicted when idle: the packs of groups, and the blocks of runs that are peculiar
	// to one selection. They have a place of their own, so no selector can push out what everyone uses.
	casual bool
}

// cell is a pack that one sender makes while any others wait.
//
// Its maker first hangs it on the shelves, then makes the pack without waiting for another cell
// or for a client, and then settles it, with or without a pack. A settled cell without one, be it
// failed or evicted, is dead: the next sender to need it hangs a new one in its place.
type cell struct {
	label label
	// digest names the members of a block.
	digest  [sha256.Size]byte
	settled chan struct{}
	// holds counts the refs that no other has replaced, and the maker until it settles the cell.
	holds atomic.Int32
	// Before settled is closed, either lent is set, or lease and kept are, or none.
	lent  weak.Pointer[pack]
	lease Lease
	kept  atomic.Pointer[pack]
}

func newCell(l label) *cell {
	c := &cell{label: l, settled: make(chan struct{})}
	c.holds.Store(1)
	return c
}

// fill gives an unsettled cell its pack, at the expense of the owner's budget. A pack that hardly
// shrinks would be another copy of its objects in each form. That is only lent, as is a confidential
// one: it lasts for as long as some sender holds it.
func (c *cell) fill(p *pack, owner Object) {
	if owner.Confidential() || p.memory() > p.size()/keepRatio+allowance {
		c.lent = weak.Make(p)
		return
	}
	c.kept.Store(p)
	c.lease = owner.Charge(tenant{weak.Make(c)}, cellOverhead+p.memory(), !c.label.casual)
}

func (c *cell) value() *pack { return cmp.Or(c.kept.Load(), c.lent.Value()) }

func (c *cell) settle() {
	close(c.settled)
	c.release()
}

// release ends a hold. The last one ends the lease, so that the budget need not wait for the collector.
func (c *cell) release() {
	if c.holds.Add(-1) == 0 && c.lease != nil {
		c.lease.End()
	}
}

func (c *cell) isSettled() bool {
	select {
	case <-c.settled:
		return true
	default:
		return false
	}
}

func (c *cell) dead() bool { return c.isSettled() && c.value() == nil }

// load returns the pack, or nil if it is not there now.
func (c *cell) load() *pack {
	if !c.isSettled() {
		return nil
	}
	p := c.value()
	if p != nil && c.lease != nil {
		c.lease.Touch()
	}
	return p
}

// await returns the pack once the cell is settled, or nil if it is dead.
func (c *cell) await(ctx context.Context) (*pack, error) {
	select {
	case <-c.settled:
		return c.load(), nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// tenant is a cell as the budget sees it: weakly, so that it goes when its objects do.
type tenant struct{ cell weak.Pointer[cell] }

func (t tenant) Gone() bool { return t.cell.Value() == nil }

func (t tenant) Evict() {
	if c := t.cell.Value(); c != nil {
		c.kept.Store(nil)
	}
}
