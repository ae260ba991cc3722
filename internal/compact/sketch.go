package compact

import (
	"math"
	"math/bits"
)

const (
	sketchBits  = 6
	sketchCells = 1 << sketchBits
	// sampleFrom is the size from which a quarter of an image's runs are enough to fill the cells.
	sampleFrom = 1 << 10
)

// sketch is a MinHash of an image. Every run of eight bytes is hashed to one of the cells, and a
// cell keeps four bits of its least hash. Two sketches agree in about the share of their cells
// that the images have runs in common, and in a sixteenth of the others by chance.
type sketch [sketchCells / 16]uint64

func sketchOf(image []byte) (s sketch) {
	var least [sketchCells]uint64
	for i := range least {
		least[i] = math.MaxUint64
	}
	add := func(at int) {
		hash := word(image, at) * hashMultiplier
		cell := hash >> (64 - sketchBits)
		least[cell] = min(least[cell], hash)
	}
	if len(image) < sampleFrom {
		for at := 0; at+8 <= len(image); at++ {
			add(at)
		}
	} else {
		for block := 0; block+64+8 <= len(image); block += 64 {
			for starts := sampled((*[64]byte)(image[block:])); starts != 0; starts &= starts - 1 {
				bit := bits.TrailingZeros64(starts)
				add(block + bit%8*8 + bit/8)
			}
		}
	}
	for i, hash := range least {
		s[i/16] = s[i/16]<<4 | (hash^hash>>32)*hashMultiplier>>60
	}
	return s
}

// sampled marks the bytes that end in the bits 01, as most vowels do. Choosing by content picks the
// same runs wherever they lie. Byte i of word w gets bit 8i+w.
func sampled(block *[64]byte) (starts uint64) {
	for w := range 8 {
		x := word(block[:], 8*w)
		starts |= x &^ (x >> 1) & 0x0101010101010101 << w
	}
	return starts
}

// similarity returns the number of cells that agree.
func (s *sketch) similarity(t *sketch) int {
	return sketchCells - bits.OnesCount64(nonzeroCells(s[0]^t[0])|nonzeroCells(s[1]^t[1])<<1|nonzeroCells(s[2]^t[2])<<2|nonzeroCells(s[3]^t[3])<<3)
}

// nonzeroCells returns the lowest bit of each cell that is not zero.
func nonzeroCells(x uint64) uint64 {
	x |= x >> 2
	return (x | x>>1) & 0x1111111111111111
}
