package ready

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/crowsnest/crowsnest/internal/gzipjoin"
)

// writeSize is how much is gathered for one write, as each costs an HTTP/2 server two handoffs between goroutines.
const writeSize = 128 << 10

// ErrWrite wraps the error of an Output's writer.
var ErrWrite = errors.New("writing to the client")

// outputBuffers are apart from the larger ones for encoding, since a slow client holds one.
var outputBuffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}

// Output is a stream of plain bytes, or one gzip member. After an error it writes nothing more.
type Output struct {
	w    io.Writer
	buf  *bytes.Buffer
	gzip *gzipjoin.Writer // into buf; nil for plain bytes
	size int64
	err  error
}

// NewOutput returns an output that writes nothing to w before it has gathered a good deal, or is closed.
func NewOutput(w io.Writer, gzip bool) *Output {
	o := &Output{w: w, buf: outputBuffers.Get().(*bytes.Buffer)}
	if gzip {
		o.gzip = gzipjoin.NewWriter(o.buf)
	}
	return o
}

// Size is the number of bytes so far, before compression.
func (o *Output) Size() int64 { return o.size }

// Add adds a few bytes that are no object's.
func (o *Output) Add(p []byte) {
	if o.gzip != nil {
		_, _ = o.gzip.Write(p) // to memory
	} else {
		o.buf.Write(p)
	}
	o.size += int64(len(p))
}

func (o *Output) addBlock(block *gzipjoin.Piece) {
	_ = o.gzip.WritePiece(block) // to memory
	o.size += int64(block.Size())
	o.drain(writeSize)
}

func (o *Output) addItem(r *reader, it item) {
	if o.err == nil {
		o.err = r.read(it, o.buf)
	}
	o.size += int64(it.size())
	o.drain(writeSize)
}

func (o *Output) drain(from int) {
	if o.err != nil || o.buf.Len() < from {
		return
	}
	if _, err := o.buf.WriteTo(o.w); err != nil {
		o.err = fmt.Errorf("%w: %w", ErrWrite, err)
	}
}

// Close completes the output, which must not be used again. One that is to stay incomplete is just dropped.
func (o *Output) Close() error {
	if o.gzip != nil {
		_ = o.gzip.Close() // to memory
	}
	if o.drain(1); o.err == nil && o.buf.Cap() <= 4*writeSize {
		outputBuffers.Put(o.buf)
	}
	o.buf, o.gzip = nil, nil
	return o.err
}
