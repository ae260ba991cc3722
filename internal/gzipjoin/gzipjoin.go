// Package gzipjoin makes one gzip member out of pieces that were deflated apart.
//
// A piece refers to nothing before it, ends on a byte boundary and has no final block, so any
// sequence of pieces is the start of a deflate stream. Only the checksum has to be put together.
package gzipjoin

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math"
	"slices"
	"sync"

	"github.com/klauspost/compress/flate"
)

// level is the fastest, as for the API server's own responses.
const level = 1

var (
	// header has no name, no time and an unknown operating system (RFC 1952, section 2.3).
	header = []byte{0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff}
	// finalBlock is stored and empty (RFC 1951, section 3.2.4).
	finalBlock = []byte{1, 0, 0, 0xff, 0xff}
)

// Piece is some bytes, deflated. It never changes.
type Piece struct {
	deflated []byte
	size     int
	crc      uint32
	shift    uint32 // moves a checksum past size bytes
}

type compressor struct {
	flate *flate.Writer
	out   bytes.Buffer
}

var compressors = sync.Pool{New: func() any {
	w, _ := flate.NewWriter(nil, level) // fails only for an unknown level
	return &compressor{flate: w}
}}

// Deflate makes a piece of plain, which it does not keep.
func Deflate(plain []byte) *Piece {
	c := compressors.Get().(*compressor)
	defer compressors.Put(c)
	c.out.Reset()
	c.flate.Reset(&c.out)
	// Neither fails, as they write to memory.
	_, _ = c.flate.Write(plain)
	_ = c.flate.Flush()
	return &Piece{deflated: bytes.Clone(c.out.Bytes()), size: len(plain), crc: crc32.ChecksumIEEE(plain), shift: shiftBy(len(plain))}
}

// Size is the length of the piece once inflated.
func (p *Piece) Size() int { return p.size }

// Memory is what the deflated bytes take.
func (p *Piece) Memory() int { return cap(p.deflated) }

// Inflate returns what a client would make of the piece.
func (p *Piece) Inflate() ([]byte, error) {
	plain, err := io.ReadAll(flate.NewReader(bytes.NewReader(slices.Concat(p.deflated, finalBlock))))
	if err != nil {
		return nil, fmt.Errorf("inflating a piece: %w", err)
	}
	if len(plain) != p.size || crc32.ChecksumIEEE(plain) != p.crc {
		return nil, errors.New("a piece does not match its checksum")
	}
	return plain, nil
}

// Writer writes one gzip member. It holds no compressor and no buffer, and makes small writes.
type Writer struct {
	w         io.Writer
	err       error // the first, after which nothing is written
	crc, size uint32
}

// NewWriter starts a member on w.
func NewWriter(w io.Writer) *Writer {
	member := &Writer{w: w}
	member.put(header)
	return member
}

// Write adds bytes without compressing them.
func (w *Writer) Write(plain []byte) (int, error) {
	for part := range slices.Chunk(plain, math.MaxUint16) {
		n := uint16(len(part))
		w.put([]byte{0, byte(n), byte(n >> 8), byte(^n), byte(^n >> 8)})
		w.put(part)
	}
	if w.err != nil {
		return 0, w.err
	}
	w.crc = crc32.Update(w.crc, crc32.IEEETable, plain)
	w.size += uint32(len(plain))
	return len(plain), nil
}

// WritePiece adds a piece as it is.
func (w *Writer) WritePiece(p *Piece) error {
	w.put(p.deflated)
	w.crc = multiply(w.crc, p.shift) ^ p.crc
	w.size += uint32(p.size)
	return w.err
}

// Close ends the member. It does not close the underlying writer.
func (w *Writer) Close() error {
	w.put(finalBlock)
	w.put(binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32(nil, w.crc), w.size))
	return w.err
}

func (w *Writer) put(p []byte) {
	if w.err == nil {
		_, w.err = w.w.Write(p)
	}
}
