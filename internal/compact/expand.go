package compact

import (
	"slices"
	"sort"
	"sync"
	"unsafe"
)

// image is an object as the encoder wrote it. Its data may be scratch space, so its segments say
// where the same bytes lie for good.
type image struct {
	data     string
	segments []segment // in order, and covering data
}

type segment struct {
	end int
	// stable is empty if the bytes are only in the image's data.
	stable string
	// common is set if they are part of a base.
	common bool
}

// expander makes images of packed objects. It has scratch space for each link of the longest chain.
type expander [maxChain]struct {
	data     []byte
	segments []segment
}

var expanders = sync.Pool{New: func() any { return new(expander) }}

func newExpander() *expander { return expanders.Get().(*expander) }

// release ends the life of the expander's images.
func (x *expander) release() {
	for i := range x {
		if cap(x[i].data) > maxPooledBuffer {
			return
		}
		clear(x[i].segments)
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
		scratch.segments = append(scratch.segments[:0], segment{end: len(v.data), stable: v.data, common: v == v.family.base})
		return image{data: v.data, segments: scratch.segments}
	}
	parent, delta := x.link(depth+1, v.parent, identity), reader{data: v.data}
	data := append(slices.Grow(scratch.data[:0], len(identity)+delta.int()), identity...)
	segments := scratch.segments[:0]
	for alignment := 0; ; {
		step := delta.int()
		if literal := delta.next(step >> sourceBits); literal != "" {
			data = append(data, literal...)
			segments = append(segments, segment{end: len(data) - len(identity), stable: literal})
		}
		source, at := step&sourceMask, len(data)-len(identity)
		if source == fromNowhere {
			scratch.data, scratch.segments = data, segments
			return image{data: view(data[len(identity):]), segments: segments}
		}
		n := delta.int()
		if source == fromSelf {
			data = repeat(data, delta.int(), n)
			segments = append(segments, segment{end: at + n})
			continue
		}
		from := at + alignment
		if source == fromParent {
			if from += delta.signed(); n >= longCopy {
				alignment = from - at
			}
		}
		data = append(data, parent.data[from:from+n]...)
		segments = parent.appendSegments(segments, from, from+n, at)
	}
}

// repeat appends n bytes from a distance before the end, which may be less than n.
func repeat(data []byte, distance, n int) []byte {
	for from, end := len(data)-distance, len(data)+n; len(data) < end; {
		data = append(data, data[from:min(len(data), from+end-len(data))]...)
	}
	return data
}

// appendSegments appends the segments of data[from:to], for an image that has those bytes at at.
func (im image) appendSegments(segments []segment, from, to, at int) []segment {
	for i := sort.Search(len(im.segments), func(i int) bool { return im.segments[i].end > from }); from < to; i++ {
		p := im.segments[i]
		n := min(p.end, to) - from
		segments = append(segments, segment{end: at + n, stable: p.cut(from, n), common: p.common})
		from, at = from+n, at+n
	}
	return segments
}

// cut returns the n stable bytes at a place in the image, or nothing unless s has them all.
func (s *segment) cut(at, n int) string {
	if s.stable == "" || at+n > s.end {
		return ""
	}
	return s.stable[len(s.stable)-(s.end-at):][:n]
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
