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

type withdrawal struct{}

// Withdraw returns from the innermost call of Withdrawable on the caller's goroutine. A request whose
// handler is left in this way is in no metric.
func Withdraw() { panic(withdrawal{}) }

// Withdrawable calls f, and reports whether that ended with Withdraw.
func Withdrawable(f func()) (withdrawn bool) {
	defer func() {
		cause := recover()
		if _, withdrawn = cause.(withdrawal); cause != nil && !withdrawn {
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
		Withdraw()
	})
	Withdrawable(func() { api.ServeHTTP(w, req.WithContext(ctx)) })
}
