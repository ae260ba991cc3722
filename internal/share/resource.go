package share

import (
	"context"
	"errors"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/klog/v2"
	"k8s.io/streaming/pkg/httpstream/wsstream"

	"github.com/crowsnest/crowsnest/internal/encoded"
	"github.com/crowsnest/crowsnest/internal/envelope"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/internal/upstream"
)

// errStopped ends the responses that are under way when a mismatch is found.
var errStopped = errors.New("the resource has stopped sharing bytes")

// Resource is the sharing of one store. It outlasts the store's caches, and needs no closing.
type Resource struct {
	metrics      *telemetry.Resource
	unstructured bool
	checkEvery   int64

	sent atomic.Int64
	// seen has a bit for each outcome that lists have had, and for stopped once a mismatch has ended sharing.
	seen atomic.Uint32
}

// NewResource returns the sharing of a store of objects like example. One in checkEvery of the objects
// that it sends is encoded again and compared, starting with one of the first.
func NewResource(example runtime.Object, checkEvery int, metrics *telemetry.Resource) *Resource {
	return &Resource{metrics: metrics, unstructured: upstream.IsCustom(example), checkEvery: int64(checkEvery)}
}

// note reports whether the outcome is new.
func (r *Resource) note(o outcome) bool { return r.seen.Or(1<<o)&(1<<o) == 0 }
func (r *Resource) saw(o outcome) bool  { return r.seen.Load()&(1<<o) != 0 }

// Distrusted reports whether a mismatch has ended sharing.
func (r *Resource) Distrusted() bool { return r.saw(stopped) }

// WhyNotShared says why no list is served from shared bytes, or nothing if some are. What one client
// asks for, such as a Table, cannot hide that others are served, nor a cause that is the server's.
func (r *Resource) WhyNotShared() string {
	switch {
	case r.saw(stopped):
		return "shared bytes were found to differ from the encoder's"
	case r.saw(shared):
		return ""
	case r.saw(audited):
		return "the audit policy records the bodies of its responses"
	case r.saw(notPlain):
		return "its registry declares its own List, or lies behind a handler of the server's own"
	case r.saw(otherFormat):
		return "clients have asked only for tables, YAML, CBOR or indented JSON"
	}
	return "the cache has served no list with items yet"
}

// outcomeOf says how a request may be served. It must run on the goroutine that called storage.
func (r *Resource) outcomeOf(ctx context.Context, x *exchange) outcome {
	watch, calls := x.watch != nil, upstream.ListCalls
	if watch {
		calls = upstream.WatchCalls
	}
	// Any code that is given the context can come here, from any goroutine, so x is only read.
	f := facts{watch: watch, plain: upstream.IsPlain(calls), stopped: r.Distrusted()}
	if f.plain {
		f.websocket = watch && wsstream.IsWebSocketRequest(x.req)
		f.format = upstream.Negotiate(x.req, r.unstructured, upstream.UsualMediaTypes()...)
		f.auditsBody = upstream.AuditsBody(ctx)
	}
	return decide(f)
}

// send writes a stage, unless the resource has stopped sharing by now.
func (r *Resource) send(ctx context.Context, sender encoded.Sender, prefix string, stage encoded.Stage, out *encoded.Output) error {
	if r.Distrusted() {
		return errStopped
	}
	return sender.Send(ctx, prefix, stage, out)
}

// failed ends sharing if err shows that it cannot be relied on. No client can bring that about: a
// format with another layout is just not shared, and a mismatch does not count if the caller says so.
func (r *Resource) failed(ctx context.Context, err error, ignoreMismatch bool) {
	logger := klog.FromContext(ctx).WithName("crowsnest").WithValues("resource", r.metrics.String())
	is := func(target error) bool { return errors.Is(err, target) }
	switch mismatch := is(encoded.ErrMismatch) || is(envelope.ErrShape); {
	case mismatch && !ignoreMismatch:
		if r.note(stopped) {
			r.metrics.SharedMismatch()
			logger.Error(err, "Stopped sharing bytes; the resource is encoded for each request from now on")
		}
	case mismatch, is(envelope.ErrLayout), is(encoded.ErrNoEncoder), is(errStopped), is(encoded.ErrWrite), ctx.Err() != nil:
		logger.V(4).Info("Gave up a response from shared bytes", "cause", err)
	default:
		logger.Error(err, "Could not serve a response from shared bytes")
	}
}

// meter is a Resource as an encoded.Meter.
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
