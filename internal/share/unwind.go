package share

import (
	"context"
	"net/http"
	"runtime/debug"

	"k8s.io/apiserver/pkg/endpoints/responsewriter"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/upstream"
)

// serveWatch keeps an open watch's stacks small. A stack doubles when it is full, and shrinks only while three
// quarters of it are unused. The filters take 10 KB, the routers 4 and the serving of events 3, which on one goroutine
// comes to a stack of 32 KB. So the filters stay on the request's, in 16 KB, and see all that they do on stock. The
// routers run on another, which ends, and the events are served on a third, in 8 KB.
func serveWatch(x *exchange, req *http.Request) {
	ctx := req.Context()
	x.watch = &watchWriter{ResponseWriter: x.w}
	route := func() { x.api.ServeHTTP(responsewriter.WrapForHTTP1Or2(x.watch), x.req) }
	if x.unwinder = upstream.NewUnwinder(ctx); x.unwinder == nil {
		x.bind(ctx, req)
		route()
		upstream.AfterWatch(ctx, x.watch.finish)
		return
	}
	x.bind(x.unwinder, req)
	var serve func()
	var unrecorded bool
	onNewStack(ctx, func() { serve, unrecorded = x.unwinder.Route(route) })
	if serve != nil {
		onNewStack(ctx, serve)
	}
	if x.watch.finish(false); unrecorded {
		x.unwinder.Record(x.req, x.info, x.watch.status, x.watch.sent)
	}
}

// Unwind lets the routers of an HTTP watch return before it is served. It must be called on the goroutine that called storage.
func Unwind(ctx context.Context) {
	if x := exchangeFrom(ctx); x != nil && x.unwinder != nil {
		x.unwinder.Allow(x.info, x.w.Header)
	}
}

// onNewStack calls f, and passes a panic on with the same value.
func onNewStack(ctx context.Context, f func()) {
	ended := make(chan any)
	go func() {
		defer reportEnd(ctx, ended)
		f()
	}()
	if cause := <-ended; cause != nil {
		panic(cause)
	}
}

func reportEnd(ctx context.Context, ended chan<- any) {
	cause := recover()
	if cause != nil && cause != http.ErrAbortHandler {
		// The server logs the panic, but no longer has these frames.
		klog.FromContext(ctx).Error(nil, "A watch has panicked", "panic", cause, "stacktrace", string(debug.Stack()))
	}
	ended <- cause
}
