package upstream

import (
	"context"
	"net/http"

	"k8s.io/apiserver/pkg/endpoints/request"
)

// A handler writes its response object, or its Status, by handing a function to a tracker in the
// request's context. That function may be called again. The request is recorded in the metrics after the
// handler has returned, and not in a deferred call; its size is the sum of what the writer's Write has
// returned. Nothing between the filter and the handler recovers from a panic.

// AroundSerialization has the handler call around, in the place of the function that writes its response.
func AroundSerialization(ctx context.Context, around func(serialize func())) context.Context {
	outer, tracked := request.LatencyTrackersFrom(ctx)
	ctx = request.WithLatencyTrackers(ctx)
	trackers, _ := request.LatencyTrackersFrom(ctx)
	if tracked {
		*trackers = *outer
	}
	trackers.SerializationTracker = serialization{trackers.SerializationTracker, around}
	return ctx
}

type serialization struct {
	request.DurationTracker
	around func(serialize func())
}

func (s serialization) Track(serialize func()) {
	s.DurationTracker.Track(func() { s.around(serialize) })
}

type handlerExit struct{}

// ExitHandler returns from the innermost call of CatchExit on the caller's goroutine. A request whose
// handler is left in this way is in no metric.
func ExitHandler() { panic(handlerExit{}) }

// CatchExit calls f, and reports whether that ended with ExitHandler.
func CatchExit(f func()) (exited bool) {
	defer func() {
		cause := recover()
		if _, exited = cause.(handlerExit); cause != nil && !exited {
			panic(cause)
		}
	}()
	f()
	return false
}

// ServeUncounted has api write its response, and leaves the request out of the metrics.
func ServeUncounted(api http.Handler, w http.ResponseWriter, req *http.Request) {
	ctx := AroundSerialization(request.WithLatencyTrackers(req.Context()), func(serialize func()) {
		serialize()
		ExitHandler()
	})
	CatchExit(func() { api.ServeHTTP(w, req.WithContext(ctx)) })
}
