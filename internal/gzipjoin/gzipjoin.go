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
	"slices"
	"sync"

	"github.com/klauspost/compress/flate"
)

// minDeflated is the length from which compression is worth a try. Shorter ones fit in a byte.
const minDeflated = 256

var (
	// header has no name, no time and an unknown operating system (RFC 1952, section 2.3).
	header = []byte{0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff}
	// finalBlock is stored and empty (RFC 1951, section 3.2.4).
	finalBlock = []byte{1, 0, 0, 0xff, 0xff}
	// syncBlock is the same but not final. Go's reader holds back what it has until it sees one.
	syncBlock = []byte{0, 0, 0, 0xff, 0xff}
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

var (
	// fastest is for bytes that are sent once, as for the API server's own responses.
	fastest = newCompressors(1)
	// tighter is for pieces, which are kept. Of Pods it makes a seventh less, in a quarter more time.
	tighter = newCompressors(3)
)

func newCompressors(level int) *sync.Pool {
	return &sync.Pool{New: func() any {
		w, _ := flate.NewWriter(nil, level) // fails only for an unknown level
		return &compressor{flate: w}
	}}
}

// deflate lends use the deflated form of what write writes. Writes do not fail, as they go to memory.
func deflate(compressors *sync.Pool, write func(io.Writer), use func(deflated []byte)) {
	c := compressors.Get().(*compressor)
	defer compressors.Put(c)
	c.out.Reset()
	c.flate.Reset(&c.out)
	write(c.flate)
	_ = c.flate.Flush()
	use(c.out.Bytes())
}

// Deflate makes a piece of the texts, with the separator between them. It does not keep them.
func Deflate(separator []byte, texts ...[]byte) *Piece {
	p := &Piece{}
	add := func(w io.Writer, plain []byte) {
		_, _ = w.Write(plain)
		p.size, p.crc = p.size+len(plain), crc32.Update(p.crc, crc32.IEEETable, plain)
	}
	deflate(tighter, func(w io.Writer) {
		for i, text := range texts {
			if i > 0 {
				add(w, separator)
			}
			add(w, text)
		}
	}, func(deflated []byte) { p.deflated = bytes.Clone(deflated) })
	p.shift = shiftBy(p.size)
	return p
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

// Member makes one gzip member, a part at a time. A reader can inflate all that it has been given so
// far. Between calls it holds no compressor. The zero value is ready for use.
type Member struct {
	started   bool
	crc, size uint32
}

func (m *Member) start(out *bytes.Buffer) {
	if !m.started {
		m.started = true
		out.Write(header)
	}
}

// Add compresses plain, and adds it to out.
func (m *Member) Add(out *bytes.Buffer, plain []byte) {
	m.start(out)
	switch n := len(plain); {
	case n >= minDeflated:
		deflate(fastest, func(w io.Writer) { _, _ = w.Write(plain) }, func(deflated []byte) { out.Write(deflated) })
	case n > 0:
		out.Write([]byte{0, byte(n), 0, ^byte(n), 0xff}) // a stored block
		out.Write(plain)
		out.Write(syncBlock)
	}
	m.crc = crc32.Update(m.crc, crc32.IEEETable, plain)
	m.size += uint32(len(plain))
}

// AddPiece adds a piece to out as it is.
func (m *Member) AddPiece(out *bytes.Buffer, p *Piece) {
	m.start(out)
	out.Write(p.deflated)
	m.crc = multiply(m.crc, p.shift) ^ p.crc
	m.size += uint32(p.size)
}

// End adds the end of the member to out.
func (m *Member) End(out *bytes.Buffer) {
	m.start(out)
	out.Write(finalBlock)
	out.Write(binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32(nil, m.crc), m.size))
}
