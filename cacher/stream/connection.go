package stream

import (
	"context"
	"net/http"
	"sync"
	"time"
)

// lastWriteTimeout is how long the writes after the end of a stream may take together.
const lastWriteTimeout = time.Second

// connection is a response whose writes are flushed at once, and cannot block for long. A
// ResponseWriter that has no deadlines just goes without.
type connection struct {
	w          http.ResponseWriter
	controller *http.ResponseController
	timeout    time.Duration
	unwatch    func() bool

	mu sync.Mutex // guards ending, and orders the changes of the deadline
	// ending fixes the deadline. That also keeps hands off the response once the handler has returned.
	ending bool
}

// newConnection sets the headers. The end of ctx interrupts a write that is stuck.
func newConnection(ctx context.Context, w http.ResponseWriter, timeout time.Duration) *connection {
	header := w.Header()
	header.Set("Content-Type", "text/event-stream")
	header.Set("Cache-Control", "no-store, no-transform")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("X-Accel-Buffering", "no") // or nginx holds events back
	c := &connection{w: w, controller: http.NewResponseController(w), timeout: timeout}
	c.unwatch = context.AfterFunc(ctx, c.end)
	return c
}

func (c *connection) Write(p []byte) (int, error) {
	c.setDeadline(time.Now().Add(c.timeout), false)
	// HTTP/2 resets a stream at its deadline even when nothing is being written.
	defer c.setDeadline(time.Time{}, false)
	n, err := c.w.Write(p)
	if err != nil {
		return n, err
	}
	return n, c.controller.Flush()
}

func (c *connection) close() {
	c.unwatch()
	c.end()
}

func (c *connection) end() { c.setDeadline(time.Now().Add(lastWriteTimeout), true) }

func (c *connection) setDeadline(deadline time.Time, last bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.ending {
		c.ending = last
		_ = c.controller.SetWriteDeadline(deadline)
	}
}
