package share

import (
	"context"
	"net/http"
	"sync"
	"time"
)

// connection is the HTTP server's own writer, for as long as it may be used. A handler can outlive that,
// as the server's timeout does not wait for it.
type connection struct {
	mu sync.Mutex // guards w
	w  http.ResponseWriter
}

type connectionKey struct{}

// Outermost returns the handler that must be in front of the whole chain, for Filter to end responses by force.
func Outermost(chain http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.Method == http.MethodGet || req.Method == http.MethodDelete {
			c := &connection{w: w}
			defer c.forget()
			req = req.WithContext(context.WithValue(req.Context(), connectionKey{}, c))
		}
		chain.ServeHTTP(w, req)
	})
}

func (c *connection) forget() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.w = nil
}

// pastDeadline has passed on any clock. For a deadline that has not, HTTP/2 starts a timer, which the end
// of the response could overtake.
var pastDeadline = time.Unix(1, 0)

// resetAt has the HTTP/2 stream reset, or the connection closed, unless the response is complete by the
// deadline. A Write that is blocked then fails. It reports whether that is settled.
func resetAt(ctx context.Context, deadline time.Time) bool {
	c, ok := ctx.Value(connectionKey{}).(*connection)
	if !ok {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.w == nil || http.NewResponseController(c.w).SetWriteDeadline(deadline) == nil
}

// abort ends a response so that no client can take it for whole. The usual way would be audited as a panic.
func abort(ctx context.Context) {
	if !resetAt(ctx, pastDeadline) {
		panic(http.ErrAbortHandler)
	}
}
