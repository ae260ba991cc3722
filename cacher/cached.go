package cacher

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	utilfeature "k8s.io/apiserver/pkg/util/feature"

	"github.com/crowsnest/crowsnest/cacher/internal/route"
	"github.com/crowsnest/crowsnest/cacher/internal/session"
	"github.com/crowsnest/crowsnest/internal/apiwatch"
	"github.com/crowsnest/crowsnest/internal/clients"
	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/upstream"
	"github.com/crowsnest/crowsnest/watchcache"
)

// statsPatience is how long Stats waits for the fill. It is first polled right after
// construction, and an answer without sizes would misprice lists until the next poll.
const statsPatience = 30 * time.Second

// cached is the storage.Interface of a resource with a cache. What it does not declare goes straight
// to the store.
type cached struct {
	feed.Source
	*lister
	sessions *session.Runner

	fallbacks *fallbacks
	refusals  *clients.RefusalLog
	server    *server

	resourcePrefix string // as the registry gave it
	transformed    bool
	// listIndexes names the indexes that the registry declared for lists.
	listIndexes []string

	wasRead, replaced atomic.Bool
}

// newCached starts the first fill.
//
// A server replaces a custom resource's storage when its definition changes. The same values may then
// decode to other objects, with new defaults or pruned fields, and no event says so. An informer
// lists again only if the revision that it resumes from is older than the new storage's fill. So a
// custom resource has no backfill, and its bookmarks trail the store for as long as the old storage lives.
func (c *Cacher) newCached(r *Resource, args openArgs, lists *lister) *cached {
	tuning, source, metrics := c.settings, lists.source, lists.metrics
	s := &cached{
		Source: source, lister: lists, fallbacks: c.fallbacks, refusals: c.refusals, server: c.server,
		resourcePrefix: r.Prefix, transformed: args.config.Transformer != nil,
	}
	// The registry's functions are not needed, as entries carry their labels and fields.
	if args.indexers != nil {
		s.listIndexes = slices.Collect(maps.Keys(*args.indexers))
	}
	config := watchcache.Config{
		ObjectConfig: lists.objects,
		WatchOptions: watchcache.WatchOptions{Prefix: r.keyPrefix(), ReadError: source.ReadError, MaxWatchers: tuning.MaxWatchers, BookmarkInterval: tuning.BookmarkInterval},
		History: watchcache.HistoryLimits{
			Window:    cmp.Or(tuning.HistoryWindow, args.config.EventsHistoryWindow, storagebackend.DefaultEventsHistoryWindow),
			MinEvents: tuning.HistoryMinEvents,
			MaxEvents: cmp.Or(tuning.HistoryMaxEvents, args.config.WatchCacheMaxEvents, upstream.DefaultHistoryEvents),
		},
		Indexes: slices.Clone(s.listIndexes), Budget: c.budget, EncodedIdle: tuning.EncodedIdle, Metrics: metrics,
	}
	for field := range args.triggers {
		config.Indexes = append(config.Indexes, storage.FieldIndex(field))
	}
	if upstream.IsCustom(r.New()) {
		tuning.BackfillRevisions, config.BookmarkDelay = 0, upstream.ReplacedStorageLifetime(time.Duration(c.server.requestTimeout.Load()))
	}
	s.sessions = session.NewRunner(session.Config{Source: source, Cache: config, Settings: tuning})
	if tuning.Backend != nil && utilfeature.DefaultFeatureGate.Enabled(features.SizeBasedListCostEstimate) {
		_ = source.EnableResourceSizeEstimation(s.keys) // A store that cannot estimates no sizes.
	}
	s.sessions.Start()
	return s
}

// noteRead is for lists and watches, whose revisions clients resume from.
func (s *cached) noteRead(ctx context.Context) {
	if s.server.checkFiltered(ctx); !s.wasRead.Load() {
		s.wasRead.Store(true)
	}
}

// noteSuccessor is for when another storage of the same name is opened. That replaces only one that has
// been read, since the versions of a resource are all opened before that.
func (s *cached) noteSuccessor() { s.replaced.Store(s.wasRead.Load()) }

// stop ends with 410 the watches of a replaced storage that have bookmarks, as an informer's does, since an
// event may have carried it past the change. The API server's own tests demand that the others close
// without an error.
func (s *cached) stop() {
	var cause error
	if s.replaced.Load() {
		cause = apiwatch.IfBookmarked{Err: apierrors.NewResourceExpired(fmt.Sprintf("the storage of %s was replaced, and its objects may read differently now", s.metrics))}
	}
	s.sessions.Stop(cause)
}

// ReadinessCheck implements storage.Interface. A cache is ready while it is filled and the store has
// confirmed its watch.
func (s *cached) ReadinessCheck() error {
	if session := s.sessions.Current(); session == nil || !session.Intact() {
		return storage.ErrStorageNotReady
	}
	return nil
}

// Stats implements storage.Interface. A backend is asked first, as only it knows the stored sizes.
func (s *cached) Stats(ctx context.Context) (storage.Stats, error) {
	if s.sessions.Settings.Backend != nil {
		if stats, err := s.Source.Stats(ctx); err == nil && stats.ObjectCount > 0 {
			return stats, nil
		}
	}
	session, err := s.sessions.Await(ctx, statsPatience)
	if err != nil {
		return storage.Stats{}, err
	}
	size := session.Cache.Snapshot().Size()
	return storage.Stats{ObjectCount: int64(size.Entries), EstimatedAverageObjectSizeBytes: size.StoredBytes / int64(max(size.Entries, 1))}, nil
}

// keys is a storage.KeysFunc. It makes do with a cache that is behind.
func (s *cached) keys(ctx context.Context) (keys []string, err error) {
	session, err := s.sessions.Await(ctx, statsPatience)
	if err != nil {
		return nil, err
	}
	if session.HasProgress() {
		_, _ = session.Snapshot(ctx, route.Read{Consistency: route.Linearizable})
	}
	for e := range session.Cache.Snapshot().All() {
		keys = append(keys, e.Key())
	}
	return keys, nil
}

// EnableResourceSizeEstimation implements storage.Interface. A cache always knows its sizes.
func (s *cached) EnableResourceSizeEstimation(storage.KeysFunc) error { return nil }

// RequestWatchProgress implements storage.Interface.
func (s *cached) RequestWatchProgress(context.Context) error {
	if session := s.sessions.Current(); session != nil {
		session.RequestProgress()
	}
	return nil
}
