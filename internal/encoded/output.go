package encoded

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

// Output is a stream of plain bytes, or one gzip member. It writes when it has gathered a good deal,
// or is flushed, and after that holds no buffer. After an error it writes nothing more. One that is
// to stay incomplete is just dropped.
type Output struct {
	// Relay may be nil. The frames that it has are not compressed again.
	Relay *Relay

	w      io.Writer
	gzip   bool
	member gzipjoin.Member
	size   int64
	held   *outputBuffers // nil if there is nothing
	err    error
}

// outputBuffers is what an Output has yet to write.
type outputBuffers struct {
	wire bytes.Buffer
	// uncompressed follows wire, and has yet to be compressed.
	uncompressed bytes.Buffer
}

var outputBufferPool = sync.Pool{New: func() any { return new(outputBuffers) }}

// NewOutput returns an output that has written nothing.
func NewOutput(w io.Writer, gzip bool) *Output { return &Output{w: w, gzip: gzip} }

// Size is the number of bytes so far, before compression.
func (o *Output) Size() int64 { return o.size }

// Err is the first error that the output has had.
func (o *Output) Err() error { return o.err }

// Write adds plain bytes. It returns the first error that the output has had.
func (o *Output) Write(p []byte) (int, error) {
	if deflated := o.Relay.deflated(p); deflated != nil {
		o.addBlock(deflated)
	} else {
		o.add(p)
	}
	if o.err != nil {
		return 0, o.err
	}
	return len(p), nil
}

func (o *Output) buffers() *outputBuffers {
	if o.held == nil {
		o.held = outputBufferPool.Get().(*outputBuffers)
	}
	return o.held
}

func (o *Output) add(p []byte) {
	if g := o.buffers(); o.gzip {
		g.uncompressed.Write(p)
	} else {
		g.wire.Write(p)
	}
	o.added(len(p))
}

func (o *Output) addBlock(block *gzipjoin.Piece) {
	o.member.AddPiece(o.wire(), block)
	o.added(block.Size())
}

func (o *Output) addItem(r *reader, it item) {
	if o.err == nil {
		o.err = r.read(it, o.wire())
		o.added(it.size())
	}
}

// wire returns the buffer for the next bytes as they go to the client.
func (o *Output) wire() *bytes.Buffer {
	g := o.buffers()
	if g.uncompressed.Len() > 0 {
		o.member.Add(&g.wire, g.uncompressed.Bytes())
		g.uncompressed.Reset()
	}
	return &g.wire
}

func (o *Output) added(n int) {
	if o.size += int64(n); o.held.wire.Len()+o.held.uncompressed.Len() >= writeSize {
		_ = o.Flush() // the error is kept
	}
}

// Flush writes what has been gathered. A client can inflate all of it.
func (o *Output) Flush() error {
	if o.held == nil {
		return o.err
	}
	if wire := o.wire(); o.err == nil {
		if _, err := wire.WriteTo(o.w); err != nil {
			o.err = fmt.Errorf("%w: %w", ErrWrite, err)
		}
	}
	if g := o.held; o.err == nil && g.wire.Cap()+g.uncompressed.Cap() <= 8*writeSize {
		outputBufferPool.Put(g)
	}
	o.held = nil
	return o.err
}

// Close completes the output.
func (o *Output) Close() error {
	if o.gzip {
		o.member.End(o.wire())
	}
	return o.Flush()
}
