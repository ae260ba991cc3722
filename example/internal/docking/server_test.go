package docking_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/util/compatibility"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2/ktesting"
	"k8s.io/utils/ptr"

	"github.com/crowsnest/crowsnest/cacher/cachertest"
	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
	"github.com/crowsnest/crowsnest/example/internal/docking"
	"github.com/crowsnest/crowsnest/example/internal/registry"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// server is the example's registries on a fixture, behind the HTTP API that the controller writes through.
type server struct {
	t              *testing.T
	caches         *cachertest.Fixture
	url            string
	ships, harbors dynamic.ResourceInterface
	// conflicts counts the controller's writes that were refused as stale.
	conflicts atomic.Int64
}

func startServer(t *testing.T) *server {
	t.Helper()
	caches := cachertest.New(t, registry.Codecs.LegacyCodec(v1alpha1.GroupVersion))
	listener := httptest.NewUnstartedServer(nil)
	t.Cleanup(listener.Close)

	config := genericapiserver.NewConfig(registry.Codecs)
	config.ExternalAddress, config.LoopbackClientConfig = listener.Listener.Addr().String(), &rest.Config{}
	config.EffectiveVersion = compatibility.DefaultBuildEffectiveVersion()
	config.OpenAPIV3Config = genericapiserver.DefaultOpenAPIV3Config(v1alpha1.OpenAPIDefinitions, registry.DefinitionNamer())
	api, err := config.Complete(nil).New("docking-test", genericapiserver.NewEmptyDelegate())
	expect.NoError(t, err)
	_, err = registry.Install(api, caches)
	expect.NoError(t, err)
	listener.Config.Handler = api.Handler
	listener.Start()

	client, err := dynamic.NewForConfig(&rest.Config{Host: listener.URL, QPS: -1})
	expect.NoError(t, err)
	return &server{
		t: t, caches: caches, url: listener.URL,
		ships: client.Resource(v1alpha1.Ships).Namespace(metav1.NamespaceDefault), harbors: client.Resource(v1alpha1.Harbors),
	}
}

// runController runs it until the test ends.
func (s *server) runController() {
	_, ctx := ktesting.NewTestContext(s.t)
	ctx, stop := context.WithCancel(ctx)
	loopback := &rest.Config{Host: s.url, QPS: -1, WrapTransport: func(next http.RoundTripper) http.RoundTripper {
		return conflictCounter{next, &s.conflicts}
	}}
	var running sync.WaitGroup
	running.Go(func() {
		if err := docking.Run(ctx, s.caches.Cacher(), loopback); err != nil {
			s.t.Errorf("the controller did not start: %v", err)
		}
	})
	s.t.Cleanup(func() {
		stop()
		running.Wait()
	})
}

// conflictCounter counts the answers with status 409.
type conflictCounter struct {
	next  http.RoundTripper
	count *atomic.Int64
}

func (c conflictCounter) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := c.next.RoundTrip(request)
	if err == nil && response.StatusCode == http.StatusConflict {
		c.count.Add(1)
	}
	return response, err
}

func (s *server) createHarbor(name string) {
	s.t.Helper()
	s.create(s.harbors, "Harbor", name, map[string]any{})
}

func (s *server) createShip(name, harbor string) {
	s.t.Helper()
	s.create(s.ships, "Ship", name, map[string]any{"harbor": harbor})
}

func (s *server) create(resource dynamic.ResourceInterface, kind, name string, spec map[string]any) {
	s.t.Helper()
	object := &unstructured.Unstructured{Object: map[string]any{"spec": spec}}
	object.SetGroupVersionKind(v1alpha1.GroupVersion.WithKind(kind))
	object.SetName(name)
	_, err := resource.Create(s.t.Context(), object, metav1.CreateOptions{})
	expect.NoError(s.t, err)
}

func (s *server) patch(resource dynamic.ResourceInterface, name, patch string) {
	s.t.Helper()
	_, err := resource.Patch(s.t.Context(), name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
	expect.NoError(s.t, err)
}

// docked returns a Ship's Docked condition by a consistent read. It is empty until the controller has set it.
func (s *server) docked(name string) metav1.Condition {
	s.t.Helper()
	object, err := s.ships.Get(s.t.Context(), name, metav1.GetOptions{})
	expect.NoError(s.t, err)
	var ship v1alpha1.Ship
	expect.NoError(s.t, runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, &ship))
	return ptr.Deref(meta.FindStatusCondition(ship.Status.Conditions, v1alpha1.ShipDocked), metav1.Condition{})
}

func (s *server) awaitDocked(name, reason string) {
	s.t.Helper()
	if !s.eventually(func() bool { return s.docked(name).Reason == reason }) {
		s.t.Fatalf("%s has the condition %+v, want the reason %s", name, s.docked(name), reason)
	}
}

// eventually is for the controller's work, which goes on after a control has returned.
func (s *server) eventually(done func() bool) bool {
	return wait.PollUntilContextTimeout(s.t.Context(), 5*time.Millisecond, time.Minute, true, func(context.Context) (bool, error) { return done(), nil }) == nil
}
