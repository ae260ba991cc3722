package compact

import "iter"

// Survivor is a held object, with the caller's name for it.
type Survivor[T any] struct {
	Owner    T
	Identity string
	Packed   *Packed
	// Repacked is set by Repack.
	Repacked *Packed
}

// Survivors picks out the objects whose bases have few others left, and groups them by base.
// It takes no lock.
func Survivors[T any](held iter.Seq2[T, *Packed], identity func(T) string) (groups [][]Survivor[T]) {
	places := map[*kin]int{}
	for owner, v := range held {
		if !v.kin.isSparse() {
			continue
		}
		i, ok := places[v.kin]
		if !ok {
			i, places[v.kin], groups = len(groups), len(groups), append(groups, nil)
		}
		groups[i] = append(groups[i], Survivor[T]{Owner: owner, Identity: identity(owner), Packed: v})
	}
	return groups
}

// Repack packs a group of survivors without their base, and reports whether to Replace them. It
// does not while the caller keeps released objects with that base, as it does all that were
// released after the time forgotten: the base would stay, and nobody would count it. Either way
// the base gets no more members, so that objects which keep changing leave it by themselves.
func Repack[T any](p *Packer, group []Survivor[T], forgotten int64) bool {
	k := group[0].Packed.kin
	p.mu.Lock()
	p.retire(k)
	ready := k.releasedAt <= forgotten && int(k.members.Load()) == len(group)
	p.mu.Unlock()
	if !ready {
		return false
	}
	saving := k.base.ownSize()
	for i := range group {
		s := &group[i]
		s.Repacked = p.repack(s.Packed, s.Identity)
		if s.Repacked == nil {
			return false
		}
		saving += s.Packed.Size() - s.Repacked.Size()
	}
	if saving <= 0 {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.changeFamily(k, func(f *family) { f.worthAt.Store(int32(len(group))) })
	}
	return saving > 0
}

// repack makes no new base, which would only have few members in its turn. It returns nil if the
// result does not expand to the same image.
func (p *Packer) repack(v *Packed, identity string) *Packed {
	e, before, after := newEncoder(), newExpander(), newExpander()
	defer e.release()
	defer before.release()
	defer after.release()
	e.layout, e.buf = v.kin.layout, append(e.buf, before.expand(v, identity).data...)
	s := sketchOf(e.buf)
	p.mu.Lock()
	nearest, _ := p.bases.nearest(e.layout, &s, len(e.buf))
	p.mu.Unlock()
	repacked := e.against(nearest, identity)
	if repacked == nil {
		repacked = p.alone(e, identity)
	}
	repacked.heap, repacked.checksum = v.heap, v.checksum
	if after.expand(repacked, identity).data != view(e.buf) {
		p.distrust(errRepacked)
		return nil
	}
	return repacked
}

// Replace holds the repacked objects in the place of the survivors, and reports whether it did.
// It does not if any member of their base has come or gone since Repack. The caller must see
// that it still holds the survivors, and release none until it has stored the replacements.
func Replace[T any](p *Packer, group []Survivor[T], forgotten int64) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	k := group[0].Packed.kin
	if k.releasedAt > forgotten || int(k.members.Load()) != len(group) {
		return false
	}
	for _, s := range group {
		p.hold(s.Repacked)
		p.release(s.Packed)
	}
	return true
}
