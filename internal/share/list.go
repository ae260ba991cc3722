package share

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"math"
	"net/http"
	"slices"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/internal/apilist"
	"github.com/crowsnest/crowsnest/internal/encoded"
	"github.com/crowsnest/crowsnest/internal/envelope"
	"github.com/crowsnest/crowsnest/internal/upstream"
)

var errOtherFormat = errors.New("the server chose a format that is not shared")

// TakeList reports whether the objects, of which there is at least one, will be written from shared
// bytes. If so, storage must return its list finished but empty. finish gives a list of any of the objects the
// metadata of the response. TakeList must be called on the goroutine that called storage.
func (r *Resource) TakeList(ctx context.Context, stages iter.Seq[encoded.Stage], finish func(apilist.Items) error) bool {
	x := r.take(ctx, false)
	if x == nil {
		return false
	}
	x.list.taken = &takenList{
		x:           x,
		resource:    r,
		stages:      slices.Collect(stages),
		finish:      finish,
		acceptsGzip: upstream.TakeOverGzip(x.req, false),
	}
	return true
}

// takenList writes one list.
type takenList struct {
	x           *exchange
	resource    *Resource
	stages      []encoded.Stage
	finish      func(apilist.Items) error
	acceptsGzip bool
	// redefined is set once a batch has reached another store, after an edit of the resource's definition.
	redefined atomic.Bool

	// These are set as the response takes shape.
	gzip    bool
	started bool // the client has been sent something
}

// answer writes the response around the envelope of an empty list, or returns envelope.ErrIncomplete.
func (l *takenList) answer(empty []byte) error {
	ctx, info, mediaType := l.x.req.Context(), l.x.info, l.x.w.Header().Get("Content-Type")
	format := upstream.Negotiate(l.x.req, l.resource.unstructured, mediaType)
	if format.Accept == "" || format.Pretty {
		return errOtherFormat
	}
	read := envelope.JSON
	if mediaType == runtime.ContentTypeProtobuf {
		read = envelope.Protobuf
	}
	around, err := read(empty)
	if err != nil {
		return err
	}
	sender := encoded.Sender{Meter: (*meter)(l.resource), Format: encoded.Format{
		// One store may serve several groups and versions.
		ID:        fmt.Sprintf("list of %s/%s/%s in %s", info.APIGroup, info.APIVersion, info.Resource, format.Accept),
		Separator: around.Separator(),
		Encode:    batchEncoder{list: l, accept: format.Accept, read: read, around: around}.encode,
	}}
	return l.send(ctx, sender, around)
}

func (l *takenList) send(ctx context.Context, sender encoded.Sender, around envelope.Envelope) error {
	var enough int64
	switch {
	case around.NeedsSize():
		enough = math.MaxInt64
	case l.acceptsGzip:
		enough = upstream.GzipThreshold + 1
	}
	size, err := l.measure(ctx, sender, len(around.Separator()), enough)
	if err != nil {
		return err
	}
	head := around.Head(size)
	l.gzip = l.acceptsGzip && int64(len(head)+len(around.Tail()))+size > upstream.GzipThreshold

	out := encoded.NewOutput(l, l.gzip)
	_, _ = out.Write(head) // any error comes again
	for i := range l.stages {
		if i > 0 {
			_, _ = out.Write([]byte(around.Separator()))
		}
		if err := context.Cause(ctx); err != nil {
			return err
		}
		if err := l.resource.send(ctx, sender, l.stages[i], out); err != nil {
			return err
		}
		// A slow client should not hold on to the entries that it has had.
		l.stages[i] = encoded.Stage{}
	}
	if got := out.Size() - int64(len(head)); around.NeedsSize() && got != size {
		return fmt.Errorf("%w: items that took %d bytes now take %d", encoded.ErrMismatch, size, got)
	}
	_, _ = out.Write(around.Tail())
	return out.Close()
}

// measure returns the length of the items and their separators, or of enough of them.
func (l *takenList) measure(ctx context.Context, sender encoded.Sender, separator int, enough int64) (size int64, err error) {
	for i := 0; i < len(l.stages) && size < enough; i++ {
		if err := context.Cause(ctx); err != nil {
			return 0, err
		}
		n, err := sender.Size(ctx, l.stages[i], l.acceptsGzip)
		if err != nil {
			return 0, err
		}
		if size += n; i > 0 {
			size += int64(separator)
		}
	}
	return size, nil
}

// Write sends the headers with the first bytes. Until then, the ordinary path can still take over.
func (l *takenList) Write(p []byte) (int, error) {
	w := l.x.w
	if !l.started {
		l.started = true
		if l.gzip {
			upstream.AnnounceGzip(w.Header())
		}
		w.WriteHeader(http.StatusOK)
	}
	return w.Write(p)
}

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
