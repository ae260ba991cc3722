package example_test

import (
	"context"
	"io"
	"net/http"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
	"github.com/crowsnest/crowsnest/example/server"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// patience bounds every wait. It is far more than any of them needs.
const patience = 2 * time.Minute

func TestMain(m *testing.M) {
	// The "log" health check of k8s.io/apiserver starts one goroutine for the life of the process.
	testenv.Main(m, goleak.IgnoreAnyFunction("k8s.io/apimachinery/pkg/util/wait.Forever"))
}

// newOptions describes a standalone server on a free port.
func newOptions(dataDir string) *server.Options {
	o := server.NewOptions()
	o.DataDir = dataDir
	o.Recommended.SecureServing.BindPort = 0
	return o
}

// instance is a running server and clients for it.
type instance struct {
	*server.Server
	client dynamic.Interface
	ships  dynamic.ResourceInterface // of the default namespace
	stop   func()
}

// launch starts a server, which stops when the test ends if not before.
func launch(t *testing.T, o *server.Options) *instance {
	t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	t.Cleanup(cancel)
	s, err := server.Start(ctx, o)
	expect.NoError(t, err)
	stop := sync.OnceFunc(func() {
		cancel()
		if err := s.Wait(); err != nil {
			t.Errorf("stopping the server: %v", err)
		}
	})
	t.Cleanup(stop)
	config := s.ClientConfig()
	config.QPS = -1
	client := dynamic.NewForConfigOrDie(config)
	return &instance{Server: s, client: client, ships: client.Resource(v1alpha1.Ships).Namespace("default"), stop: stop}
}

// start is launch, and then waits for readiness, and until a read at resource version "0" sees the seeded ships.
func start(t *testing.T, o *server.Options) *instance {
	t.Helper()
	s := launch(t, o)
	expect.NoError(t, s.WaitReady(bounded(t)))
	seeded, err := s.ships.List(t.Context(), metav1.ListOptions{})
	expect.NoError(t, err)
	s.shipNames(t, metav1.ListOptions{ResourceVersion: seeded.GetResourceVersion()})
	return s
}

func (s *instance) createShip(t *testing.T, name, harbor string) *unstructured.Unstructured {
	t.Helper()
	ship, err := s.ships.Create(t.Context(), newShip(name, harbor), metav1.CreateOptions{})
	expect.NoError(t, err)
	return ship
}

func (s *instance) patchShip(t *testing.T, name, patch string, subresource ...string) *unstructured.Unstructured {
	t.Helper()
	ship, err := s.ships.Patch(t.Context(), name, types.MergePatchType, []byte(patch), metav1.PatchOptions{}, subresource...)
	expect.NoError(t, err)
	return ship
}

func (s *instance) shipNames(t *testing.T, options metav1.ListOptions) []string {
	t.Helper()
	list, err := s.ships.List(t.Context(), options)
	expect.NoError(t, err)
	var names []string
	for _, ship := range list.Items {
		names = append(names, ship.GetName())
	}
	return names
}

func newShip(name, harbor string) *unstructured.Unstructured {
	return &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": v1alpha1.GroupVersion.String(),
		"kind":       "Ship",
		"metadata":   map[string]any{"name": name},
		"spec":       map[string]any{"harbor": harbor},
	}}
}

// get returns the status code and the body of one request.
func get(t *testing.T, config *rest.Config, path string, accept ...string) (int, string) {
	t.Helper()
	client, err := rest.HTTPClientFor(config)
	expect.NoError(t, err)
	request, err := http.NewRequestWithContext(bounded(t), http.MethodGet, config.Host+path, nil)
	expect.NoError(t, err)
	request.Header["Accept"] = accept
	response, err := client.Do(request)
	expect.NoError(t, err)
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	expect.NoError(t, err)
	return response.StatusCode, string(body)
}

func bounded(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

func receive[T any](t *testing.T, from <-chan T) T {
	t.Helper()
	select {
	case value := <-from:
		return value
	case <-time.After(patience):
		t.Fatal("nothing arrived")
		panic("unreachable")
	}
}
