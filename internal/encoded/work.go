package encoded

import (
	"bytes"
	"cmp"
	"fmt"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"github.com/crowsnest/crowsnest/internal/worker"
)

// helpers counts the goroutines that work for senders beside the senders' own. Together they are
// fewer than the cores, so that a crowd of requests decodes little more than a batch each.
var helpers atomic.Int64

// spread calls do(0) to do(n-1), on the caller's goroutine and on any helpers that are to be had.
func spread(n int, do func(i int) error) error {
	hired := 0
	for ; hired < n-1; hired++ {
		if helpers.Add(1) >= int64(runtime.GOMAXPROCS(0)) {
			helpers.Add(-1)
			break
		}
	}
	defer helpers.Add(-int64(hired))
	errs := make([]error, n)
	worker.For(n, 1+hired, func(i int) {
		// A panic in an encoder costs the server one request. On a helper it would end the process.
		defer func() {
			if cause := recover(); cause != nil {
				errs[i] = fmt.Errorf("panic while encoding: %v\n%s", cause, debug.Stack())
			}
		}()
		errs[i] = do(i)
	})
	return cmp.Or(errs...)
}

// maxPooled keeps one huge object from leaving a huge buffer behind.
const maxPooled = 2 * batchWeight

var buffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}

func getBuffer() *bytes.Buffer { return buffers.Get().(*bytes.Buffer) }

func putBuffer(b *bytes.Buffer) {
	if b.Cap() <= maxPooled {
		b.Reset()
		buffers.Put(b)
	}
}
