package compact

import (
	"slices"
	"sort"
	"sync"
	"unsafe"
)

// image is an object as the encoder wrote it. Its data may be scratch space, so its pieces say
// where the same bytes lie for good.
type image struct {
	data   string
	pieces []piece // in order, and covering data
}

type piece struct {
	end int
	// lasting is empty if the bytes are only in the image's data.
	lasting string
	// common is set if they are part of a base.
	common bool
}

// expander makes images of packed objects. It has scratch space for each link of the longest chain.
type expander [maxChain]struct {
	data   []byte
	pieces []piece
}

var expanders = sync.Pool{New: func() any { return new(expander) }}

func newExpander() *expander { return expanders.Get().(*expander) }

// release ends the life of the expander's images.
func (x *expander) release() {
	for i := range x {
		if cap(x[i].data) > maxPooledBuffer {
			return
		}
		clear(x[i].pieces)
	}
	expanders.Put(x)
}

// expand returns the image of v. It may be called once.
func (x *expander) expand(v *Packed, identity string) image { return x.link(0, v, identity) }

func (x *expander) link(depth int, v *Packed, identity string) image {
	if v == nil {
		return image{}
	}
	scratch := &x[depth]
	if v.storedAs == asPlain {
		scratch.pieces = append(scratch.pieces[:0], piece{end: len(v.data), lasting: v.data, common: v == v.family.base})
		return image{data: v.data, pieces: scratch.pieces}
	}
	parent, delta := x.link(depth+1, v.parent, identity), reader{data: v.data}
	data := append(slices.Grow(scratch.data[:0], len(identity)+delta.int()), identity...)
	pieces := scratch.pieces[:0]
	for alignment := 0; ; {
		step := delta.int()
		if literal := delta.next(step >> sourceBits); literal != "" {
			data = append(data, literal...)
			pieces = append(pieces, piece{end: len(data) - len(identity), lasting: literal})
		}
		source, at := step&sourceMask, len(data)-len(identity)
		if source == fromNowhere {
			scratch.data, scratch.pieces = data, pieces
			return image{data: view(data[len(identity):]), pieces: pieces}
		}
		n := delta.int()
		if source == fromSelf {
			data = repeat(data, delta.int(), n)
			pieces = append(pieces, piece{end: at + n})
			continue
		}
		from := at + alignment
		if source == fromParent {
			if from += delta.signed(); n >= longCopy {
				alignment = from - at
			}
		}
		data = append(data, parent.data[from:from+n]...)
		pieces = parent.appendPieces(pieces, from, from+n, at)
	}
}

// repeat appends n bytes from a distance before the end, which may be less than n.
func repeat(data []byte, distance, n int) []byte {
	for from, end := len(data)-distance, len(data)+n; len(data) < end; {
		data = append(data, data[from:min(len(data), from+end-len(data))]...)
	}
	return data
}

// appendPieces appends the pieces of data[from:to], for an image that has those bytes at at.
func (im image) appendPieces(pieces []piece, from, to, at int) []piece {
	for i := sort.Search(len(im.pieces), func(i int) bool { return im.pieces[i].end > from }); from < to; i++ {
		p := im.pieces[i]
		n := min(p.end, to) - from
		pieces = append(pieces, piece{end: at + n, lasting: p.cut(from, n), common: p.common})
		from, at = from+n, at+n
	}
	return pieces
}

// cut returns the n lasting bytes at a place in the image, or nothing unless p has them all.
func (p *piece) cut(at, n int) string {
	if p.lasting == "" || at+n > p.end {
		return ""
	}
	return p.lasting[len(p.lasting)-(p.end-at):][:n]
}

// view returns b as a string, for as long as b does not change.
func view(b []byte) string { return unsafe.String(unsafe.SliceData(b), len(b)) }

// reader takes varints and bytes from the front of data.
type reader struct {
	data string
	pos  int
}

func (r *reader) uint() uint64 {
	var n uint64
	for shift := uint(0); ; shift += 7 {
		b := r.data[r.pos]
		r.pos++
		n |= uint64(b&0x7f) << (shift & 63)
		if b < 0x80 {
			return n
		}
	}
}

func (r *reader) int() int { return int(r.uint()) }

// signed undoes binary.AppendVarint.
func (r *reader) signed() int {
	n := r.int()
	return n>>1 ^ -(n & 1)
}

func (r *reader) next(n int) string {
	r.pos += n
	return r.data[r.pos-n : r.pos]
}
