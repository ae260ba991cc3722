package share

import (
	"context"
	"errors"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/runtime"
	auditinternal "k8s.io/apiserver/pkg/apis/audit"
	"k8s.io/apiserver/pkg/audit"
	"k8s.io/klog/v2"
	"k8s.io/streaming/pkg/httpstream/wsstream"

	"github.com/crowsnest/crowsnest/internal/envelope"
	"github.com/crowsnest/crowsnest/internal/ready"
	"github.com/crowsnest/crowsnest/internal/telemetry"
)

// errDistrusted ends the responses that are under way when a mismatch is found.
var errDistrusted = errors.New("the resource has stopped sharing bytes")

// Resource is the sharing of one store. It outlasts the store's caches, and needs no closing.
// A nil one takes no request.
type Resource struct {
	metrics      *telemetry.Resource
	unstructured bool
	checkEvery   int64

	sent       atomic.Int64
	distrusted atomic.Bool
	lists      record
}

// NewResource returns the sharing of a store of objects like example. One in checkEvery of those
// that it sends is encoded again and compared, starting with one of the first.
func NewResource(example runtime.Object, checkEvery int, metrics *telemetry.Resource) *Resource {
	_, unstructured := example.(runtime.Unstructured)
	return &Resource{metrics: metrics, unstructured: unstructured, checkEvery: int64(checkEvery)}
}

// Distrusted reports whether a mismatch has ended sharing.
func (r *Resource) Distrusted() bool { return r != nil && r.distrusted.Load() }

// take returns the exchange of a request that is to be served from shared bytes, and otherwise nil.
// It must run on the goroutine that called storage.
func (r *Resource) take(ctx context.Context, watch bool) *exchange {
	x := exchangeFrom(ctx)
	if r == nil || x == nil || watch != (x.watch != nil) {
		return nil
	}
	calls := listCalls
	if watch {
		calls = watchCalls
	}
	// Any code that is given the context can come here, from any goroutine, so x is only read.
	f := facts{watch: watch, plain: isPlain(callStack(), calls), distrusted: r.Distrusted()}
	if f.plain {
		f.websocket = wsstream.IsWebSocketRequest(x.req)
		f.format = negotiate(x.req, r.unstructured, usualMediaTypes()...)
		f.auditsBody = auditsBody(ctx)
	}
	outcome := decide(f)
	r.metrics.SharedRead(string(outcome))
	if !watch {
		r.lists.note(outcome)
	}
	if outcome != shared {
		return nil
	}
	return x
}

func auditsBody(ctx context.Context) bool {
	event := audit.AuditContextFrom(ctx)
	return event != nil && event.GetEventLevel().GreaterOrEqual(auditinternal.LevelRequestResponse)
}

// send writes a stage, unless the resource is distrusted by now.
func (r *Resource) send(ctx context.Context, sender *ready.Sender, stage ready.Stage, out *ready.Output) error {
	if r.Distrusted() {
		return errDistrusted
	}
	return sender.Send(ctx, stage, out)
}

// failed ends sharing if err shows that it cannot be relied on. No client can bring that about: a
// format with another layout is just not shared, and a mismatch does not count if the definition was
// edited during the response.
func (r *Resource) failed(ctx context.Context, err error, redefined bool) {
	logger := klog.FromContext(ctx).WithName("crowsnest").WithValues("resource", r.metrics.String())
	switch {
	case !redefined && (errors.Is(err, ready.ErrMismatch) || errors.Is(err, envelope.ErrShape)):
		if r.distrusted.CompareAndSwap(false, true) {
			r.metrics.SharedMismatch()
			logger.Error(err, "Stopped sharing bytes; the resource is encoded for each request from now on")
		}
	case redefined || errors.Is(err, errOtherFormat) || errors.Is(err, envelope.ErrLayout) ||
		errors.Is(err, errDistrusted) || errors.Is(err, ready.ErrWrite) || ctx.Err() != nil:
		logger.V(4).Info("Gave up a response from shared bytes", "cause", err)
	default:
		logger.Error(err, "Could not serve a response from shared bytes")
	}
}

// meter is a Resource as a ready.Meter.
type meter Resource

func (m *meter) Encoded(objects int) { m.metrics.SharedObjects("encoded", objects) }

func (m *meter) Sending(objects int) (check bool) {
	m.metrics.SharedObjects("sent", objects)
	after := m.sent.Add(int64(objects))
	if check = coversMultiple(after-int64(objects), after, m.checkEvery); check {
		m.metrics.SharedObjects("checked", 1)
	}
	return check
}

// coversMultiple reports whether [from, to) holds a multiple of n.
func coversMultiple(from, to, n int64) bool { return (from+n-1)/n*n < to }
