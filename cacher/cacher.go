package cacher

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
	"k8s.io/client-go/tools/cache"

	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/internal/clients"
	"github.com/crowsnest/crowsnest/internal/settings"
)

// Wrap returns a getter whose resources are stored and cached by Crowsnest. They share
// connections and one memory budget.
//
// A resource that getter leaves uncached, as --watch-cache=false and --watch-cache-sizes do, gets
// Crowsnest's etcd store without a cache. Any other Decorator that getter chooses is replaced.
// A bad option is reported when the first resource is set up.
func Wrap(getter generic.RESTOptionsGetter, opts ...Option) generic.RESTOptionsGetter {
	return &wrapped{getter: getter, cacher: newCacher(opts)}
}

// Decorator returns cached storage, for servers that put generic.RESTOptions together
// themselves. All resources made with it share connections and one memory budget.
func Decorator(opts ...Option) generic.StorageDecorator {
	return newCacher(opts).decorator(true)
}

// Of returns the Cacher behind a getter that Wrap returned.
func Of(getter generic.RESTOptionsGetter) (*Cacher, error) {
	w, ok := getter.(*wrapped)
	if !ok {
		return nil, fmt.Errorf("cacher.Of needs the result of cacher.Wrap, not %T", getter)
	}
	return w.cacher, w.cacher.invalid
}

type wrapped struct {
	getter generic.RESTOptionsGetter
	cacher *Cacher
}

func (w *wrapped) GetRESTOptions(resource schema.GroupResource, example runtime.Object) (generic.RESTOptions, error) {
	if w.getter == nil {
		return generic.RESTOptions{}, errors.New("cacher.Wrap was given a nil RESTOptionsGetter: call it after the etcd options have been applied")
	}
	if w.cacher.invalid != nil {
		return generic.RESTOptions{}, w.cacher.invalid
	}
	options, err := w.getter.GetRESTOptions(resource, example)
	if err != nil {
		return options, err
	}
	// The flags that turn caching off leave no trace but their choice of function.
	uncached := reflect.ValueOf(options.Decorator).Pointer() == reflect.ValueOf(generic.UndecoratedStorage).Pointer()
	options.Decorator = w.cacher.decorator(!uncached)
	return options, nil
}

// Cacher is all the resources of one call to Install or Wrap. It has nothing to close: what it holds goes
// away with the last of its resources.
type Cacher struct {
	settings settings.Settings
	invalid  error // what is wrong with the options

	pool         etcd3.Pool
	budget       *budget
	installation *installation  // nil without Install
	clients      *clients.Table // nil without Install
	refusals     *clients.RefusalLog
	fallbacks    fallbacks
	wasReady     atomic.Bool
	// requestTimeout is the server's, in nanoseconds, once it has built its handler chain.
	requestTimeout atomic.Int64

	mu        sync.Mutex // guards resources
	resources []*Resource
}

func newCacher(opts []Option) *Cacher {
	c := &Cacher{settings: settings.Default(), refusals: clients.NewRefusalLog()}
	for _, opt := range opts {
		if opt != nil {
			opt(&c.settings)
		}
	}
	if c.invalid = checkOptions(c.settings); c.invalid == nil {
		c.pool.OnConnect, c.pool.Timeout, c.pool.Heartbeat = c.settings.OnConnect, c.settings.EtcdTimeout, c.settings.Heartbeat
		c.budget = budgetOf(c.settings)
		c.fallbacks = newFallbacks(c.settings.MaxFallbackScans)
	}
	return c
}

// decorator ignores the key function, as etcd supplies the keys.
func (c *Cacher) decorator(cached bool) generic.StorageDecorator {
	return func(config *storagebackend.ConfigForResource, prefix string, _ generic.CacheKeyFunc, reverseKey storage.ReverseKeyFunc,
		newFunc, newListFunc func() runtime.Object, getAttrs storage.AttrFunc, triggers storage.IndexerFuncs, indexers *cache.Indexers,
	) (storage.Interface, factory.DestroyFunc, error) {
		if c.invalid != nil {
			return nil, nil, c.invalid
		}
		if config == nil {
			return nil, nil, fmt.Errorf("storage for %s: the storage configuration is missing", prefix)
		}
		r := &Resource{Prefix: prefix, New: newFunc, NewList: newListFunc, GetAttrs: getAttrs, name: config.GroupResource}
		closeStorage, err := c.open(r, etcd3.Config{Storage: config, ResourcePrefix: prefix, NewFunc: newFunc, ReverseKeyFunc: reverseKey}, declare(triggers, indexers), cached)
		if err != nil {
			return nil, nil, fmt.Errorf("storage for %s: %w", r.name, err)
		}
		r.version, r.onDemand = versionOf(r, config), c.installation.serving()
		c.add(r)
		return r.Storage, sync.OnceFunc(func() {
			c.remove(r)
			closeStorage()
		}), nil
	}
}

// open sets r.Storage, and returns the function that closes it.
func (c *Cacher) open(r *Resource, config etcd3.Config, declared declaredIndexes, cached bool) (func(), error) {
	if cached {
		if err := checkCacheConfig(r, config.Storage); err != nil {
			return nil, err
		}
	}
	etcd, err := c.pool.Open(config)
	if err != nil {
		return nil, err
	}
	if !cached {
		u := newUncached(c, r.name, etcd)
		r.Storage = u
		return u.close, nil
	}
	s := startStore(c, r, etcd, config.Storage, declared)
	r.Storage = s
	return s.close, nil
}

func (c *Cacher) add(r *Resource) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.resources = append(c.resources, r)
	c.budget.acquire()
}

func (c *Cacher) remove(r *Resource) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.resources = slices.DeleteFunc(c.resources, func(other *Resource) bool { return other == r })
	c.budget.release()
}

// all returns the open resources, oldest first.
func (c *Cacher) all() []*Resource {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.resources)
}
