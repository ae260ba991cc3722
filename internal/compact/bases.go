package compact

import (
	"hash/maphash"
	"slices"
	"unsafe"
)

const (
	// Only images of these sizes are compared with their siblings.
	minBase, maxBase = 64, 128 << 10
	// maxOffers bounds the bases that new objects choose from, and maxWishes the objects that are
	// remembered for the sake of new bases. Both are searched from end to end.
	maxOffers, maxWishes = 256, 128

	// chanceLikeness is what the nearest of many unrelated sketches reaches.
	chanceLikeness = 10
	// likenessNoise is a difference in likeness that means nothing.
	likenessNoise = 4
)

var seed = maphash.MakeSeed()

// bases decides which base an object gets, and when an object becomes one.
//
// A base is a plain image, and costs several times what a delta does. So an object first leaves
// only a wish: its sketch. Later objects that are nearer to the wish than to any base add up what
// it would have saved them, and the one that brings the sum to a base's price becomes that base.
// Objects without siblings thus never pay for one.
type bases struct {
	offers []offer
	clock  uint64 // counts the uses of offers
	wishes []wish
	oldest int // of wishes, once there are maxWishes
}

type offer struct {
	sketch sketch
	kin    *kin
	usedAt uint64
}

type wish struct {
	sketch sketch
	owner  uint32 // so that the versions of one object do not pass for siblings
	saving int32
}

// nearest returns the base that is most like an image, or nil. It is never more than twice as large.
func (b *bases) nearest(l layout, s *sketch, size int) (k *kin, likeness int) {
	var best *offer
	likeness = chanceLikeness
	for i := range b.offers {
		o := &b.offers[i]
		if n := s.likeness(&o.sketch); n > likeness && o.kin.layout == l && len(o.kin.base.data) <= 2*size {
			best, likeness = o, n
		}
	}
	if best == nil {
		return nil, likeness
	}
	b.clock++
	best.usedAt = b.clock
	return best.kin, likeness
}

// note takes an object that costs some bytes with a base of some likeness, and reports whether it
// should rather become a base, at the price.
func (b *bases) note(identity string, s *sketch, likeness, cost, price int) bool {
	owner := uint32(maphash.String(seed, identity))
	var best *wish
	nearer := likeness + likenessNoise
	for i := range b.wishes {
		if n := s.likeness(&b.wishes[i].sketch); n > nearer {
			best, nearer = &b.wishes[i], n
		}
	}
	switch {
	case best == nil && len(b.wishes) < maxWishes:
		b.wishes = append(b.wishes, wish{sketch: *s, owner: owner})
	case best == nil:
		b.wishes[b.oldest], b.oldest = wish{sketch: *s, owner: owner}, (b.oldest+1)%maxWishes
	case best.owner != owner:
		best.owner = owner
		best.saving += int32(cost * (nearer - likeness) / (sketchCells - likeness))
		// The object itself is then free, but that must not let chance make a base of a random one.
		if int(best.saving) >= max(price-cost, price/2) {
			*best = wish{}
			return true
		}
	}
	return false
}

// offer adds a base, if need be in the place of the one that has gone unused the longest.
func (b *bases) offer(k *kin, s *sketch) {
	b.clock++
	added := offer{sketch: *s, kin: k, usedAt: b.clock}
	if len(b.offers) < maxOffers {
		b.offers = append(b.offers, added)
		return
	}
	idlest := &b.offers[0]
	for i := range b.offers {
		if b.offers[i].usedAt < idlest.usedAt {
			idlest = &b.offers[i]
		}
	}
	*idlest = added
}

func (b *bases) withdraw(k *kin) {
	b.offers = slices.DeleteFunc(b.offers, func(o offer) bool { return o.kin == k })
}

// size includes the bases that only their offers keep alive.
func (b *bases) size() int {
	size := cap(b.offers)*int(unsafe.Sizeof(offer{})) + cap(b.wishes)*int(unsafe.Sizeof(wish{}))
	for i := range b.offers {
		if base := b.offers[i].kin.base; base.holds.Load() == 0 {
			size += base.ownSize()
		}
	}
	return size
}
