package upstream

import (
	"context"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/registry/generic/registry"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
	"k8s.io/client-go/tools/cache"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestIsPlain(t *testing.T) {
	storage := []string{filterPackage + "(*Resource).take", cacherPackage + "(*store).GetList"}
	routes := []string{handlersPackage + "ListResource.func1", "github.com/emicklei/go-restful/v3.(*Container).dispatch", "net/http.HandlerFunc.ServeHTTP"}
	filter := []string{filterPackage + "Filter.func1", "example.com/server.outerFilter"}
	whole := slices.Concat(storage, ListCalls, routes, filter)
	expect.Equal(t, "the plain stack", isPlain(whole, ListCalls), true)
	expect.Equal(t, "the plain stack, for a watch", isPlain(whole, WatchCalls), false)
	for i := range len(whole) - len(filter) + 1 {
		for _, stranger := range []string{"example.com/registry.(*REST).List", "k8s.io/kubernetes/pkg/registry/core/namespace/storage.(*REST).List", "net/httpx.Serve"} {
			if stack := slices.Insert(slices.Clone(whole), i, stranger); isPlain(stack, ListCalls) {
				t.Errorf("plain: %q", stack)
			}
		}
		if isPlain(whole[:i], ListCalls) {
			t.Errorf("plain without the filter: %q", whole[:i])
		}
	}
	deleting := slices.Concat(storage, ListCalls[:3], []string{storePackage + "(*Store).DeleteCollection"}, routes, filter)
	expect.Equal(t, "the list of a deletion", isPlain(deleting, ListCalls), false)
}

func TestNegotiate(t *testing.T) {
	const (
		json, proto = runtime.ContentTypeJSON, runtime.ContentTypeProtobuf
		metadata    = ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
	)
	for _, c := range []struct {
		accept, agent string
		unstructured  bool
		want          Format
	}{
		{accept: "", want: Format{Accept: json}},
		{accept: "*/*", agent: "curl/8", want: Format{Accept: json, Pretty: true}},
		{accept: json + ";pretty=1", want: Format{Accept: json, Pretty: true}},
		{accept: json + ";invented=1;drop=behind.a.gate", want: Format{Accept: json}},
		{accept: proto + "," + json, agent: "curl/8", want: Format{Accept: proto}},
		{accept: proto + ";q=0.5," + json, want: Format{Accept: json}},
		{accept: proto + "," + json, unstructured: true, want: Format{Accept: json}},
		{accept: proto + ";v=v1;as=PartialObjectMetadataList;g=meta.k8s.io", unstructured: true, want: Format{Accept: proto + metadata}},
		{accept: json + ";as=Invented;g=meta.k8s.io;v=v1," + json, want: Format{Accept: json}},
		{accept: json + ";as=Table;g=meta.k8s.io;v=v1," + json},
		{accept: "application/yaml," + json},
		{accept: json + metadata + ";sv=v1," + json},
		{accept: "text/html"},
	} {
		req := httptest.NewRequest(http.MethodGet, "/", nil)
		req.Header = http.Header{"Accept": {c.accept}, "User-Agent": {c.agent}}
		if got := Negotiate(req, c.unstructured, UsualMediaTypes()...); got != c.want {
			t.Errorf("%+v: got %+v", c, got)
		}
	}
}

func TestOnlyAnHTTPListHoldsItsObjects(t *testing.T) {
	timed, cancel := context.WithTimeout(t.Context(), time.Hour)
	defer cancel()
	as := func(ctx context.Context, verb string) context.Context {
		return request.WithRequestInfo(ctx, &request.RequestInfo{Verb: verb})
	}
	for name, c := range map[string]struct {
		ctx  context.Context
		want bool
	}{
		"a list":                       {as(timed, "list"), true},
		"a controller with a deadline": {timed, false},
		"a stream that lists first":    {as(timed, "watch"), false},
		"a context that never ends":    {as(context.Background(), "list"), false},
	} {
		if got := EndsWithResponse(c.ctx); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestWhichDecoratorsAreForeign(t *testing.T) {
	own := func(*storagebackend.ConfigForResource, string, generic.CacheKeyFunc, storage.ReverseKeyFunc, func() runtime.Object, func() runtime.Object,
		storage.AttrFunc, storage.IndexerFuncs, *cache.Indexers,
	) (storage.Interface, factory.DestroyFunc, error) {
		return nil, nil, nil
	}
	expect.Contains(t, "a server's own", ForeignName(own), t.Name())
	for _, upstreams := range []generic.StorageDecorator{nil, generic.UndecoratedStorage, registry.StorageWithCacher()} {
		expect.Equal(t, "upstream's", ForeignName(upstreams), "")
	}
}
