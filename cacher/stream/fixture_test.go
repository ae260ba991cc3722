package stream_test

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/apiserver/pkg/authorization/authorizerfactory"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/registry/generic/registry"
	"k8s.io/apiserver/pkg/registry/rest"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/cacher/stream"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
)

const (
	api       = "/apis/example.apiserver.k8s.io/v1"
	podsPath  = api + "/pods"
	buoysPath = api + "/buoys"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// fixture is one replica's two resources, both of example Pods: "pods", and the cluster-scoped "buoys".
type fixture struct {
	etcd        *testenv.Etcd
	replica     *crowsnest.Replica
	pods, buoys *testenv.Store
}

func newFixture(t *testing.T, opts ...cacher.Option) *fixture {
	t.Helper()
	etcd := testenv.StartEtcd(t)
	return newReplica(t, etcd, etcd.Members[0].Endpoint(), opts...)
}

func newReplica(t *testing.T, etcd *testenv.Etcd, endpoint string, opts ...cacher.Option) *fixture {
	t.Helper()
	f := &fixture{etcd: etcd, replica: crowsnest.NewReplica(t, opts...)}
	buoys := testenv.NewResource("buoys", testenv.TransportTo(endpoint))
	buoys.ClusterScoped = true
	f.pods, f.buoys = f.replica.Open(testenv.Pods(testenv.TransportTo(endpoint))), f.replica.Open(buoys)
	return f
}

func (f *fixture) group() *genericapiserver.APIGroupInfo {
	return groupOf(map[string]rest.Storage{"pods": newREST(f.pods), "pods/status": newREST(f.pods), "buoys": newREST(f.buoys)})
}

func (f *fixture) awaitWatchers(t *testing.T, want int) {
	t.Helper()
	testenv.Eventually(t, func() error {
		got := 0
		for _, resource := range f.replica.Status().Resources {
			got += resource.Watchers
		}
		if got != want {
			return fmt.Errorf("the caches have %d watchers, want %d", got, want)
		}
		return nil
	})
}

func groupOf(storage map[string]rest.Storage) *genericapiserver.APIGroupInfo {
	group := genericapiserver.NewDefaultAPIGroupInfo(examplev1.GroupName, testenv.Scheme, metav1.ParameterCodec, testenv.Codecs)
	group.PrioritizedVersions = append(group.PrioritizedVersions[:0], examplev1.SchemeGroupVersion)
	group.VersionedResourcesStorageMap["v1"] = storage
	return &group
}

type podREST struct {
	*registry.Store
	namespaced bool
}

func (r podREST) NamespaceScoped() bool { return r.namespaced }

func newREST(store *testenv.Store) podREST {
	root := func(ctx context.Context) string { return store.Key(request.NamespaceValue(ctx)) }
	return podREST{namespaced: !store.Resource.ClusterScoped, Store: &registry.Store{
		NewFunc:     testenv.NewPod,
		NewListFunc: testenv.NewPodList,
		KeyRootFunc: root,
		KeyFunc: func(ctx context.Context, name string) (string, error) {
			return registry.NamespaceKeyFunc(ctx, strings.TrimSuffix(store.Resource.Prefix, "/"), name)
		},
		PredicateFunc: func(label labels.Selector, field fields.Selector) storage.SelectionPredicate {
			return storage.SelectionPredicate{Label: label, Field: field, GetAttrs: testenv.PodAttrs}
		},
		Storage: registry.DryRunnableStorage{Storage: store.Interface},
	}}
}

// server serves a Handler to its user, who is "sailor" at first.
type server struct {
	*httptest.Server
	handler *stream.Handler
	user    atomic.Pointer[user.DefaultInfo]
	// returned gets a value for each request that has ended.
	returned chan struct{}
}

func (f *fixture) serve(t *testing.T, config stream.Config) *server {
	t.Helper()
	return serve(t, authorizerfactory.NewAlwaysAllowAuthorizer(), config, f.group(), true)
}

func serve(t *testing.T, authz authorizer.UnconditionalAuthorizer, config stream.Config, group *genericapiserver.APIGroupInfo, http2 bool) *server {
	t.Helper()
	h, err := stream.New(authz, config, group)
	expect.NoError(t, err)
	s := &server{handler: h, returned: make(chan struct{}, 1000)}
	s.user.Store(&user.DefaultInfo{Name: "sailor"})
	s.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		h.ServeHTTP(w, req.WithContext(request.WithUser(req.Context(), s.user.Load())))
		s.returned <- struct{}{}
	}))
	s.EnableHTTP2 = http2
	s.StartTLS()
	t.Cleanup(s.Close)
	return s
}

