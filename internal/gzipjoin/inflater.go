package gzipjoin

import (
	"bytes"
	"fmt"
	"io"

	"github.com/klauspost/compress/flate"
)

// Inflater reads parts of pieces. It goes on from where it stopped if it can, and otherwise starts at
// the beginning of the piece. The zero value is ready for use.
type Inflater struct {
	piece  *Piece
	offset int
	source bytes.Reader
	flate  io.Reader
}

// ReadAt fills plain with what p has from offset on, once inflated.
func (in *Inflater) ReadAt(p *Piece, plain []byte, offset int) (err error) {
	if in.flate == nil {
		in.flate = flate.NewReader(&in.source)
	}
	if in.piece != p || in.offset > offset {
		in.source.Reset(p.deflated)
		in.offset, err = 0, in.flate.(flate.Resetter).Reset(&in.source, nil)
	}
	// The caller's buffer has room for what is skipped, a part at a time.
	for err == nil && in.offset < offset && len(plain) > 0 {
		err = in.read(plain[:min(len(plain), offset-in.offset)])
	}
	if err == nil {
		err = in.read(plain)
	}
	if in.piece = p; err != nil {
		in.piece = nil
		return fmt.Errorf("inflating a piece: %w", err)
	}
	return nil
}

// Forget lets go of the last piece.
func (in *Inflater) Forget() {
	in.piece = nil
	in.source.Reset(nil)
}

func (in *Inflater) read(plain []byte) error {
	n, err := io.ReadFull(in.flate, plain)
	in.offset += n
	return err
}
