package compact

// Hold adds v to what Size counts, with whatever it rests on that is not counted yet.
func (p *Packer) Hold(v *Packed) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for ; v != nil && v.holds.Add(1) == 1; v = v.parent {
		p.held += v.ownSize()
	}
}

// Release undoes Hold. It returns the bytes that Size counts no longer, which are now the caller's
// to count for as long as it keeps v. That is exact if the caller forgets objects in the order in
// which it released them.
func (p *Packer) Release(v *Packed) (freed int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for ; v != nil && v.holds.Add(-1) == 0; v = v.parent {
		if freed += v.ownSize(); v == v.family.base {
			p.bases.dropIf(func(base *Packed) bool { return base == v })
		}
	}
	p.held -= freed
	return freed
}

// Size returns the bytes of the objects that are held, and of the Packer itself.
func (p *Packer) Size() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.held + p.bases.size()
}

// DropUnused forgets the bases that no held object uses, such as those of objects that were packed
// for one request. An object that is held later still has its base, but gets no new siblings.
func (p *Packer) DropUnused() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.bases.dropIf(func(base *Packed) bool { return base.holds.Load() == 0 })
}
