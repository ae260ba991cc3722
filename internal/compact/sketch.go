package compact

import (
	"math"
	"math/bits"
)

const (
	sketchBits  = 6
	sketchCells = 1 << sketchBits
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
	for ; len(image) >= 8; image = image[1:] {
		hash := word(image, 0) * spread
		if cell := &least[hash>>(64-sketchBits)]; hash < *cell {
			*cell = hash
		}
	}
	for i, hash := range least {
		s[i/16] = s[i/16]<<4 | (hash^hash>>32)*spread>>60
	}
	return s
}

// likeness returns the number of cells that agree.
func (s *sketch) likeness(other *sketch) int {
	var differing uint64 // a bit for each cell
	for i := range s {
		x := s[i] ^ other[i]
		x |= x >> 2
		differing = differing<<1 | (x|x>>1)&0x1111111111111111
	}
	return sketchCells - bits.OnesCount64(differing)
}
