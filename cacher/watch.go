package cacher

import (
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/util/flowcontrol"

	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/internal/apiwatch"
	"github.com/crowsnest/crowsnest/internal/pause"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/watchcache"
)

// errNoWatchList reaches the client as a 500, on which an informer falls back to list-then-watch.
var errNoWatchList = fmt.Errorf("watch-list needs the storage feature %s, which this etcd lacks", storage.RequestWatchProgress)

// Watch implements storage.Interface. Bad requests and 429s are returned, so that they get their
// HTTP status and Retry-After. Any other failure is the watch's one and only event.
func (s *store) Watch(ctx context.Context, key string, opts storage.ListOptions) (watch.Interface, error) {
	key, err := storage.PrepareKey(s.resourcePrefix, key, opts.Recursive)
	if err != nil {
		return nil, err
	}
	if !s.holds(key) {
		return s.etcd.Watch(ctx, key, opts)
	}
	revision, err := apiwatch.Revision(ctx, opts)
	if err != nil {
		return nil, err
	}
	selector, err := watchcache.NewSelector(key, opts.Recursive, opts.Predicate)
	if err != nil {
		return nil, err
	}
	request := watchcache.WatchRequest{
		Selector:    selector,
		After:       revision,
		Initial:     apiwatch.WantsInitialEvents(opts, revision),
		EndBookmark: apiwatch.WantsEndBookmark(opts),
		Bookmarks:   opts.Predicate.AllowWatchBookmarks,
		// Until this is called, the watch holds its seats in priority and fairness.
		OnStarted: func() { flowcontrol.WatchInitialized(ctx) },
	}
	w, err := s.watch(ctx, key, opts, request)
	switch {
	case err == nil:
		return w, nil
	case ctx.Err() != nil:
		return apiwatch.Closed(), nil
	case apierrors.IsTooManyRequests(err), apierrors.IsBadRequest(err):
		return nil, err
	default:
		flowcontrol.WatchInitialized(ctx)
		return apiwatch.Failed(err), nil
	}
}

func (s *store) watch(ctx context.Context, key string, opts storage.ListOptions, request watchcache.WatchRequest) (*watchcache.Watcher, error) {
	startCtx, end := telemetry.Trace(ctx, "cacher.Watch", s.cacheConfig.Resource, key)
	defer end()
	session, err := s.await(startCtx, s.cacher.settings.ReadyGrace)
	if err != nil {
		return nil, err
	}
	switch {
	case request.Initial:
		err = session.prepareInitial(startCtx, key, opts, &request)
	case opts.ResourceVersion == "":
		request.After, err = session.currentRevision(startCtx)
	case request.After == 0:
		request.After = session.cache.Snapshot().Revision()
	default:
		session.reachBack(startCtx, request.After)
	}
	// A session that is ending must not turn a client that could resume into one that has to list.
	if errors.Is(err, errLagging) || session.ctx.Err() != nil {
		s.metrics.Refused("not_ready")
		return nil, apierrors.NewTooManyRequests(fmt.Sprintf("the cache of %s is being rebuilt or shut down", s.cacheConfig.Resource), 1)
	}
	if err != nil {
		return nil, err
	}
	w, err := session.cache.Watch(ctx, request)
	if err == nil && !request.Initial && request.After > session.cache.Snapshot().Revision() {
		go session.failIfFuture(w, request.After)
	}
	return w, err
}

// prepareInitial returns once the cache has the initial events, or the request carries them.
func (s *session) prepareInitial(ctx context.Context, key string, opts storage.ListOptions, request *watchcache.WatchRequest) error {
	if request.EndBookmark && !s.feed.HasProgress() {
		return errNoWatchList
	}
	r, err := readOf(ctx, opts.ResourceVersion)
	if err != nil {
		return err
	}
	s.cache.Index(request.Selector)
	fromEtcd := func() error { return s.scanInitial(ctx, etcd3.Scan{Key: key, Recursive: opts.Recursive}, request) }
	if route(r, s.store.condition(s)) == toEtcd {
		return fromEtcd()
	}
	switch _, err = s.snapshot(ctx, r); {
	case !errors.Is(err, errLagging):
		return err
	case opts.Recursive:
		return s.store.fallBack(fromEtcd)
	default:
		return fromEtcd()
	}
}

// scanInitial takes the initial events from etcd. The changes after them still come from the
// cache, when it gets there, so that no client keeps a watch open on etcd.
func (s *session) scanInitial(ctx context.Context, scan etcd3.Scan, request *watchcache.WatchRequest) (err error) {
	if scan.Revision, err = s.currentRevision(ctx); err != nil {
		return err
	}
	if scan.Revision < request.After {
		return storage.NewTooLargeResourceVersionError(uint64(request.After), uint64(scan.Revision), 1)
	}
	request.After, request.Entries = scan.Revision, []*watchcache.Entry{}
	return s.store.etcd.Scan(ctx, scan, func(records []etcd3.Record) error {
		entries, err := s.decodeMissing(ctx, records)
		request.Entries = append(request.Entries, entries...)
		return err
	})
}

// failIfFuture ends a watch from a revision that etcd has not reached after the freshness timeout.
// Such a client has outlived a restore, and would otherwise skip changes in silence. It returns
// when that is settled or the watch has ended.
func (s *session) failIfFuture(w *watchcache.Watcher, revision int64) {
	ctx := wait.ContextForChannel(w.Done())
	retry := pause.Backoff{Min: minRebuildDelay, Max: time.Second}
	for {
		_, err := s.snapshot(ctx, read{consistency: notOlderThan, revision: revision})
		if storage.IsTooLargeResourceVersion(err) {
			w.Fail(err)
			return
		}
		if err == nil || errors.Is(err, errLagging) || !retry.Wait(ctx) {
			return
		}
	}
}
