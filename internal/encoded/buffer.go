package encoded

import (
	"bytes"
	"sync"
)

// maxPooled keeps one huge object from leaving a huge buffer behind.
const maxPooled = 2 * batchWeight

var buffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}

// GetBuffer returns an empty buffer for the bytes of a batch.
func GetBuffer() *bytes.Buffer { return buffers.Get().(*bytes.Buffer) }

// PutBuffer takes one back.
func PutBuffer(b *bytes.Buffer) {
	if b.Cap() <= maxPooled {
		b.Reset()
		buffers.Put(b)
	}
}
