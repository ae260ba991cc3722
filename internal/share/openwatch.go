package share

import (
	"context"
	"net/http"
	"runtime/debug"

	"k8s.io/apiserver/pkg/endpoints/responsewriter"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/upstream"
)

// openWatch serves one HTTP watch in little memory.
//
// A stack doubles when it is full, and shrinks only while three quarters of it are unused. The server's filters take
// 10 KB, its routers 4 and its watch handler 3, which on one goroutine comes to a stack of 32 KB. So the filters stay
// on the request's, in 16 KB, and see all that they do on stock. The routers run on another, which ends, and the
// handler on a third, in 8 KB. While a watch is quiet, that one ends too (suspend.go).
//
// Its fields belong to whichever of the three is running, as the request's waits for the others.
type openWatch struct {
	x        *exchange
	unwinder *upstream.Unwinder
	suspension
}

func serveWatch(x *exchange, req *http.Request, quiet QuietWatches) {
	ctx := req.Context()
	x.watch = &watchWriter{ResponseWriter: x.w}
	unwinder := upstream.NewUnwinder(ctx)
	if unwinder == nil {
		x.bind(ctx, req)
		x.api.ServeHTTP(responsewriter.WrapForHTTP1Or2(x.watch), x.req)
		upstream.AfterWatch(ctx, x.watch.finish)
		return
	}
	x.open = &openWatch{x: x, unwinder: unwinder, suspension: suspension{QuietWatches: quiet}}
	x.bind(unwinder, req)
	x.open.serve()
}

func (o *openWatch) serve() {
	x := o.x
	defer o.closeWatcher()
	handler, unrecorded := o.route(x.req)
	switch {
	case handler != nil && o.watcher != nil:
		o.serveSuspendable(handler)
	case handler != nil:
		repanic(<-start(x.req.Context(), handler))
	}
	if x.watch.finish(false); unrecorded {
		o.unwinder.Record(x.req, x.info, x.watch.status, int(x.watch.sent.Load()))
	}
}

// route returns the handler, unless the routers have answered by themselves.
func (o *openWatch) route(req *http.Request) (handler func(), unrecorded bool) {
	repanic(<-start(req.Context(), func() {
		handler, unrecorded = o.unwinder.Route(req, func() { o.x.api.ServeHTTP(responsewriter.WrapForHTTP1Or2(o.x.watch), req) })
	}))
	return handler, unrecorded
}

// unwind lets the routers return before the watch is served. Unless it returns nil, the caller is on their goroutine.
func unwind(ctx context.Context) *openWatch {
	if x := exchangeFrom(ctx); x != nil && x.open != nil && x.open.unwinder.Allow(x.info, x.w.Header) {
		return x.open
	}
	return nil
}

// Unwind is for storage whose watches cannot be suspended. It must be called on the goroutine that called storage,
// and an error is the answer.
func Unwind(ctx context.Context) error {
	if upstream.Resumes(ctx) {
		return errNotResumable
	}
	unwind(ctx)
	return nil
}

// start calls f on a new goroutine. When that has ended, the channel has the value that it panicked with, or nil.
func start(ctx context.Context, f func()) <-chan any {
	ended := make(chan any, 1)
	go func() {
		defer reportEnd(ctx, ended)
		f()
	}()
	return ended
}

func reportEnd(ctx context.Context, ended chan<- any) {
	cause := recover()
	if cause != nil && cause != http.ErrAbortHandler {
		// The server logs the panic, but no longer has these frames.
		klog.FromContext(ctx).Error(nil, "A watch has panicked", "panic", cause, "stacktrace", string(debug.Stack()))
	}
	ended <- cause
}

func repanic(panicked any) {
	if panicked != nil {
		panic(panicked)
	}
}