func query(resources ...string) string { return url.Values{"resource": resources}.Encode() }

func (s *server) get(t *testing.T, rawQuery, lastID string) *http.Response {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*testenv.Timeout)
	t.Cleanup(cancel)
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, s.URL+"?"+rawQuery, nil)
	expect.NoError(t, err)
	req.Header.Set("Accept", "text/event-stream")
	req.Header.Set("Last-Event-ID", lastID)
	response, err := s.Client().Do(req)
	expect.NoError(t, err)
	t.Cleanup(func() { _ = response.Body.Close() })
	return response
}

func (s *server) expectRefusal(t *testing.T, rawQuery, lastID string, code int, cause string) {
	t.Helper()
	response := s.get(t, rawQuery, lastID)
	if response.StatusCode != code {
		t.Errorf("%s: got %s, want %d", rawQuery, response.Status, code)
		return
	}
	var status metav1.Status
	expect.NoError(t, json.NewDecoder(response.Body).Decode(&status))
	if status.Kind != "Status" || !strings.Contains(status.Message, cause) {
		t.Errorf("%s: got %+v, want a Status with %q", rawQuery, status, cause)
	}
}

// client reads a stream.
type client struct {
	io.Closer
	lines *bufio.Reader
}

func (s *server) open(t *testing.T, lastID string, resources ...string) *client {
	t.Helper()
	return clientOf(t, s.get(t, query(resources...), lastID))
}

func clientOf(t *testing.T, response *http.Response) *client {
	t.Helper()
	if response.StatusCode != http.StatusOK || response.Header.Get("Content-Type") != "text/event-stream" {
		body, _ := io.ReadAll(response.Body)
		t.Fatalf("got %s: %s", response.Status, body)
	}
	return &client{response.Body, bufio.NewReader(response.Body)}
}

type event struct {
	ID, Type, Resource, ResourceVersion string
	Index                               int
	Object                              json.RawMessage
}

// String is the index, the type and any object's name.
func (e event) String() string {
	var object metav1.PartialObjectMetadata
	_ = json.Unmarshal(e.Object, &object)
	return strings.TrimSpace(fmt.Sprintf("%d %s %s", e.Index, e.Type, object.Name))
}

func (c *client) line(t *testing.T) string {
	t.Helper()
	line, err := c.lines.ReadString('\n')
	expect.NoError(t, err)
	return strings.TrimSuffix(line, "\n")
}

func (c *client) next(t *testing.T) (e event) {
	t.Helper()
	for {
		switch field, value, _ := strings.Cut(c.line(t), ": "); {
		case field == "id":
			e.ID = value
		case field == "data":
			expect.NoError(t, json.Unmarshal([]byte(value), &e))
		case field == "" && e.Type != "":
			return e
		}
	}
}

// expect returns the next events, which must be the wanted ones. Only those of one resource have
// an order. It passes over a BOOKMARK or ERROR unless that is wanted.
func (c *client) expect(t *testing.T, want ...string) []event {
	t.Helper()
	pending := map[byte][]string{}
	for _, text := range want {
		pending[text[0]] = append(pending[text[0]], text)
	}
	var events []event
	for len(events) < len(want) {
		e := c.next(t)
		switch text := e.String(); {
		case len(pending[text[0]]) > 0 && pending[text[0]][0] == text:
			pending[text[0]] = pending[text[0]][1:]
			events = append(events, e)
		case e.Type != "BOOKMARK" && e.Type != "ERROR":
			t.Fatalf("got %q after %q, want %q", e, events, want)
		}
	}
	return events
}

func lastID(events []event) string { return events[len(events)-1].ID }

func served(t *testing.T, obj runtime.Object) string {
	t.Helper()
	encoded, err := runtime.Encode(testenv.JSONCodec, obj)
	expect.NoError(t, err)
	return strings.TrimSpace(string(encoded))
}
