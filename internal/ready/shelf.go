package ready

import "sync/atomic"

// Shelf holds the ready-made bytes of one object. The zero value is empty.
type Shelf struct {
	items  row // the packs that the object is in
	blocks row // those of the runs that start with the object
}

// Clear is for an object that has been replaced, which would otherwise keep its neighbours' old bytes
// alive. It may end leases. The shelf can be used again.
func (s *Shelf) Clear() {
	s.items.clear()
	s.blocks.clear()
}

// item returns the object's bytes, or an item without a pack if they are not there now.
func (s *Shelf) item(l label) item {
	if r := s.items.find(l); r != nil {
		return item{pack: r.cell.load(), index: r.index}
	}
	return item{}
}

// row is a list with at most one ref for each label. It is replaced whole, and read without a lock.
type row struct{ head atomic.Pointer[ref] }

// ref is an object's place in a cell. It never changes.
type ref struct {
	cell  *cell
	index int
	next  *ref
}

func (r *ref) find(l label) *ref {
	for r != nil && r.cell.label != l {
		r = r.next
	}
	return r
}

func (r *row) find(l label) *ref { return r.head.Load().find(l) }

func (r *row) clear() {
	if r.head.Load() == nil {
		return
	}
	for old := r.head.Swap(nil); old != nil; old = old.next {
		old.cell.release()
	}
}

// successor returns the ref that has taken the place of old, if any has.
func (r *row) successor(old *ref) *ref {
	if now := r.find(old.cell.label); now != nil && now.cell != old.cell {
		return now
	}
	return nil
}

// hang puts an unsettled cell in the place of any other with its label, and returns nil. If the
// other is alive and will do, it stays and is returned.
func (r *row) hang(c *cell, index int, willDo func(other *cell) bool) (rival *ref) {
	c.holds.Add(1)
	for {
		head := r.head.Load()
		if rival = head.find(c.label); rival != nil && willDo(rival.cell) && !rival.cell.dead() {
			c.release()
			return rival
		}
		var others *ref
		for old := head; old != nil; old = old.next {
			if old != rival && !old.cell.dead() {
				others = &ref{cell: old.cell, index: old.index, next: others}
			}
		}
		if r.head.CompareAndSwap(head, &ref{cell: c, index: index, next: others}) {
			if rival != nil {
				rival.cell.release()
			}
			return nil
		}
	}
}

func always(*cell) bool { return true }
func never(*cell) bool  { return false }
