package share

import (
	"context"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/crowsnest/crowsnest/internal/memory"
)

const (
	// timeoutGrace is for the server's own answer to a timeout.
	timeoutGrace = time.Second
	// A client has stopped reading if it takes longer than stallTimeout for stallBytes.
	stallTimeout, stallBytes = 5 * time.Second, 256 << 10
)

// socket is the way from a list to its client. It ends a response that its client does not read,
// as the server's timeout cannot end a Write, nor free the request's seats and memory.
type socket struct {
	ctx  context.Context
	w    http.ResponseWriter
	loan *memory.Loan
	// started is set once the client has been sent something.
	started atomic.Bool
}

func (s *socket) WriteHeader(status int) {
	s.started.Store(true)
	s.w.WriteHeader(status)
}

// Write gives a client that holds memory less time, if others are waiting for that.
func (s *socket) Write(p []byte) (written int, err error) {
	if !s.loan.Bounded() {
		return s.w.Write(p)
	}
	for piece := range slices.Chunk(p, stallBytes) {
		var done atomic.Bool
		var check func()
		check = func() {
			switch {
			case done.Load() || s.ctx.Err() != nil:
			case s.loan.InDemand():
				s.drop(0)
			default:
				time.AfterFunc(stallTimeout/5, check)
			}
		}
		stalled := time.AfterFunc(stallTimeout, check)
		n, err := s.w.Write(piece)
		done.Store(true)
		stalled.Stop()
		if written += n; err != nil {
			return written, err
		}
	}
	return written, nil
}

// ended is for when the request's context has.
func (s *socket) ended() {
	if s.started.Load() {
		s.drop(timeoutGrace)
	}
}

// drop does not wait for the handler to let go of its memory, as even a reset can be stuck behind an unread socket.
func (s *socket) drop(grace time.Duration) {
	resetAt(s.ctx, time.Now().Add(grace))
	s.loan.End()
}
