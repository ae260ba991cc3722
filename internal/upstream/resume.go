package upstream

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"time"

	"k8s.io/apiserver/pkg/endpoints/metrics"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/streaming/pkg/httpstream/wsstream"
)

// The watch handler chooses its encoders by the path and the Accept header, and only a Table's remembers anything from
// one event to the next. All that it has to undo is in deferred calls. Between events it counts as a long-running request,
// and ends with its context, its timeout, or when the server drains its watches.

// HasStatelessEncoder reports whether a new handler for the watch would go on as the first does.
func HasStatelessEncoder(req *http.Request) bool {
	return !wsstream.IsWebSocketRequest(req) && !strings.Contains(req.Header.Get("Accept"), "Table")
}

type resumeKey struct{}

// ResumeRequest returns a request for a handler that goes on with a watch until ctx ends, which must have a deadline.
func ResumeRequest(ctx context.Context, watch *http.Request) *http.Request {
	req := watch.WithContext(context.WithValue(ctx, resumeKey{}, true))
	deadline, _ := ctx.Deadline()
	req.URL = new(*watch.URL)
	req.URL.RawQuery = fmt.Sprint("watch=true&timeoutSeconds=", int64(max(time.Until(deadline), 0)/time.Second)+1)
	return req
}

// Resumes reports whether ctx is that of a ResumeRequest.
func Resumes(ctx context.Context) bool { return ctx.Value(resumeKey{}) != nil }

// AwaitWhileSuspended waits as the handler does between two events. It reports whether the watch goes on.
func AwaitWhileSuspended(ctx context.Context, req *http.Request, info *request.RequestInfo, event <-chan struct{}) (goesOn bool) {
	var draining <-chan struct{}
	if signals := request.ServerShutdownSignalFrom(ctx); signals != nil {
		draining = signals.DrainingWatches()
	}
	metrics.RecordLongRunning(req, info, metrics.APIServerComponent, func() {
		select {
		case <-event:
			goesOn = ctx.Err() == nil
		case <-draining:
		case <-ctx.Done():
		}
	})
	return goesOn
}
