package share

import (
	"context"
	"errors"
	"fmt"
	"io"
	"iter"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/streaming/pkg/httpstream/wsstream"

	"github.com/crowsnest/crowsnest/internal/apiwatch"
	"github.com/crowsnest/crowsnest/internal/encoded"
	"github.com/crowsnest/crowsnest/internal/upstream"
)

// TakeGzip has the filter compress a watch that the server would, and then returns the way for its
// events to bring their compressed bytes along. It must be called on the goroutine that called storage.
func TakeGzip(ctx context.Context, opts storage.ListOptions) *encoded.Relay {
	x := exchangeFrom(ctx)
	// The stack shows that this is the handler's goroutine, and that it has written nothing yet.
	if x == nil || x.watch == nil || !apiwatch.WantsEndBookmark(opts) || !upstream.OpensWatch() || wsstream.IsWebSocketRequest(x.req) {
		return nil
	}
	if upstream.TakeOverGzip(x.req, true) {
		x.watch.relay = new(encoded.Relay)
	}
	return x.watch.relay
}

// TakeWatch returns what sends a watch's initial events from shared bytes, or nil. It must be
// called on the goroutine that called storage.
func (r *Resource) TakeWatch(ctx context.Context) func(context.Context, iter.Seq[encoded.Stage], func(watch.Event) error) (int, error) {
	x := exchangeFrom(ctx)
	if x == nil || x.watch == nil {
		return nil
	}
	outcome := r.outcomeOf(ctx, x)
	if r.metrics.SharedRead(outcome.String()); outcome != shared {
		return nil
	}
	return func(ctx context.Context, stages iter.Seq[encoded.Stage], send func(watch.Event) error) (sent int, err error) {
		for stage := range stages {
			written := make(chan error, 1)
			if err := send(watch.Event{Type: watch.Added, Object: &initialEvents{x: x, resource: r, stage: stage, written: written}}); err != nil {
				return sent, err
			}
			// The watch must not count as started, and give up its seats in priority and fairness,
			// before the work is done.
			select {
			case err = <-written:
			case <-ctx.Done():
				return sent, context.Cause(ctx)
			}
			if err != nil {
				// After any other error, a client without bookmarks would resume from the last event that it got.
				return sent, apierrors.NewResourceExpired(fmt.Sprintf("the initial events broke off: %v", err))
			}
			sent += stage.Len()
		}
		return sent, nil
	}
}

// initialEvents passes for the object of one ADDED event, and writes a stage of them. Only the server's
// HTTP handler gets one, and calls nothing but CacheEncode.
type initialEvents struct {
	x        *exchange
	resource *Resource
	stage    encoded.Stage
	written  chan<- error
}

var _ runtime.CacheableObject = (*initialEvents)(nil)

func (b *initialEvents) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }
func (b *initialEvents) DeepCopyObject() runtime.Object   { return b }
func (b *initialEvents) GetObject() runtime.Object        { return b }

// CacheEncode implements runtime.CacheableObject. The identifier names the handler's encoder.
func (b *initialEvents) CacheEncode(id runtime.Identifier, encode func(runtime.Object, io.Writer) error, framer io.Writer) error {
	ctx, out := b.x.req.Context(), b.x.watch.output()
	var err error
	if frame, known := upstream.Framers[b.x.w.Header().Get("Content-Type")]; known {
		framed := func(obj runtime.Object, w io.Writer) error { return encode(obj, frame.NewFrameWriter(w)) }
		err = b.send(ctx, encoded.Format{ID: "framed " + string(id), Encode: encoded.EncodeEach(framed)}, frame.Overhead, out, framer)
	} else {
		// A server with serializers of its own can choose otherwise than was foreseen.
		err = b.encodeEach(encode, framer)
	}
	if b.written <- err; err == nil {
		return nil
	}
	switch b.resource.failed(ctx, err, false); {
	case errors.Is(err, encoded.ErrWrite) || ctx.Err() != nil:
		return err
	case out.Err() != nil: // It may have stopped within an event.
		abort(ctx)
		return err
	}
	// Told of the error, the handler would end the stream cleanly. It gets an ERROR event instead.
	return nil
}

// send records each event but the last in the server's metrics. The handler records one by itself, with
// the size of what its framer has been given.
func (b *initialEvents) send(ctx context.Context, format encoded.Format, overhead int, out *encoded.Output, framer io.Writer) error {
	count, last := upstream.EventCounter(b.x.info), 0
	sender := encoded.Sender{Format: format, Meter: (*meter)(b.resource), Sent: func(size int) {
		if last > 0 {
			count(last)
		}
		last = size - overhead
	}}
	if err := b.resource.send(ctx, sender, "", b.stage, out); err != nil {
		return err
	}
	b.x.watch.discarding(func() { _, _ = framer.Write(make([]byte, last)) })
	return out.Flush()
}

// encodeEach leaves all of the bytes to one event in the server's metrics.
func (b *initialEvents) encodeEach(encode func(runtime.Object, io.Writer) error, framer io.Writer) error {
	for o := range b.stage.Objects() {
		if err := encode(o.Object(), framer); err != nil {
			return err
		}
	}
	count := upstream.EventCounter(b.x.info)
	for range b.stage.Len() - 1 {
		count(0)
	}
	return nil
}
