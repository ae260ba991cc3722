package compact

import (
	"hash/maphash"
	"slices"
	"unsafe"
)

const (
	// Only images of these sizes are compared with their siblings.
	minBase, maxBase = 64, 128 << 10
	// maxActive bounds the bases that new objects choose from, and maxCandidates the objects that are
	// remembered for the sake of new bases. Both are searched from end to end.
	maxActive, maxCandidates = 256, 128

	// chanceSimilarity is what the nearest of many unrelated sketches reaches.
	chanceSimilarity = 10
	// similarityNoise is a difference in similarity that means nothing.
	similarityNoise = 4
)

var seed = maphash.MakeSeed()

// bases decides which base an object gets, and when an object becomes one.
//
// A base is a plain image, and costs several times what a delta does. So an object first leaves
// only a candidate: its sketch. Later objects that are nearer to the candidate than to any base add up what
// it would have saved them, and the one that brings the sum to a base's price becomes that base.
// Objects without siblings thus never pay for one.
type bases struct {
	active     []activeBase
	clock      uint64 // counts the uses of active bases
	candidates []candidate
	oldest     int // of candidates, once there are maxCandidates
}

type activeBase struct {
	sketch sketch
	family *family
	usedAt uint64
}

type candidate struct {
	sketch sketch
	owner  uint32 // so that the versions of one object do not pass for siblings
	saving int32
}

// nearest returns the base that is most like an image, or nil. It is never more than twice as large.
func (b *bases) nearest(l layout, s *sketch, size int) (f *family, similarity int) {
	var best *activeBase
	similarity = chanceSimilarity
	for i := range b.active {
		o := &b.active[i]
		if n := s.similarity(&o.sketch); n > similarity && o.family.layout == l && len(o.family.base.data) <= 2*size {
			best, similarity = o, n
		}
	}
	if best == nil {
		return nil, similarity
	}
	b.clock++
	best.usedAt = b.clock
	return best.family, similarity
}

// note takes an object that costs some bytes with a base of some similarity, and reports whether it
// should rather become a base, at the price.
func (b *bases) note(identity string, s *sketch, similarity, cost, price int) bool {
	owner := uint32(maphash.String(seed, identity))
	var best *candidate
	nearer := similarity + similarityNoise
	for i := range b.candidates {
		if n := s.similarity(&b.candidates[i].sketch); n > nearer {
			best, nearer = &b.candidates[i], n
		}
	}
	switch {
	case best == nil && len(b.candidates) < maxCandidates:
		b.candidates = append(b.candidates, candidate{sketch: *s, owner: owner})
	case best == nil:
		b.candidates[b.oldest], b.oldest = candidate{sketch: *s, owner: owner}, (b.oldest+1)%maxCandidates
	case best.owner != owner:
		best.owner = owner
		best.saving += int32(cost * (nearer - similarity) / (sketchCells - similarity))
		// The object itself is then free, but that must not let chance make a base of a random one.
		if int(best.saving) >= max(price-cost, price/2) {
			*best = candidate{}
			return true
		}
	}
	return false
}

// activate adds a base, if need be in the place of the one that has gone unused the longest.
func (b *bases) activate(f *family, s *sketch) {
	b.clock++
	added := activeBase{sketch: *s, family: f, usedAt: b.clock}
	if len(b.active) < maxActive {
		b.active = append(b.active, added)
		return
	}
	idlest := &b.active[0]
	for i := range b.active {
		if b.active[i].usedAt < idlest.usedAt {
			idlest = &b.active[i]
		}
	}
	*idlest = added
}

func (b *bases) dropIf(unwanted func(base *Packed) bool) {
	b.active = slices.DeleteFunc(b.active, func(o activeBase) bool { return unwanted(o.family.base) })
}

// size includes the bases that only this list keeps alive.
func (b *bases) size() int {
	size := cap(b.active)*int(unsafe.Sizeof(activeBase{})) + cap(b.candidates)*int(unsafe.Sizeof(candidate{}))
	for i := range b.active {
		if base := b.active[i].family.base; base.holds.Load() == 0 {
			size += base.ownSize()
		}
	}
	return size
}
