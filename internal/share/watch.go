package share

import (
	"context"
	"errors"
	"io"
	"iter"
	"net/http"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/internal/apiwatch"
	"github.com/crowsnest/crowsnest/internal/encoded"
	"github.com/crowsnest/crowsnest/internal/upstream"
)

// TakeWatch returns what sends a watch's initial events from shared bytes, or nil. It must be
// called on the goroutine that called storage.
func (r *Resource) TakeWatch(ctx context.Context, opts storage.ListOptions) func(context.Context, iter.Seq[encoded.Stage], func(watch.Event) error) (int, error) {
	x := r.take(ctx, true)
	if x == nil {
		return nil
	}
	x.watch.gzip = apiwatch.WantsEndBookmark(opts) && upstream.TakeOverGzip(x.req, true)
	return func(ctx context.Context, stages iter.Seq[encoded.Stage], send func(watch.Event) error) (sent int, err error) {
		for stage := range stages {
			written := make(chan struct{})
			if err := send(watch.Event{Type: watch.Added, Object: &bundle{x: x, resource: r, stage: stage, written: written}}); err != nil {
				return sent, err
			}
			sent += stage.Len()
			// The watch must not count as started, and give up its seats in priority and fairness,
			// before the work is done.
			select {
			case <-written:
			case <-ctx.Done():
				return sent, context.Cause(ctx)
			}
		}
		return sent, nil
	}
}

// bundle passes for the object of one ADDED event, and writes a stage of them. Only the server's
// HTTP handler gets one, and calls nothing but CacheEncode.
type bundle struct {
	x        *exchange
	resource *Resource
	stage    encoded.Stage
	written  chan struct{}
}

var _ runtime.CacheableObject = (*bundle)(nil)

func (b *bundle) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }
func (b *bundle) DeepCopyObject() runtime.Object   { return b }
func (b *bundle) GetObject() runtime.Object        { return b }

// CacheEncode implements runtime.CacheableObject. The identifier names the handler's encoder.
func (b *bundle) CacheEncode(id runtime.Identifier, encode func(runtime.Object, io.Writer) error, framer io.Writer) error {
	defer close(b.written)
	ctx := b.x.req.Context()
	var err error
	if frame, known := upstream.Framers[b.x.w.Header().Get("Content-Type")]; known {
		framed := func(obj runtime.Object, w io.Writer) error { return encode(obj, frame.NewFrameWriter(w)) }
		err = b.send(ctx, encoded.Format{ID: "framed " + string(id), Encode: encoded.EncodeEach(framed)})
	} else {
		// A server with serializers of its own can choose otherwise than was foreseen.
		err = b.encodeEach(encode, framer)
	}
	if err != nil {
		if b.resource.failed(ctx, err, false); errors.Is(err, encoded.ErrWrite) || ctx.Err() != nil {
			return err
		}
		// The handler would end the stream cleanly, and a client without bookmarks could not tell.
		panic(http.ErrAbortHandler)
	}
	upstream.CountEvents(b.x.info, b.stage.Len())
	return nil
}

func (b *bundle) send(ctx context.Context, format encoded.Format) error {
	out := b.x.watch.output()
	if err := b.resource.send(ctx, encoded.Sender{Format: format, Meter: (*meter)(b.resource)}, b.stage, out); err != nil {
		return err
	}
	return out.Flush()
}

func (b *bundle) encodeEach(encode func(runtime.Object, io.Writer) error, framer io.Writer) error {
	for o := range b.stage.Objects() {
		if err := encode(o.Object(), framer); err != nil {
			return err
		}
	}
	return nil
}

// watchWriter is what the server writes a watch to. It passes everything on, unless it has taken over
// compression. Then the whole watch is one gzip member, since not every client reads on after the first.
//
// It belongs to the request's goroutine.
type watchWriter struct {
	http.ResponseWriter
	// gzip is set by storage, before anything is written.
	gzip bool
	// member is set from the header on, if there is to be one.
	member *encoded.Output
}

// Unwrap implements responsewriter.UserProvidedDecorator.
func (w *watchWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *watchWriter) WriteHeader(status int) {
	if w.gzip && status == http.StatusOK {
		upstream.AnnounceGzip(w.Header())
		w.member = encoded.NewOutput(w.ResponseWriter, true)
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *watchWriter) Write(p []byte) (int, error) {
	if w.member != nil {
		return w.member.Write(p)
	}
	return w.ResponseWriter.Write(p)
}

// Flush implements http.Flusher.
func (w *watchWriter) Flush() {
	if w.member != nil {
		_ = w.member.Flush() // the next Write fails too
	}
	_ = http.NewResponseController(w.ResponseWriter).Flush()
}

// output returns where a bundle is to write.
func (w *watchWriter) output() *encoded.Output {
	if w.member != nil {
		return w.member
	}
	return encoded.NewOutput(w.ResponseWriter, false)
}

// finish is called when the watch has ended.
func (w *watchWriter) finish(aborted bool) {
	if w.member != nil && !aborted {
		_ = w.member.Close() // fails only if the client has left
	}
}
