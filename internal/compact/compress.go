package compact

import (
	"fmt"
	"slices"
	"unsafe"

	"github.com/klauspost/compress/s2"
)

// Compression is tried from either size on. Table indexes hardly compress, so
// a payload with few literals must be larger to be worth the attempt.
const (
	compressFromLiterals = 1 << 10
	compressFromPayload  = 4 << 10
)

// finish returns the payload, compressed if that saves at least a quarter.
func (e *encoder) finish() (payload string, compressed bool) {
	bound := s2.MaxEncodedLen(len(e.buf))
	if bound < 0 || e.literals < compressFromLiterals && len(e.buf) < compressFromPayload {
		return string(e.buf), false
	}
	e.squeezed = s2.Encode(slices.Grow(e.squeezed[:0], bound)[:bound], e.buf) //nolint:staticcheck // Its successor is one more module, and Kubernetes links this one already.
	if len(e.squeezed) > len(e.buf)-len(e.buf)/4 {
		return string(e.buf), false
	}
	if e.literals > 0 {
		// The object will point into the decompressed payload, for []byte too.
		e.heap += allocSize(len(e.buf)) - e.literalBytes
	}
	return string(e.squeezed), true
}

// decompress replaces the decoder's data by a private, expanded copy.
func (d *decoder) decompress() {
	// S2 only reads its source, so the payload can stand in for a slice.
	data, err := s2.Decode(nil, unsafe.Slice(unsafe.StringData(d.data), len(d.data)))
	if err != nil {
		panic(fmt.Errorf("compact: a payload was corrupted in memory: %w", err))
	}
	d.private, d.data = data, unsafe.String(unsafe.SliceData(data), len(data))
}
