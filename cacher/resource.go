package cacher

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/tools/cache"

	"github.com/crowsnest/crowsnest/cacher/internal/backend"
	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/quota"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/internal/upstream"
)

// Resource is one resource's storage, for code in the server's process. It lies below the
// registry: no authorization, admission or validation applies, and objects are in the version
// that the server uses in memory.
type Resource struct {
	// Storage is what the registry reads and writes. As with the stock cacher, the items of a
	// list share their maps and slices with other lists, and must not be modified.
	Storage storage.Interface
	// Prefix starts the key of every object.
	Prefix string
	// New and NewList return an empty object and an empty list.
	New, NewList func() runtime.Object
	// GetAttrs returns the labels and fields that selectors see.
	GetAttrs storage.AttrFunc

	name    schema.GroupResource
	version string
	// onDemand is set if it was opened when the server was serving already, as a custom resource is.
	onDemand bool
}

// Resource returns a resource once its registry has been set up. If it has several stores, as a
// custom resource has one for each version, this is the newest.
func (c *Cacher) Resource(name schema.GroupResource) (*Resource, error) {
	return c.find(name.WithVersion(""))
}

// OpenResource is like Resource, but for a custom resource it returns the store of the given version. The server opens
// that at the first request after each change of the definition. With [Install], OpenResource makes one if need be.
func (c *Cacher) OpenResource(ctx context.Context, name schema.GroupVersionResource) (*Resource, error) {
	r, err := c.find(name)
	loopback := c.server.loopback.Load()
	if err == nil || loopback == nil {
		return r, err
	}
	client, asked := dynamic.NewForConfig(loopback)
	if asked == nil {
		_, asked = client.Resource(name).List(ctx, metav1.ListOptions{ResourceVersion: "0", FieldSelector: "metadata.name=-"})
	}
	if r, err = c.find(name); err != nil && asked != nil {
		err = fmt.Errorf("%w; a request for it gave: %v", err, asked)
	}
	return r, err
}

// find takes any version for the empty one.
func (c *Cacher) find(name schema.GroupVersionResource) (*Resource, error) {
	for _, r := range slices.Backward(c.all()) {
		if r.name == name.GroupResource() && (name.Version == "" || name.Version == r.version || !upstream.IsCustom(r.New())) {
			return new(*r), nil
		}
	}
	return nil, fmt.Errorf("resource %q has no storage: it is unknown, not installed yet, or destroyed", name.GroupResource())
}

// EventObject is the object in the ADDED, MODIFIED and DELETED events of a cached resource. It
// belongs to the one who received it. Its name, namespace, UID and resource version cost nothing
// to read; GetObject returns the typed object, as a copy that the caller owns.
type EventObject interface {
	runtime.Object
	runtime.CacheableObject
	metav1.Object
}

// all returns the open resources, oldest first.
func (c *Cacher) all() []*Resource {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.resources)
}

// openArgs is what a registry passes to its decorator, beside the fields of a Resource.
type openArgs struct {
	config     *storagebackend.ConfigForResource
	key        generic.CacheKeyFunc
	reverseKey storage.ReverseKeyFunc
	triggers   storage.IndexerFuncs
	indexers   *cache.Indexers
}

// decorator takes a function that sets the resource's Storage, and returns what closes that.
func decorator(open func(*Resource, openArgs) (func(), error)) generic.StorageDecorator {
	return func(config *storagebackend.ConfigForResource, prefix string, key generic.CacheKeyFunc, reverseKey storage.ReverseKeyFunc,
		newFunc, newListFunc func() runtime.Object, getAttrs storage.AttrFunc, triggers storage.IndexerFuncs, indexers *cache.Indexers,
	) (storage.Interface, factory.DestroyFunc, error) {
		r := &Resource{Prefix: prefix, New: newFunc, NewList: newListFunc, GetAttrs: getAttrs}
		destroy, err := open(r, openArgs{config, key, reverseKey, triggers, indexers})
		return r.Storage, destroy, err
	}
}

