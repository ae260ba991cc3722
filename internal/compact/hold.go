package compact

import (
	"slices"
	"sync/atomic"
)

// fewMembers is the most objects whose base may cost more than it saves them.
const fewMembers = 3

// family is the state of a base. The Packer's lock guards changes to it.
type family struct {
	// members counts the held objects that rest on the base.
	members atomic.Int32
	// worthAt is a number of members for which repacking was found to save nothing.
	worthAt atomic.Int32
	// retired is set once the base is to get no more members.
	retired atomic.Bool
	// releasedAt is the latest time at which a member was released.
	releasedAt int64
}

// isSparse reports whether the kin has a base that might be better dissolved.
func (k *kin) isSparse() bool {
	members := k.members.Load()
	return members > 0 && members <= fewMembers && members != k.worthAt.Load()
}

// Hold adds v to what Size counts, with whatever it rests on that is not counted yet.
func (p *Packer) Hold(v *Packed) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.hold(v)
}

// Release undoes Hold at a time, such as a revision. It returns the bytes that Size counts no
// longer, which are now the caller's to count for as long as it keeps v. That is exact if the
// caller forgets objects in the order in which it released them.
func (p *Packer) Release(v *Packed, at int64) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	v.kin.releasedAt = max(v.kin.releasedAt, at)
	return p.release(v)
}

// Size returns the bytes of the objects that are held and of the Packer itself, and how many of
// them are in bases that few objects use.
func (p *Packer) Size() (size, sparse int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.held + p.bases.size(), p.sparse
}

// DropUnused forgets the bases that no held object uses, such as those of objects that were packed
// for one request. An object that is held later still has its base, but gets no new siblings.
func (p *Packer) DropUnused() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.bases.offers = slices.DeleteFunc(p.bases.offers, func(o offer) bool { return o.kin.base.holds.Load() == 0 })
}

func (p *Packer) hold(v *Packed) {
	p.changeFamily(v.kin, func(f *family) { f.members.Add(1) })
	for ; v != nil && v.holds.Add(1) == 1; v = v.parent {
		p.held += v.ownSize()
	}
}

func (p *Packer) release(v *Packed) (freed int) {
	p.changeFamily(v.kin, func(f *family) {
		if f.members.Add(-1) == 0 {
			p.retire(v.kin)
		}
	})
	for ; v != nil && v.holds.Add(-1) == 0; v = v.parent {
		freed += v.ownSize()
	}
	p.held -= freed
	return freed
}

func (p *Packer) retire(k *kin) {
	if !k.retired.Swap(true) {
		p.bases.withdraw(k)
	}
}

// changeFamily keeps the count of sparse bytes right. It does nothing to a kin without a base.
func (p *Packer) changeFamily(k *kin, change func(*family)) {
	if k.base == nil {
		return
	}
	if k.isSparse() {
		p.sparse -= k.base.ownSize()
	}
	if change(&k.family); k.isSparse() {
		p.sparse += k.base.ownSize()
	}
}
