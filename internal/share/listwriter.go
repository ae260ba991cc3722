package share

import (
	"context"
	"errors"
	"net/http"

	"github.com/crowsnest/crowsnest/internal/encoded"
	"github.com/crowsnest/crowsnest/internal/envelope"
)

// listWriter is what the server writes a list to. Unless storage has taken the list and the status
// is 200, it passes everything on. Otherwise it gathers the empty list, and answers the client within
// the call that completes it, so that the server's metrics, traces and wait groups cover the answer.
//
// It belongs to the request's goroutine.
type listWriter struct {
	http.ResponseWriter
	x        *exchange
	observer Observer

	taken *takenList
	empty []byte
	// answered is set once the empty list is complete, and err to what came of that.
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
	w.ResponseWriter.WriteHeader(status)
}

func (w *listWriter) Write(p []byte) (int, error) {
	if w.taken == nil {
		return w.ResponseWriter.Write(p)
	}
	if !w.answered {
		w.empty = append(w.empty, p...)
		w.err = w.taken.answer(w.empty)
		w.answered = !errors.Is(w.err, envelope.ErrIncomplete)
	}
	// Told of an error, the server would go on to write a Status into the list.
	return len(p), nil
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
	w.taken.resource.failed(ctx, w.err, w.taken.redefined.Load())
	switch {
	case errors.Is(w.err, encoded.ErrWrite):
		return sent
	// An abort would be audited as a panic, which no client should be able to cause by leaving.
	case w.taken.started && errors.Is(ctx.Err(), context.Canceled):
		return sent
	case w.taken.started:
		return broken
	// Nobody is waiting for the ordinary path once the request has ended.
	case ctx.Err() != nil:
		w.ResponseWriter.WriteHeader(http.StatusGatewayTimeout)
		return sent
	}
	return unsent
}
