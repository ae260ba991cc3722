// Package upstream has every assumption about k8s.io/apiserver and apiextensions-apiserver that the
// compiler cannot check. Read it again, against their source, at each new minor.
package upstream

import (
	"context"
	"net/http"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/json"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	auditinternal "k8s.io/apiserver/pkg/apis/audit"
	"k8s.io/apiserver/pkg/audit"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	"k8s.io/apiserver/pkg/endpoints/metrics"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/server/routine"
)

// GzipThreshold is the length up to which the API server does not compress a response.
const GzipThreshold = 128 << 10

// TakeOverGzip reports whether the handler would compress its answer to a list or a watch-list, and
// keeps it from doing so. It compresses no other watch.
func TakeOverGzip(req *http.Request, watchList bool) bool {
	defer req.Header.Del("Accept-Encoding")
	gate := features.APIResponseCompression
	if watchList {
		gate = features.WatchListCompression
	}
	return responsewriters.ContentEncodingSupported(req, gate) == "gzip"
}

// AnnounceGzip sets the headers of a compressed response.
func AnnounceGzip(header http.Header) {
	header.Set("Content-Encoding", "gzip")
	header.Add("Vary", "Accept-Encoding")
}

// Framers has the framer that the watch handler uses for each Content-Type whose events are shared.
var Framers = map[string]Framer{
	runtime.ContentTypeJSON:                       {json.Framer, 0},
	runtime.ContentTypeProtobuf + ";stream=watch": {protobuf.LengthDelimitedFramer, 4},
}

// Framer adds Overhead bytes to each event.
type Framer struct {
	runtime.Framer
	Overhead int
}

// IsTable recognizes the watch handler's identifier for Table output. Such frames cannot be
// shared: cells like Age depend on the moment, and the handler stops sending column headers
// only if it gets to encode the first event itself.
func IsTable(id runtime.Identifier) bool { return strings.Contains(string(id), "Kind=Table") }

// AuditsBody reports whether the handler gives the request's response object to the audit log.
func AuditsBody(ctx context.Context) bool {
	event := audit.AuditContextFrom(ctx)
	return event != nil && event.GetEventLevel().GreaterOrEqual(auditinternal.LevelRequestResponse)
}

// EndsWithResponse reports whether ctx is an HTTP list's, which ends when the list has been sent.
// Any other may go on for ever.
func EndsWithResponse(ctx context.Context) bool {
	info, ok := request.RequestInfoFrom(ctx)
	return ok && info.Verb == "list" && ctx.Done() != nil
}

// AfterWatch calls finish once the watch handler, which has returned, is done with the response. With
// APIServingWithRoutine it has only left a task, and aborted says whether that has panicked.
func AfterWatch(ctx context.Context, finish func(aborted bool)) {
	task := routine.TaskFrom(ctx)
	if task == nil || task.Func == nil {
		finish(false)
		return
	}
	serve := task.Func
	task.Func = func() {
		aborted := true
		defer func() { finish(aborted) }()
		serve()
		aborted = false
	}
}

// EventCounter returns a function that records an event of some size, as the watch handler does for each
// object that it takes from the channel. There the size is what was written to its framer.
func EventCounter(info *request.RequestInfo) func(size int) {
	count := metrics.WatchEvents.WithLabelValues(info.APIGroup, info.APIVersion, info.Resource)
	sizes := metrics.WatchEventsSizes.WithLabelValues(info.APIGroup, info.APIVersion, info.Resource)
	return func(size int) {
		count.Inc()
		sizes.Observe(float64(size))
	}
}
