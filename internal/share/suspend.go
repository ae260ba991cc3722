package share

import (
	"context"
	"errors"
	"io"
	goruntime "runtime"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/crowsnest/crowsnest/internal/upstream"
)

// Most of a cluster's watches have nothing to say for minutes. Such a watch is suspended: the server's handler ends,
// and takes its stack, encoders and buffers with it. The response stays open, and the watcher stays in the cache.
// When that has an event again, the routers are asked for a new handler, and storage gives it the same channel.
//
// No event can be lost or repeated by this. The handler is ended by a marker that it takes from the channel like any
// event, so it has written all before that, and has not touched any after it.

// QuietWatches says when a watch is suspended.
type QuietWatches struct {
	// Settle is how long a watch lasts that has just begun, or has been resumed after a long time.
	Settle time.Duration
	// Quiet is how long any other must have had no event. So a watch is resumed at most about once in that time.
	Quiet time.Duration
}

// Watcher is a cache's watch.
type Watcher interface {
	watch.Interface
	// Suspend sends the marker if the channel is empty and the watcher is up to date, and otherwise returns nil. The
	// result is closed when anything follows the marker.
	Suspend(marker watch.Event) <-chan struct{}
}

// suspension is the part of an openWatch that outlasts its handlers.
type suspension struct {
	QuietWatches
	// watcher is nil if the watch cannot be suspended. It lasts until lifetime ends.
	watcher  Watcher
	resource *Resource // that it is of
	lifetime context.Context
	end      context.CancelFunc
}

func (s *suspension) closeWatcher() {
	if s.end != nil {
		s.end()
	}
}

// Opening is a watch that has reached a cache. It must be used on the goroutine that called storage.
type Opening struct {
	ctx  context.Context
	open *openWatch // nil unless it can be suspended
}

var errNotResumable = errors.New("a suspended watch has reached storage in another way than before")

// OpenWatch comes first in storage. If it returns a watch or an error, that is the answer.
func (r *Resource) OpenWatch(ctx context.Context) (Opening, watch.Interface, error) {
	x, o := exchangeFrom(ctx), unwind(ctx)
	switch resuming := upstream.Resumes(ctx); {
	case resuming && (o == nil || o.resource != r):
		return Opening{}, nil, errNotResumable
	case resuming:
		return Opening{}, unstoppable{o.watcher}, nil
	// The routers of a custom resource may be gone by the time that its last events come.
	case o == nil || r.unstructured || !upstream.HasStatelessEncoder(x.req):
		return Opening{ctx: ctx}, nil, nil
	}
	o.resource = r
	return Opening{ctx: ctx, open: o}, nil, nil
}

// Lifetime returns the context for the watcher, which may outlast the handler's but has its deadline. Call it once.
func (o Opening) Lifetime() context.Context {
	if o.open == nil {
		return o.ctx
	}
	deadline, _ := o.ctx.Deadline() // The handler always sets one.
	o.open.lifetime, o.open.end = context.WithDeadline(o.open.x.req.Context(), deadline)
	return o.open.lifetime
}

// Keep returns what storage is to answer with, for a watcher that was opened on Lifetime.
func (o Opening) Keep(w Watcher) watch.Interface {
	if o.open == nil {
		return w
	}
	o.open.watcher = w
	return unstoppable{w}
}

// unstoppable is a watcher that its handler cannot stop.
type unstoppable struct{ watch.Interface }

func (unstoppable) Stop() {}

// serveSuspendable returns when the watch has ended.
func (o *openWatch) serveSuspendable(handler func()) {
	resumed := o.serveUntilQuiet(handler, true)
	for resumed != nil {
		since := time.Now()
		o.x.watch.Flush()
		if !upstream.AwaitWhileSuspended(o.lifetime, o.x.req, o.x.info, resumed) {
			return
		}
		resumed = o.resume(time.Since(since) >= o.Quiet)
	}
}

// resume ends the watch cleanly if the routers no longer lead to storage, as when an APIService has been pointed elsewhere.
func (o *openWatch) resume(wasQuiet bool) (resumed <-chan struct{}) {
	ctx, cancel := context.WithCancel(o.lifetime)
	defer cancel()
	var handler func()
	o.x.watch.rerouting(cancel, func() { handler, _ = o.route(upstream.ResumeRequest(ctx, o.x.req)) })
	if handler == nil {
		return nil
	}
	return o.serveUntilQuiet(handler, wasQuiet)
}

// serveUntilQuiet returns nil if the watch has ended, and otherwise the result of Suspend.
func (o *openWatch) serveUntilQuiet(handler func(), soon bool) (resumed <-chan struct{}) {
	ended, m := start(o.x.req.Context(), handler), &marker{}
	sent, wait := o.x.watch.sent.Load(), o.Quiet
	if soon {
		wait = o.Settle
	}
	timer := time.NewTimer(wait)
	defer timer.Stop()
	for {
		select {
		case panicked := <-ended:
			if repanic(panicked); !m.taken {
				return nil
			}
			return resumed
		case <-timer.C:
		}
		before := sent
		if sent = o.x.watch.sent.Load(); soon || sent == before {
			resumed = o.watcher.Suspend(watch.Event{Type: watch.Added, Object: m})
		}
		if soon = false; resumed == nil {
			timer.Reset(o.Quiet)
		}
	}
}

// marker passes for the object of an event. Only the server's HTTP handler gets one, and calls nothing but CacheEncode.
type marker struct{ taken bool }

var _ runtime.CacheableObject = (*marker)(nil)

func (m *marker) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }
func (m *marker) DeepCopyObject() runtime.Object   { return m }
func (m *marker) GetObject() runtime.Object        { return m }

// CacheEncode ends the handler's goroutine. An error would be logged, and a return counted as an event.
func (m *marker) CacheEncode(runtime.Identifier, func(runtime.Object, io.Writer) error, io.Writer) error {
	m.taken = true
	goruntime.Goexit()
	return nil
}
