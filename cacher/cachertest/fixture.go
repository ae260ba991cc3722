package cachertest

import (
	"context"
	"errors"
	"fmt"
	"math"
	"path"
	"slices"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2/ktesting"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/internal/settings"
)

var errEnded = errors.New("the test that called cachertest.New has ended")

// Fixture is an etcd, and the cached stores that are opened on it. It is safe for concurrent use.
type Fixture struct {
	cacher  *cacher.Cacher
	codec   runtime.Codec
	etcd    *etcd
	watches watches

	// mu guards the fields below. It is held throughout a control, so that no store comes or goes meanwhile.
	mu      sync.Mutex
	stores  []*store
	lagging map[string]bool // by store.keys
	ended   bool
}

var _ generic.RESTOptionsGetter = (*Fixture)(nil)

// store is one that a registry has opened.
type store struct {
	storage.Interface
	name schema.GroupResource
	// keys starts all its keys in etcd.
	keys    string
	destroy func()
}

// New starts an empty etcd, which lasts until the end of the test. codec is the one that objects are stored with.
func New(t testing.TB, codec runtime.Codec, opts ...cacher.Option) *Fixture {
	t.Helper()
	if codec == nil {
		t.Fatal("cachertest.New: the codec is nil: pass the one that objects are stored with, such as codecs.LegacyCodec(version)")
	}
	var hasBackend bool
	c, err := cacher.New(append(slices.Clip(opts), func(s *settings.Settings) {
		hasBackend = s.Backend != nil
		s.FreshnessTimeout, s.ReadyGrace, s.MaxRebuildDelay = 500*time.Millisecond, patience, 10*time.Millisecond
		s.Logger = new(ktesting.NewLogger(t, ktesting.NewConfig(ktesting.Verbosity(0))))
	})...)
	if err != nil {
		t.Fatalf("cachertest.New: %v", err)
	}
	if hasBackend {
		t.Fatal("cachertest.New: cacher.WithBackend cannot be used, as the controls act on etcd")
	}
	f := &Fixture{cacher: c, codec: codec, lagging: map[string]bool{}}
	if f.etcd, err = startEtcd(t.TempDir(), f.watches.intercept); err != nil {
		t.Fatalf("cachertest.New: starting etcd: %v", err)
	}
	t.Cleanup(f.end)
	return f
}

func (f *Fixture) end() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, s := range f.stores {
		s.destroy()
	}
	f.stores, f.ended = nil, true
	f.etcd.stop()
}

// Cacher returns what informers and subscribers are made from. It has the stores that were opened through f.
func (f *Fixture) Cacher() *cacher.Cacher { return f.cacher }

// GetRESTOptions implements generic.RESTOptionsGetter. Each call returns options of its own, which may be edited.
func (f *Fixture) GetRESTOptions(resource schema.GroupResource, example runtime.Object) (generic.RESTOptions, error) {
	config := storagebackend.NewDefaultConfig("/registry", f.codec)
	config.Transport.ServerList = []string{f.etcd.endpoint}
	// With 0, the caches would not follow the compactions of others either.
	config.CompactionInterval = math.MaxInt64
	options, err := f.cacher.Wrap(generic.RESTOptions{
		StorageConfig:           config.ForResource(resource),
		ResourcePrefix:          path.Join("/", resource.Group, resource.Resource),
		EnableGarbageCollection: true,
		DeleteCollectionWorkers: 1,
	}).GetRESTOptions(resource, example)
	options.Decorator = f.tracking(options.Decorator)
	return options, err
}

// tracking returns a decorator whose stores are ready, and known to the controls.
func (f *Fixture) tracking(open generic.StorageDecorator) generic.StorageDecorator {
	return func(config *storagebackend.ConfigForResource, prefix string, key generic.CacheKeyFunc, reverseKey storage.ReverseKeyFunc,
		newFunc, newListFunc func() runtime.Object, getAttrs storage.AttrFunc, triggers storage.IndexerFuncs, indexers *cache.Indexers,
	) (storage.Interface, factory.DestroyFunc, error) {
		f.mu.Lock()
		defer f.mu.Unlock()
		if f.ended {
			return nil, nil, errEnded
		}
		if config != nil && !slices.Equal(config.Transport.ServerList, []string{f.etcd.endpoint}) {
			return nil, nil, fmt.Errorf("cachertest: the options of %s name another etcd than the fixture's: keep their Transport", config.GroupResource)
		}
		opened, destroy, err := open(config, prefix, key, reverseKey, newFunc, newListFunc, getAttrs, triggers, indexers)
		if err != nil {
			return nil, nil, err
		}
		s := &store{Interface: opened, name: config.GroupResource, keys: path.Join("/", config.Prefix, prefix) + "/", destroy: destroy}
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		if err := f.awaitReady(ctx, []*store{s}); err != nil {
			destroy()
			return nil, nil, fmt.Errorf("cachertest: %w", err)
		}
		f.stores = append(f.stores, s)
		return opened, func() { f.forget(s) }, nil
	}
}

func (f *Fixture) forget(s *store) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.stores = slices.DeleteFunc(f.stores, func(other *store) bool { return other == s })
	s.destroy()
}
