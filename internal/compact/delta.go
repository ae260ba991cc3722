package compact

import (
	"encoding/binary"
	"math/bits"
)

// A delta rebuilds an image from its parent's image and the object's identity. It is the image's
// length, and then steps. A step is a number, holding the length of a literal above one of the
// sources below; that literal; and, unless it is the last, the length and the place of a copy.
//
// S2 and zstd take a dictionary too, but want tables of 32 KiB or more for each, and do not say
// where a string of their output came from, which is what lets an unpacked object share it.
const (
	fromAligned = iota // the parent, as far ahead or behind as the last long copy from it
	fromParent         // the parent, at a signed distance from there
	fromSelf           // the identity and the image so far, at a distance from their end
	fromNowhere        // the last step

	sourceBits = 2
	sourceMask = 1<<sourceBits - 1
)

const (
	// A copy from an aligned place is cheaper to write down, so it may be shorter.
	minAlignedCopy = 4
	minCopy        = 6
	// longCopy is the least that realigns. Shorter ones are mostly chance.
	longCopy = 12
	// parentStride is how far apart the parent's indexed places are.
	parentStride = 4
)

// differ finds deltas. Its fields are scratch space.
type differ struct {
	window []byte   // the parent, the identity and the image
	places []uint32 // in window, by the hash of the minCopy bytes there
	shift  uint     // makes an index into places of a hash
	delta  []byte
}

// diff returns a delta that is valid until the next call, and how many bytes it copies from the parent.
func (d *differ) diff(parent, identity string, image []byte) (delta []byte, copied int) {
	d.window = append(append(append(d.window[:0], parent...), identity...), image...)
	w, start := d.window, len(parent)+len(identity)
	d.index(len(parent), start)

	delta = binary.AppendUvarint(d.delta[:0], uint64(len(image)))
	written, alignment := start, -start
	for at := start; at+8 <= len(w); {
		from, n := d.match(at, at+alignment, len(parent))
		if n == 0 {
			at += 1 + (at-written)>>6 // ever faster through what does not compress
			continue
		}
		for from != 0 && from != len(parent) && at > written && w[from-1] == w[at-1] {
			from, at, n = from-1, at-1, n+1
		}
		switch literal := w[written:at]; {
		case from >= len(parent):
			delta = binary.AppendUvarint(appendStep(delta, literal, fromSelf, n), uint64(at-from))
		case from == at+alignment:
			delta = appendStep(delta, literal, fromAligned, n)
			copied += n
		default:
			delta = binary.AppendVarint(appendStep(delta, literal, fromParent, n), int64(from-at-alignment))
			copied += n
			if n >= longCopy {
				alignment = from - at
			}
		}
		at += n
		written = at
	}
	d.delta = appendLiteral(delta, w[written:], fromNowhere)
	return d.delta, copied
}

func appendLiteral(delta, literal []byte, source int) []byte {
	return append(binary.AppendUvarint(delta, uint64(len(literal)<<sourceBits|source)), literal...)
}

func appendStep(delta, literal []byte, source, copied int) []byte {
	return binary.AppendUvarint(appendLiteral(delta, literal, source), uint64(copied))
}

// index notes the places of the window before the image.
func (d *differ) index(parentEnd, start int) {
	w, width := d.window, min(max(bits.Len(uint(len(d.window)/4)), 9), 15)
	places, shift := append(d.places[:0], make([]uint32, 1<<width)...), uint(64-width)
	d.places, d.shift = places, shift
	for at := 0; at+8 <= parentEnd; at += parentStride {
		places[hashPlace(word(w, at))>>(shift&63)] = uint32(at)
	}
	for at := parentEnd; at < start && at+8 <= len(w); at++ {
		places[hashPlace(word(w, at))>>(shift&63)] = uint32(at)
	}
}

// match returns the better of two earlier places that read like at: the aligned one, and the last
// with the same hash. The length is zero if neither will do.
func (d *differ) match(at, aligned, parentEnd int) (from, n int) {
	w := d.window
	next := word(w, at)
	place := &d.places[hashPlace(next)>>(d.shift&63)]
	other := int(*place)
	*place = uint32(at)
	if aligned+minAlignedCopy <= parentEnd && uint32(word(w, aligned)) == uint32(next) {
		from, n = aligned, commonPrefix(w[aligned:parentEnd], w[at:])
	}
	if other < at && other != aligned && uint32(word(w, other)) == uint32(next) {
		source := w[other:]
		if other < parentEnd {
			source = w[other:parentEnd]
		}
		if m := commonPrefix(source, w[at:]); m >= minCopy && m > n+minAlignedCopy {
			return other, m
		}
	}
	return from, n
}

// hashMultiplier is 2⁶⁴ divided by the golden ratio. Multiplying by it mixes a word into its high bits.
const hashMultiplier = 0x9e3779b97f4a7c15

func word(b []byte, at int) uint64 { return binary.LittleEndian.Uint64(b[at : at+8]) }

func hashPlace(word uint64) uint64 { return (word << (64 - 8*minCopy)) * hashMultiplier }

func commonPrefix(a, b []byte) int {
	n, limit := 0, min(len(a), len(b))
	for ; n+8 <= limit; n += 8 {
		if differs := word(a, n) ^ word(b, n); differs != 0 {
			return n + bits.TrailingZeros64(differs)/8
		}
	}
	for n < limit && a[n] == b[n] {
		n++
	}
	return n
}
