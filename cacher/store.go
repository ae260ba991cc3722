package cacher

import (
	"cmp"
	"context"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/internal/share"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/watchcache"
)

// statsPatience is how long Stats waits for the fill. It is first polled right after
// construction, and an answer without sizes would misprice lists until the next poll.
const statsPatience = 30 * time.Second

// store is the cached storage.Interface of one resource. What it does not override goes straight to etcd.
type store struct {
	storage.Interface
	etcd    *etcd3.Store
	cacher  *Cacher
	metrics *telemetry.Resource
	shared  *share.Resource // nil without sharing

	resourcePrefix string // as the registry gave it
	cacheConfig    watchcache.Config
	// transformed is set if values pass through a transformer, whose keys can go away.
	transformed bool
	declared    declaredIndexes

	// custom is set for a custom resource, and replaced once another store takes this one's place (custom.go).
	custom            bool
	wasRead, replaced atomic.Bool

	state    atomic.Pointer[state]
	rebuilds atomic.Int64
	scans    atomic.Int64 // that fall back to etcd
	close    func()
}

// declaredIndexes names the indexes that a registry asked for, as storage.FieldIndex and
// storage.LabelIndex do. Its functions are not needed, as entries carry their labels and fields.
type declaredIndexes struct{ forLists, forWatches []string }

func declare(triggers storage.IndexerFuncs, indexers *cache.Indexers) (d declaredIndexes) {
	if indexers != nil {
		d.forLists = slices.Collect(maps.Keys(*indexers))
	}
	for field := range triggers {
		d.forWatches = append(d.forWatches, storage.FieldIndex(field))
	}
	return d
}

func startStore(c *Cacher, r *Resource, etcd *etcd3.Store, config *storagebackend.ConfigForResource, declared declaredIndexes) *store {
	s := &store{
		Interface:      etcd,
		etcd:           etcd,
		cacher:         c,
		metrics:        telemetry.Acquire(r.name),
		resourcePrefix: r.Prefix,
		custom:         isCustom(r.New()),
		transformed:    config.Transformer != nil,
		declared:       declared,
		cacheConfig: watchcache.Config{
			Resource:         r.name,
			Prefix:           strings.TrimSuffix(r.Prefix, "/") + "/",
			NewFunc:          r.New,
			GetAttrs:         r.GetAttrs,
			Unpacked:         c.settings.Unpacked,
			Confidential:     r.name == schema.GroupResource{Resource: "secrets"},
			ReadError:        etcd.ReadError,
			Budget:           c.budget.Budget,
			HistoryWindow:    cmp.Or(c.settings.HistoryWindow, config.EventsHistoryWindow, storagebackend.DefaultEventsHistoryWindow),
			HistoryMinEvents: c.settings.HistoryMinEvents,
			HistoryMaxEvents: cmp.Or(c.settings.HistoryMaxEvents, config.WatchCacheMaxEvents, defaultHistoryEvents),
			BookmarkInterval: c.settings.BookmarkInterval,
			MaxWatchers:      c.settings.MaxWatchers,
			Indexes:          slices.Concat(declared.forLists, declared.forWatches),
		},
	}
	if s.custom {
		s.cacheConfig.BookmarkDelay = c.customBookmarkDelay()
	}
	c.markReplaced(r.name)
	s.shared = c.installation.resource(r.New(), s.metrics)
	s.state.Store(&state{cause: errFilling, since: time.Now(), superseded: make(chan struct{})})

	logger := klog.Background().WithName("crowsnest").WithValues("resource", r.name.String())
	ctx, cancel := context.WithCancel(klog.NewContext(context.Background(), logger))
	var wg sync.WaitGroup
	wg.Go(func() { s.run(ctx) })
	s.close = func() {
		cancel()
		wg.Wait()
		etcd.Close()
		s.metrics.Release()
	}
	return s
}

// Stats implements storage.Interface.
func (s *store) Stats(ctx context.Context) (storage.Stats, error) {
	session, err := s.await(ctx, statsPatience)
	if err != nil {
		return storage.Stats{}, err
	}
	entries, bytes := session.cache.Snapshot().Size()
	return storage.Stats{ObjectCount: int64(entries), EstimatedAverageObjectSizeBytes: bytes / int64(max(entries, 1))}, nil
}

// EnableResourceSizeEstimation implements storage.Interface. A cache always knows its sizes.
func (s *store) EnableResourceSizeEstimation(storage.KeysFunc) error { return nil }

// RequestWatchProgress implements storage.Interface.
func (s *store) RequestWatchProgress(context.Context) error {
	if session := s.session(); session != nil {
		session.feed.RequestProgress(math.MaxInt64)
	}
	return nil
}
