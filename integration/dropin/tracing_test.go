package dropin

import (
	"fmt"
	"net/http"
	"slices"
	"testing"

	"go.opentelemetry.io/otel/attribute"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/crowsnest/crowsnest/integration/testenv"
)

func TestTracing(t *testing.T) {
	t.Parallel()
	recorder := tracetest.NewSpanRecorder()
	provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder))
	s := startPods(t, crowsnest, testenv.StartEtcd(t).Transport(), func(s *podSetup) {
		s.config.TracerProvider = provider
		s.etcd.StorageConfig.Transport.TracerProvider = provider
	}).filled(t)

	create := put(newPod("a", "x", 0))
	create.method, create.path = http.MethodPost, podsIn("a")
	s.must(t, create)
	s.must(t, mergePatch(podPath("a", "x"), `{"spec":{"nodeName":"n"}}`))
	s.must(t, get(podPath("a", "x")))
	s.must(t, get(podsIn("a")))
	w := s.watch(t, get(podsIn("a")+"?watch=true"))
	w.expect(t, "ADDED x")
	w.close()
	s.must(t, request{method: http.MethodDelete, path: podPath("a", "x")})

	const object, collection, txn = "/example.apiserver.k8s.io/pods/a/x", "/example.apiserver.k8s.io/pods/a", "etcdserverpb.KV/Txn"
	for _, want := range []struct{ name, key, child string }{
		{"Create etcd3", object, txn},
		{"GuaranteedUpdate etcd3", object, txn},
		{"Delete etcd3", object, txn},
		{"cacher.Get", object, ""},
		{"cacher.GetList", collection, ""},
		{"cacher.Watch", collection + "/", ""},
	} {
		testenv.Eventually(t, func() error {
			spans := recorder.Ended()
			for _, span := range spans {
				if span.Name() != want.name || !slices.Contains(span.Attributes(), attribute.String("key", want.key)) {
					continue
				}
				isRequest := func(other sdktrace.ReadOnlySpan) bool {
					return other.SpanKind() == trace.SpanKindServer && other.SpanContext().TraceID() == span.SpanContext().TraceID()
				}
				isChild := func(other sdktrace.ReadOnlySpan) bool {
					return other.Name() == want.child && other.Parent().SpanID() == span.SpanContext().SpanID()
				}
				if slices.ContainsFunc(spans, isRequest) && (want.child == "" || slices.ContainsFunc(spans, isChild)) {
					return nil
				}
			}
			return fmt.Errorf("no request's trace has the span %+v", want)
		})
	}
}
