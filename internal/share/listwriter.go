package share

import (
	"context"
	"errors"
	"net/http"

	"github.com/crowsnest/crowsnest/internal/encoded"
	"github.com/crowsnest/crowsnest/internal/upstream"
)

// listWriter is what the server writes a list to. Unless storage has taken the list and the status
// is 200, it passes everything on. Otherwise it gathers the empty list, and answers the client before the
// handler goes on, so that the server's metrics, traces and wait groups cover the answer.
//
// It belongs to the request's goroutine.
type listWriter struct {
	http.ResponseWriter
	x        *exchange
	observer Observer

	taken *takenList
	empty []byte
	// write, if it is set, takes the place of Write.
	write func() int
	// These are set once a taken list has been dealt with.
	answered bool
	err      error
}

// Unwrap implements responsewriter.UserProvidedDecorator.
func (w *listWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *listWriter) WriteHeader(status int) {
	switch {
	case status != http.StatusOK:
		w.taken = nil
	case w.taken != nil:
		return
	default:
		observe(w.observer, w.x.info)
	}
	w.x.socket.WriteHeader(status)
}

func (w *listWriter) Write(p []byte) (int, error) {
	switch {
	case w.taken == nil:
		return w.x.socket.Write(p)
	case w.write != nil:
		return w.write(), nil
	}
	w.empty = append(w.empty, p...)
	return len(p), nil
}

// serialize is called in the place of the handler's function that writes the response.
func (w *listWriter) serialize(write func()) {
	if write(); w.taken == nil {
		return
	}
	w.answered, w.err = true, w.taken.answer(w.empty)
	if w.err != nil && !w.x.socket.started.Load() && w.x.req.Context().Err() == nil {
		upstream.ExitHandler() // The request starts over, and is counted then.
	}
	w.report(write, w.taken.written-len(w.empty))
}

// report adds to the size that the server records, which is that of the empty list so far. Only the result
// of a Write reaches that count. So the list is written again, and the encoder is stopped at its next step.
func (w *listWriter) report(write func(), more int) {
	w.write = func() int {
		w.write = func() int { upstream.ExitHandler(); return 0 }
		return more
	}
	// An encoder of the server's own may panic at such a result, which costs the client nothing by now.
	defer func() { _ = recover() }()
	write()
}

// ending is how far a response got.
type ending int

const (
	sent   ending = iota // all of it, or all that the client would take
	unsent               // none of it
	broken               // a part
)

// finish is called when the server's handler has returned.
func (w *listWriter) finish() ending {
	if w.taken == nil || w.answered && w.err == nil {
		return sent
	}
	ctx := w.x.req.Context()
	w.taken.resource.failed(ctx, w.err, w.taken.ignoreMismatch.Load())
	switch started := w.x.socket.started.Load(); {
	case errors.Is(w.err, encoded.ErrWrite):
		return sent
	// A client that has left is no cause for a panic, even where there is no other way to abort.
	case started && errors.Is(ctx.Err(), context.Canceled):
		resetAt(ctx, pastDeadline)
		return sent
	case started:
		return broken
	// Nobody is waiting for the ordinary path once the request has ended.
	case ctx.Err() != nil:
		w.ResponseWriter.WriteHeader(http.StatusGatewayTimeout)
		return sent
	}
	return unsent
}
