package cacher

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/storage"
	stock "k8s.io/apiserver/pkg/storage/cacher/metrics"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/internal/pause"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/watchcache"
)

const (
	minRebuildDelay = 100 * time.Millisecond
	maxRebuildDelay = 20 * time.Second
	// stableSession is how long a session must last for the next rebuild to start without delay.
	stableSession = time.Minute
	maxRetryAfter = 30
	// statsPatience is how long Stats waits for the fill. It is first polled right after
	// construction, and an answer without sizes would misprice lists until the next poll.
	statsPatience = 30 * time.Second
)

var (
	errFilling   = errors.New("it is being filled")
	errDestroyed = errors.New("its storage was destroyed")
)

// store is the cached storage.Interface of one resource. What it does not override goes straight to etcd.
type store struct {
	storage.Interface
	etcd    *etcd3.Store
	cacher  *Cacher
	metrics *telemetry.Resource

	resourcePrefix string // as the registry gave it
	cacheConfig    watchcache.Config
	// transformed is set if values pass through a transformer, whose keys can go away.
	transformed bool
	// declared are the indexes that the registry asked for.
	declared cache.Indexers

	state    atomic.Pointer[state]
	rebuilds atomic.Int64
	close    func()
}

// state says what serves a store. Only the store's goroutine replaces it.
type state struct {
	session *session // nil while there is none
	cause   error    // why there is none
	since   time.Time
	// filledOnce is set from the first session on.
	filledOnce bool
	replaced   chan struct{}
}

func startStore(c *Cacher, r *Resource, etcd *etcd3.Store, config *storagebackend.ConfigForResource, indexers *cache.Indexers) *store {
	s := &store{
		Interface:      etcd,
		etcd:           etcd,
		cacher:         c,
		metrics:        telemetry.Acquire(r.name),
		resourcePrefix: r.Prefix,
		transformed:    config.Transformer != nil,
		cacheConfig: watchcache.Config{
			Resource:         r.name,
			Prefix:           strings.TrimSuffix(r.Prefix, "/") + "/",
			NewFunc:          r.New,
			GetAttrs:         r.GetAttrs,
			ReadError:        etcd.ReadError,
			Budget:           c.budget,
			HistoryWindow:    cmp.Or(c.settings.HistoryWindow, config.EventsHistoryWindow, storagebackend.DefaultEventsHistoryWindow),
			HistoryMinEvents: c.settings.HistoryMinEvents,
			HistoryMaxEvents: cmp.Or(c.settings.HistoryMaxEvents, config.WatchCacheMaxEvents, defaultHistoryEvents),
			BookmarkInterval: c.settings.BookmarkInterval,
			MaxWatchers:      c.settings.MaxWatchers,
		},
	}
	if indexers != nil {
		s.declared = *indexers
	}
	s.state.Store(&state{cause: errFilling, since: time.Now(), replaced: make(chan struct{})})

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

// run keeps a session going until ctx ends.
func (s *store) run(ctx context.Context) {
	retry := pause.Backoff{Min: minRebuildDelay, Max: maxRebuildDelay}
	for {
		started := time.Now()
		filled, err := s.serve(ctx)
		if ctx.Err() != nil {
			return
		}
		if filled {
			s.rebuilds.Add(1)
			s.metrics.Rebuilt(rebuildCause(err))
			klog.FromContext(ctx).Error(err, "Ended all watches; rebuilding the cache", "cause", rebuildCause(err))
		} else {
			stock.WatchCacheInitializationErrors.WithLabelValues(s.metrics.Group, s.metrics.Resource).Inc()
			klog.FromContext(ctx).Error(err, "Could not fill the cache; retrying")
		}
		if filled && time.Since(started) > stableSession {
			retry.Reset()
		}
		if !retry.Wait(ctx) {
			s.setState(nil, errDestroyed)
			return
		}
	}
}

// serve runs one session from start to end.
func (s *store) serve(ctx context.Context) (filled bool, err error) {
	started := time.Now()
	session := newSession(ctx, s)
	if err = session.fill(); err == nil {
		filled = true
		// After a rebuild, revisions from before may belong to another history, or hide a lost event.
		session.startUpkeep(!s.state.Load().filledOnce)
		s.setState(session, nil)
		stock.WatchCacheInitializations.WithLabelValues(s.metrics.Group, s.metrics.Resource).Inc()
		stock.WatchCacheInitializationDuration.WithLabelValues(s.metrics.Group, s.metrics.Resource).Observe(time.Since(started).Seconds())
		klog.FromContext(ctx).V(2).Info("Filled the cache", "revision", session.cache.Snapshot().Revision(), "duration", time.Since(started))
		err = session.follow()
	}
	if ctx.Err() != nil {
		s.setState(nil, errDestroyed)
		session.close(nil)
	} else {
		s.setState(nil, err)
		session.close(apierrors.NewResourceExpired(fmt.Sprintf("the cache of %s is being rebuilt: %v", s.cacheConfig.Resource, err)))
	}
	return filled, err
}

func rebuildCause(err error) telemetry.RebuildCause {
	switch {
	case errors.Is(err, etcd3.ErrRestored):
		return telemetry.Restored
	case errors.Is(err, etcd3.ErrCompacted):
		return telemetry.Compacted
	case errors.Is(err, etcd3.ErrOutOfOrder):
		return telemetry.OutOfOrder
	case errors.Is(err, watchcache.ErrDiverged):
		return telemetry.Diverged
	default:
		return telemetry.OtherCause
	}
}

func (s *store) setState(session *session, cause error) {
	old := s.state.Load()
	next := &state{session: session, cause: cause, since: old.since, filledOnce: old.filledOnce || session != nil, replaced: make(chan struct{})}
	switch {
	case session != nil:
		next.since = time.Now()
		s.metrics.Ready.Add(1)
	case old.session != nil:
		next.since = time.Now()
		s.metrics.Ready.Add(-1)
	}
	s.state.Store(next)
	close(old.replaced)
}

// serving returns the state's session, unless it is known to hold what a restore has undone.
func (st *state) serving() *session {
	if st.session == nil || st.session.feed.Restored() != nil {
		return nil
	}
	return st.session
}

// session returns the session that serves requests, or nil.
func (s *store) session() *session { return s.state.Load().serving() }

// await gives a fill until patience after it became necessary, and then returns 429.
func (s *store) await(ctx context.Context, patience time.Duration) (*session, error) {
	for {
		st := s.state.Load()
		if session := st.serving(); session != nil {
			return session, nil
		}
		cause, waited := st.cause, time.Since(st.since)
		if st.session != nil {
			cause, waited = st.session.feed.Restored(), 0
		}
		if waited >= patience || errors.Is(cause, errDestroyed) {
			s.metrics.Refused("not_ready")
			message := fmt.Sprintf("the cache of %s is not ready: %v", s.cacheConfig.Resource, cause)
			return nil, apierrors.NewTooManyRequests(message, min(1+int(waited.Seconds())/4, maxRetryAfter))
		}
		select {
		case <-st.replaced:
		case <-time.After(patience - waited):
			patience = 0
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// ReadinessCheck implements storage.Interface.
func (s *store) ReadinessCheck() error {
	if s.session() == nil {
		return storage.ErrStorageNotReady
	}
	return nil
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
