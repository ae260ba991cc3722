package share

import (
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestDecide(t *testing.T) {
	compact, indented := format{accept: "application/json"}, format{accept: "application/json", pretty: true}
	for _, c := range []struct {
		facts facts
		want  outcome
	}{
		{facts{plain: true, format: compact}, shared},
		{facts{format: compact}, notPlain},
		{facts{plain: true, format: compact, distrusted: true}, distrusted},
		{facts{plain: true}, otherFormat},
		{facts{plain: true, format: indented}, otherFormat},
		{facts{plain: true, format: compact, auditsBody: true}, audited},
		{facts{plain: true, format: indented, auditsBody: true, watch: true}, shared},
		{facts{plain: true, format: compact, websocket: true, watch: true}, otherFormat},
	} {
		if got := decide(c.facts); got != c.want {
			t.Errorf("%+v: got %s, want %s", c.facts, got, c.want)
		}
	}
}

func TestIsPlain(t *testing.T) {
	storage := []string{thisPackage + "(*Resource).take", cacherPackage + "(*store).GetList"}
	routes := []string{handlersPackage + "ListResource.func1", "github.com/emicklei/go-restful/v3.(*Container).dispatch", "net/http.HandlerFunc.ServeHTTP"}
	filter := []string{thisPackage + "Filter.func1", "example.com/server.outerFilter"}
	whole := slices.Concat(storage, listCalls, routes, filter)
	expect.Equal(t, "the plain stack", isPlain(whole, listCalls), true)
	expect.Equal(t, "the plain stack, for a watch", isPlain(whole, watchCalls), false)
	for i := range len(whole) - len(filter) + 1 {
		for _, stranger := range []string{"example.com/registry.(*REST).List", "k8s.io/kubernetes/pkg/registry/core/namespace/storage.(*REST).List", "net/httpx.Serve"} {
			if stack := slices.Insert(slices.Clone(whole), i, stranger); isPlain(stack, listCalls) {
				t.Errorf("plain: %q", stack)
			}
		}
		if isPlain(whole[:i], listCalls) {
			t.Errorf("plain without the filter: %q", whole[:i])
		}
	}
	deleting := slices.Concat(storage, listCalls[:3], []string{storePackage + "(*Store).DeleteCollection"}, routes, filter)
	expect.Equal(t, "the list of a deletion", isPlain(deleting, listCalls), false)
}

func TestNegotiate(t *testing.T) {
	const (
		json, proto = runtime.ContentTypeJSON, runtime.ContentTypeProtobuf
		metadata    = ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
	)
	for _, c := range []struct {
		accept, agent string
		unstructured  bool
		want          format
	}{
		{accept: "", want: format{accept: json}},
		{accept: "*/*", agent: "curl/8", want: format{accept: json, pretty: true}},
		{accept: json + ";pretty=1", want: format{accept: json, pretty: true}},
		{accept: json + ";invented=1;drop=behind.a.gate", want: format{accept: json}},
		{accept: proto + "," + json, agent: "curl/8", want: format{accept: proto}},
		{accept: proto + ";q=0.5," + json, want: format{accept: json}},
		{accept: proto + "," + json, unstructured: true, want: format{accept: json}},
		{accept: proto + ";v=v1;as=PartialObjectMetadataList;g=meta.k8s.io", unstructured: true, want: format{accept: proto + metadata}},
		{accept: json + ";as=Invented;g=meta.k8s.io;v=v1," + json, want: format{accept: json}},
		{accept: json + ";as=Table;g=meta.k8s.io;v=v1," + json},
		{accept: "application/yaml," + json},
		{accept: json + metadata + ";sv=v1," + json},
		{accept: "text/html"},
	} {
		req := httptest.NewRequest(http.MethodGet, "/", nil)
		req.Header = http.Header{"Accept": {c.accept}, "User-Agent": {c.agent}}
		if got := negotiate(req, c.unstructured, usualMediaTypes()...); got != c.want {
			t.Errorf("%+v: got %+v", c, got)
		}
	}
}

func TestCoversMultiple(t *testing.T) {
	for bounds, want := range map[[2]int64]bool{{0, 1}: true, {1, 10}: false, {1, 11}: true, {10, 11}: true, {11, 20}: false, {11, 500}: true} {
		if got := coversMultiple(bounds[0], bounds[1], 10); got != want {
			t.Errorf("%v: got %t", bounds, got)
		}
	}
}
