package informer

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"time"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/tools/cache"

	"github.com/crowsnest/crowsnest/cacher"
)

// Config describes an informer. Cacher, Resource and Object are required.
type Config struct {
	Cacher *cacher.Cacher
	// Resource names the version that the objects are to be in. Its storage need not exist yet.
	Resource schema.GroupVersionResource
	// Object is of the type that the informer holds, such as &corev1.Pod{} or &unstructured.Unstructured{}.
	Object runtime.Object
	// Scheme converts to that from the type that the registry holds in memory. It is not needed if the two are the
	// same, nor for a custom resource.
	Scheme *runtime.Scheme

	// Namespace, Labels and Fields narrow it to a part of the resource. Fields are named as the registry's GetAttrs names them.
	Namespace string
	Labels    labels.Selector
	Fields    fields.Selector

	// ResyncPeriod is that of a handler which asks for none. If it is zero, no handler is resynced.
	ResyncPeriod time.Duration
	Indexers     cache.Indexers
	// Name, unless it is nil, publishes the series informer_store_resource_version.
	Name *cache.InformerName
}

// New returns an informer that has yet to be run. An error is about the configuration.
func New(config Config) (cache.SharedIndexInformer, error) {
	if err := config.check(); err != nil {
		return nil, err
	}
	return newInformer(config), nil
}

// Register has a generated SharedInformerFactory use such an informer for config.Object's type. Call it before
// anything asks the factory for that type.
//
// The informer gets the factory's resync period, transform, shard and name, and an index by namespace. It cannot see
// the factory's namespace or list options: repeat those in config.
func Register[Client any, NewFunc ~func(Client, time.Duration) cache.SharedIndexInformer](factory interface {
	InformerFor(runtime.Object, NewFunc) cache.SharedIndexInformer
}, config Config) error {
	if err := config.check(); err != nil {
		return err
	}
	if named, ok := factory.(interface{ InformerName() *cache.InformerName }); ok && config.Name == nil {
		config.Name = named.InformerName()
	}
	err := fmt.Errorf("the factory has an informer of %T already: register it before anything asks for that type", config.Object)
	factory.InformerFor(config.Object, func(_ Client, resync time.Duration) cache.SharedIndexInformer {
		err = nil
		return newInformer(config.with(resync, cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc}))
	})
	return err
}

// Constructor returns a function like cache.NewSharedIndexInformer, as controller-runtime's cache.Options.NewInformer
// takes it. That makes such an informer for the type of each config's Object, and client-go's for any other.
//
// The informers get the caller's resync period and indexers. They cannot see its namespaces or selectors: repeat those in configs.
func Constructor(configs ...Config) (func(cache.ListerWatcher, runtime.Object, time.Duration, cache.Indexers) cache.SharedIndexInformer, error) {
	for _, config := range configs {
		if err := config.check(); err != nil {
			return nil, err
		}
	}
	return func(lw cache.ListerWatcher, obj runtime.Object, resync time.Duration, indexers cache.Indexers) cache.SharedIndexInformer {
		for _, config := range configs {
			if sameType(config.Object, obj) {
				return newInformer(config.with(resync, indexers))
			}
		}
		return cache.NewSharedIndexInformer(lw, obj, resync, indexers)
	}, nil
}

// sameType tells unstructured objects apart by their kind.
func sameType(a, b runtime.Object) bool {
	_, isUnstructured := a.(runtime.Unstructured)
	return reflect.TypeOf(a) == reflect.TypeOf(b) && (!isUnstructured || a.GetObjectKind().GroupVersionKind() == b.GetObjectKind().GroupVersionKind())
}

func (c Config) with(resync time.Duration, indexers cache.Indexers) Config {
	all := cache.Indexers{}
	maps.Copy(all, indexers)
	maps.Copy(all, c.Indexers)
	c.ResyncPeriod, c.Indexers = resync, all
	return c
}

func (c Config) check() error {
	switch {
	case c.Cacher == nil:
		return errors.New("informer.Config has no Cacher: get one from cacher.Install, cacher.New or cacher.Of")
	case c.Resource.Resource == "" || c.Resource.Version == "" || c.Resource.Version == runtime.APIVersionInternal:
		return fmt.Errorf("informer.Config needs a resource and an external version, but has %q", c.Resource)
	case c.Object == nil || reflect.TypeOf(c.Object).Kind() != reflect.Pointer:
		return fmt.Errorf("informer.Config needs a pointer as its Object, but has %T", c.Object)
	case c.ResyncPeriod < 0:
		return fmt.Errorf("informer.Config has the negative ResyncPeriod %s", c.ResyncPeriod)
	}
	if err := c.checkVersion(); err != nil {
		return err
	}
	// What depends on storage that does not exist yet is checked when the informer runs.
	if r, err := c.Cacher.Resource(c.Resource.GroupResource()); err == nil {
		return c.checkStorage(r)
	}
	return nil
}

// checkVersion refuses a type that the scheme knows under other versions only.
func (c Config) checkVersion() error {
	if _, isUnstructured := c.Object.(runtime.Unstructured); isUnstructured || c.Scheme == nil {
		return nil
	}
	kinds, _, err := c.Scheme.ObjectKinds(c.Object)
	for _, kind := range kinds {
		if kind.Version == c.Resource.Version {
			return nil
		}
	}
	if err != nil {
		return nil // A custom resource's type need not be in it.
	}
	return fmt.Errorf("%T is not of the version %s, but is %v", c.Object, c.Resource.Version, kinds)
}

func (c Config) checkStorage(r *cacher.Resource) error {
	if _, err := c.convert(r.New()); err != nil {
		return fmt.Errorf("resource %q: %w", c.Resource.GroupResource(), err)
	}
	_, _, err := c.selection().Request(r)
	return err
}