func (c *Cacher) open(r *Resource, args openArgs, withCache bool) (destroy func(), err error) {
	if args.config == nil {
		return nil, fmt.Errorf("storage for %s: the storage configuration is missing", r.Prefix)
	}
	r.name = args.config.GroupResource
	if withCache {
		err = checkCacheConfig(r, args.config)
	}
	var source feed.Source
	if err == nil {
		source, err = c.openSource(r, args)
	}
	if err != nil {
		return nil, fmt.Errorf("storage for %s: %w", r.name, err)
	}

	metrics, stop := telemetry.Acquire(r.name, c.budget), func() {}
	lists := newLister(r, source, c.settings, metrics)
	if withCache {
		s := c.newCached(r, args, lists)
		r.Storage, stop = s, s.stop
	} else {
		r.Storage = &uncached{Source: source, lister: lists, refusals: c.refusals, places: quota.New(c.settings.MaxWatchers, r.name.String(), "watchers"), count: c.countOf(r.name)}
	}
	r.version, r.onDemand = versionOf(r, args.config), c.server.chainRuns.Load()

	c.mu.Lock()
	defer c.mu.Unlock()
	for _, other := range c.resources {
		if s, ok := other.Storage.(*cached); ok && withCache && other.name == r.name {
			s.noteSuccessor()
		}
	}
	c.resources = append(c.resources, r)
	return sync.OnceFunc(func() {
		c.mu.Lock()
		c.resources = slices.DeleteFunc(c.resources, func(other *Resource) bool { return other == r })
		c.mu.Unlock()
		stop()
		source.Close()
		metrics.Release()
	}), nil
}

func (c *Cacher) openSource(r *Resource, args openArgs) (feed.Source, error) {
	if c.settings.Backend == nil {
		return etcd3.Open(&c.pool, etcd3.Config{Storage: args.config, ResourcePrefix: r.Prefix, NewFunc: r.New, ReverseKeyFunc: args.reverseKey})
	}
	if args.key == nil || r.New == nil || r.NewList == nil {
		return nil, errors.New("a backend needs cacheKeyFunc, newFunc and newListFunc")
	}
	store, destroy, err := c.settings.Backend(args.config, r.Prefix, args.key, args.reverseKey, r.New, r.NewList, r.GetAttrs, args.triggers, args.indexers)
	if err != nil || store == nil {
		return nil, cmp.Or(err, errors.New("the backend returned no storage"))
	}
	return backend.New(backend.Config{
		Store: store, Destroy: destroy, Prefix: r.keyPrefix(), KeyFunc: args.key, NewFunc: r.New, NewList: r.NewList,
		NamesSuffice: args.reverseKey != nil && utilfeature.DefaultFeatureGate.Enabled(features.WatchFromStorageWithoutPrevKV),
		Timeout:      c.settings.StoreTimeout, Heartbeat: c.settings.Heartbeat, Patience: c.settings.DecodePatience,
	}), nil
}

func (r *Resource) keyPrefix() string { return strings.TrimSuffix(r.Prefix, "/") + "/" }

// checkCacheConfig checks what only a cache needs. Zero history settings mean the defaults.
func checkCacheConfig(r *Resource, config *storagebackend.ConfigForResource) error {
	switch {
	case r.GetAttrs == nil:
		return errors.New("getAttrsFunc is missing")
	case config.EventsHistoryWindow != 0 && config.EventsHistoryWindow < storagebackend.DefaultEventsHistoryWindow:
		return fmt.Errorf("EventsHistoryWindow must be at least %v, got %v", storagebackend.DefaultEventsHistoryWindow, config.EventsHistoryWindow)
	case config.WatchCacheMaxEvents != 0 && config.WatchCacheMaxEvents < upstream.MinHistoryEvents:
		return fmt.Errorf("WatchCacheMaxEvents must be 0 or at least %d, got %d", upstream.MinHistoryEvents, config.WatchCacheMaxEvents)
	}
	return nil
}

// versionOf returns ResourceStatus.Version. Only a custom resource's empty object knows its own.
func versionOf(r *Resource, config *storagebackend.ConfigForResource) string {
	if r.New == nil {
		return ""
	}
	object := r.New()
	if version := object.GetObjectKind().GroupVersionKind().Version; version != "" || config.EncodeVersioner == nil {
		return version
	}
	stored, _ := config.EncodeVersioner.KindForGroupVersionKinds([]schema.GroupVersionKind{{Group: r.name.Group, Version: runtime.APIVersionInternal}})
	return stored.Version
}
