// Package upstream has every assumption about k8s.io/apiserver and apiextensions-apiserver that the
// compiler cannot check. Read it again, against their source, at each new minor.
package upstream

import (
	"context"
	"net/http"
	"strings"
	"time"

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
	"k8s.io/apiserver/pkg/warning"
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
var Framers = map[string]runtime.Framer{
	runtime.ContentTypeJSON:                       json.Framer,
	runtime.ContentTypeProtobuf + ";stream=watch": protobuf.LengthDelimitedFramer,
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

// BatchRequest returns a request that has a list's handler encode whatever storage gives it. It keeps
// the values of the client's context, which a registry's key function may need. It does not end with
// the client, as others may be waiting for the same bytes.
func BatchRequest(ctx context.Context, list *http.Request, accept string) *http.Request {
	ctx = warning.WithWarningRecorder(context.WithoutCancel(ctx), noWarnings{})
	req := list.Clone(request.WithReceivedTimestamp(ctx, time.Now()))
	req.Header, req.Body = http.Header{"Accept": {accept}}, http.NoBody
	// A list ignores dryRun, but the request metrics make a label of it, and leave such requests out of
	// the latency SLI. The limit is for a batch that goes astray.
	req.URL.RawQuery = "dryRun=All&limit=1"
	return req
}

// noWarnings drops what the client has been told already.
type noWarnings struct{}

func (noWarnings) AddWarning(_, _ string) {}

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

// CountEvents is for an object that stood for several events, of which the watch handler counts one.
func CountEvents(info *request.RequestInfo, events int) {
	metrics.WatchEvents.WithLabelValues(info.APIGroup, info.APIVersion, info.Resource).Add(float64(events - 1))
}
