// Package crowsnest opens the library's stores on the resources of package testenv.
package crowsnest

import (
	"sync"
	"testing"

	"go.etcd.io/etcd/client/v3/kubernetes"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/registry/generic/registry"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// Backfill is the option of an owner whose rollout changes no defaulting or conversion.
var Backfill = cacher.WithBackfillRevisions(65_536)

// OverStock puts the cache over the stock etcd store, as over any other storage.Interface.
var OverStock = cacher.WithBackend(generic.UndecoratedStorage)

// Replica is the storage of one API server: stores that share connections and a memory budget.
type Replica struct {
	*cacher.Cacher
	t      testing.TB
	flags  *cacheFlags
	getter generic.RESTOptionsGetter
}

// cacheFlags chooses decorators as a server's --watch-cache-sizes does.
type cacheFlags struct {
	uncached sync.Map // its keys are of type schema.GroupResource
}

func (f *cacheFlags) GetRESTOptions(resource schema.GroupResource, _ runtime.Object) (generic.RESTOptions, error) {
	if _, uncached := f.uncached.Load(resource); uncached {
		return generic.RESTOptions{Decorator: generic.UndecoratedStorage}, nil
	}
	return generic.RESTOptions{Decorator: registry.StorageWithCacher()}, nil
}

// NewReplica calls cacher.Wrap as a server with the watch cache enabled would.
func NewReplica(t testing.TB, opts ...cacher.Option) *Replica {
	t.Helper()
	flags := &cacheFlags{}
	getter := cacher.Wrap(flags, opts...)
	c, err := cacher.Of(getter)
	expect.NoError(t, err)
	return &Replica{Cacher: c, t: t, flags: flags, getter: getter}
}

// Start opens a cached store and does not wait for its fill.
func (r *Replica) Start(resource *testenv.Resource) *testenv.Store {
	r.t.Helper()
	options, err := r.getter.GetRESTOptions(resource.Config.GroupResource, testenv.NewPod())
	expect.NoError(r.t, err)
	store, err := resource.Open(r.t, options.Decorator)
	expect.NoError(r.t, err)
	return store
}

// Open opens a cached store and waits until it is ready.
func (r *Replica) Open(resource *testenv.Resource) *testenv.Store {
	r.t.Helper()
	return r.Start(resource).WaitReady(r.t)
}

// OpenUncached excludes a resource from caching on this replica, and opens its store.
func (r *Replica) OpenUncached(resource *testenv.Resource) *testenv.Store {
	r.t.Helper()
	r.flags.uncached.Store(resource.Config.GroupResource, true)
	return r.Start(resource)
}

// Open returns a ready cached store on a replica of its own.
func Open(t testing.TB, resource *testenv.Resource, opts ...cacher.Option) *testenv.Store {
	t.Helper()
	return NewReplica(t, opts...).Open(resource)
}

// OpenUncached returns an etcd3.Store on a pool of its own. onConnect may be nil.
func OpenUncached(t testing.TB, resource *testenv.Resource, onConnect func(*kubernetes.Client)) *testenv.Store {
	t.Helper()
	config := resource.Config
	pool := &etcd3.Pool{OnConnect: onConnect}
	store, err := etcd3.Open(pool, etcd3.Config{
		Storage:        &config,
		ResourcePrefix: resource.Prefix,
		NewFunc:        testenv.NewPod,
		ReverseKeyFunc: resource.ReverseKeyFunc(),
	})
	expect.NoError(t, err)
	destroy := sync.OnceFunc(func() { store.Close() })
	t.Cleanup(destroy)
	return &testenv.Store{Interface: store, Resource: resource, Destroy: destroy}
}
