package cacher

import (
	"errors"
	"fmt"
	"net/http"
	"sync"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/server/healthz"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/internal/clients"
	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/internal/settings"
	"github.com/crowsnest/crowsnest/internal/upstream"
)

// Cacher is all the resources of one call to Install or Wrap. It has nothing to close: what it holds goes
// away with the last of its resources.
type Cacher struct {
	settings  settings.Settings
	budget    *memory.Budget
	meter     *memory.Meter
	pool      etcd3.Pool
	fallbacks *fallbacks
	refusals  *clients.RefusalLog
	server    *server

	logReplacement sync.Once

	mu        sync.Mutex // guards the fields below
	resources []*Resource
	wasReady  bool
}

// New returns a Cacher that has no resources until [Cacher.Install] or [Cacher.Wrap] gives it some. It is for
// a server that makes its informers before its configuration is complete.
func New(opts ...Option) (*Cacher, error) {
	s := settings.Default()
	for _, opt := range opts {
		if opt != nil {
			opt(&s)
		}
	}
	if err := checkOptions(s); err != nil {
		return nil, err
	}
	c := &Cacher{
		settings: s, budget: memory.Default(), fallbacks: newFallbacks(s.MaxFallbackScans), refusals: clients.NewRefusalLog(), server: &server{},
		pool: etcd3.Pool{OnConnect: s.OnConnect, Timeout: s.StoreTimeout, Heartbeat: s.Heartbeat},
	}
	if s.MemoryBudget != 0 {
		c.budget = memory.NewBudget(s.MemoryBudget)
	}
	c.meter = memory.NewMeter(c.budget)
	return c, nil
}

// Wrap returns a getter whose resources are stored and cached by Crowsnest. They share
// connections and one memory budget.
//
// A resource that getter leaves uncached, as --watch-cache=false and --watch-cache-sizes do, gets
// its store without a cache. Any other Decorator that getter chooses is replaced: see WithBackend.
// A bad option is reported when the first resource is set up.
func Wrap(getter generic.RESTOptionsGetter, opts ...Option) generic.RESTOptionsGetter {
	c, err := New(opts...)
	return &wrapped{getter: getter, cacher: c, err: err}
}

// Wrap is like the function [Wrap], but puts the getter's resources on c: they share its memory
// budget, connections, readiness check and status view.
func (c *Cacher) Wrap(getter generic.RESTOptionsGetter) generic.RESTOptionsGetter {
	if w, done := getter.(*wrapped); done {
		getter = w.getter
	}
	return &wrapped{getter: getter, cacher: c}
}

// Decorator returns cached storage, for servers that put generic.RESTOptions together
// themselves. All resources made with it share connections and one memory budget.
func Decorator(opts ...Option) generic.StorageDecorator {
	c, err := New(opts...)
	return decorator(func(r *Resource, args openArgs) (func(), error) {
		if err != nil {
			return nil, err
		}
		return c.open(r, args, true)
	})
}

// Of returns the Cacher behind a getter that Wrap returned.
func Of(getter generic.RESTOptionsGetter) (*Cacher, error) {
	w, ok := getter.(*wrapped)
	if !ok {
		return nil, fmt.Errorf("cacher.Of needs the result of cacher.Wrap, not %T", getter)
	}
	return w.cacher, w.err
}

type wrapped struct {
	getter generic.RESTOptionsGetter
	// One of these is set.
	cacher *Cacher
	err    error
}

func (w *wrapped) GetRESTOptions(resource schema.GroupResource, example runtime.Object) (generic.RESTOptions, error) {
	if w.getter == nil {
		return generic.RESTOptions{}, errors.New("cacher.Wrap was given a nil RESTOptionsGetter: call it after the etcd options have been applied")
	}
	if w.err != nil {
		return generic.RESTOptions{}, w.err
	}
	options, err := w.getter.GetRESTOptions(resource, example)
	if err != nil {
		return options, err
	}
	c, withCache := w.cacher, !upstream.IsUncached(options.Decorator)
	if name := upstream.ForeignName(options.Decorator); name != "" && c.settings.Backend == nil {
		c.logReplacement.Do(func() {
			klog.Background().WithName("crowsnest").Info("Replaced a Decorator that is not upstream's with storage in etcd: to cache over its storage, pass it to cacher.WithBackend",
				"decorator", name, "resource", resource.String())
		})
	}
	options.Decorator = decorator(func(r *Resource, args openArgs) (func(), error) { return c.open(r, args, withCache) })
	return options, nil
}

// ReadyzCheck returns a check for the server's AddReadyzChecks, which fails until every cache has
// been filled, and has retried for 30 seconds what it could not decode. After that it always passes:
// a rebuild or a new custom resource affects all replicas at once, and taking them all out of service
// would help nobody.
// With [Install] it never waits for a custom resource, whose conversion webhook may hang.
func (c *Cacher) ReadyzCheck() healthz.HealthChecker {
	return healthz.NamedCheck("crowsnest-caches", func(*http.Request) error {
		c.mu.Lock()
		defer c.mu.Unlock()
		for _, r := range c.resources {
			if s, ok := r.Storage.(*cached); ok && !r.onDemand && !c.wasReady {
				if err := s.sessions.WhyStarting(); err != nil {
					return fmt.Errorf("the cache of %s is not ready: %w", r.name, err)
				}
			}
		}
		c.wasReady = c.wasReady || len(c.resources) > 0
		return nil
	})
}
