package etcd3

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"go.etcd.io/etcd/api/v3/mvccpb"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/etcd3/metrics"
	"k8s.io/apiserver/pkg/util/flowcontrol"

	"github.com/crowsnest/crowsnest/bookmark"
	"github.com/crowsnest/crowsnest/internal/apiwatch"
)

const watchBuffer = 100

// Watch implements storage.Interface. Each watch is a stream of its own on etcd.
func (s *Store) Watch(ctx context.Context, key string, opts storage.ListOptions) (watch.Interface, error) {
	etcdKey, err := s.etcdKey(key, opts.Recursive)
	if err != nil {
		return nil, err
	}
	after, err := apiwatch.Revision(ctx, opts)
	if err != nil {
		return nil, err
	}
	if opts.WatchWithoutPrevKV && s.reverseKey == nil {
		return nil, apierrors.NewInternalError(errors.New("watchWithoutPrevKV requires a reverseKeyFunc"))
	}
	w := &watcher{
		store:  s,
		opts:   opts,
		result: make(chan watch.Event, watchBuffer),
		follower: follower{
			cluster:  s.cluster,
			line:     s.cluster.revisions.timeline(),
			keys:     rangeOf(etcdKey, opts.Recursive),
			previous: !opts.WatchWithoutPrevKV,
			notify:   opts.ProgressNotify,
		},
	}
	initial := apiwatch.WantsInitialEvents(opts, after)
	if after == 0 && !initial {
		// "From now" is fixed before the call returns, so that the caller's next write is seen.
		if after, err = s.currentRevision(ctx); err != nil {
			return nil, err
		}
	}
	flowcontrol.WatchInitialized(ctx)
	ctx, w.stop = context.WithCancel(ctx)
	s.watches.start(w, func() { w.run(ctx, after, initial) })
	return w, nil
}

// RequestWatchProgress implements storage.Interface, for the watches opened through Watch.
func (s *Store) RequestWatchProgress(context.Context) error {
	for _, w := range s.watches.all() {
		w.follower.requestProgress()
	}
	return nil
}

// watcher turns one follower's events into a client's. Its goroutine ends on Stop, with the
// client's context, or when the store closes.
type watcher struct {
	store    *Store
	opts     storage.ListOptions
	follower follower
	result   chan watch.Event
	stop     context.CancelFunc
}

func (w *watcher) ResultChan() <-chan watch.Event { return w.result }
func (w *watcher) Stop()                          { w.stop() }

func (w *watcher) run(ctx context.Context, after int64, initial bool) {
	defer close(w.result)
	defer w.stop()
	var err error
	if initial {
		after, err = w.sendInitial(ctx, after)
	}
	if err == nil {
		err = w.follower.run(ctx, after, func(events []*mvccpb.Event, revision int64) error { return w.deliver(ctx, events, revision) })
	}
	switch {
	case ctx.Err() != nil:
		return
	case errors.Is(err, ErrCompacted):
		err = apierrors.NewResourceExpired("The resourceVersion for the provided watch is too old.")
	case errors.Is(err, ErrRestored), errors.Is(err, ErrOutOfOrder):
		err = apierrors.NewResourceExpired(err.Error())
	}
	_ = w.send(ctx, apiwatch.ErrorEvent(err))
}

// sendInitial sends what exists now, and returns that revision.
func (w *watcher) sendInitial(ctx context.Context, notOlderThan int64) (int64, error) {
	revision, err := w.store.currentRevision(ctx)
	if err != nil {
		return 0, err
	}
	if revision < notOlderThan {
		return 0, storage.NewTooLargeResourceVersionError(uint64(notOlderThan), uint64(revision), 1)
	}
	c := &cursor{keys: w.follower.keys, revision: revision}
	err = w.store.read(ctx, w.store.cluster.streams, c, 0, func(kvs []*mvccpb.KeyValue) error {
		for _, kv := range kvs {
			obj, err := w.matching(ctx, kv, kv.ModRevision)
			if err == nil && obj != nil {
				err = w.send(ctx, watch.Event{Type: watch.Added, Object: obj})
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
	if err == nil && apiwatch.WantsEndBookmark(w.opts) {
		err = w.send(ctx, bookmark.InitialEventsEnd(w.store.newFunc(), revision))
	}
	return revision, err
}

func (w *watcher) deliver(ctx context.Context, events []*mvccpb.Event, revision int64) error {
	if len(events) == 0 && (w.opts.ProgressNotify || w.opts.Predicate.AllowWatchBookmarks) {
		metrics.RecordEtcdBookmark(w.store.resource)
		return w.send(ctx, bookmark.At(w.store.newFunc(), revision))
	}
	for _, change := range events {
		metrics.RecordEtcdEvent(w.store.resource)
		event, err := w.translate(ctx, change)
		if err == nil && event.Object != nil {
			err = w.send(ctx, event)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// translate returns an event without an object if the client should not see the change.
func (w *watcher) translate(ctx context.Context, change *mvccpb.Event) (watch.Event, error) {
	revision, deleted := change.Kv.ModRevision, change.Type == mvccpb.DELETE
	if deleted && w.opts.WatchWithoutPrevKV {
		obj, err := w.nameOnly(change.Kv)
		return watch.Event{Type: watch.Deleted, Object: obj}, err
	}
	created := !deleted && change.Kv.CreateRevision == revision
	if !created && change.PrevKv == nil && !w.opts.WatchWithoutPrevKV {
		return watch.Event{}, ErrCompacted
	}
	var now runtime.Object
	var err error
	if !deleted {
		now, err = w.matching(ctx, change.Kv, revision)
		switch {
		case err != nil || created:
			return watch.Event{Type: watch.Added, Object: now}, err
		case w.opts.Predicate.Empty():
			return watch.Event{Type: watch.Modified, Object: now}, nil
		}
	}
	before, err := w.matching(ctx, change.PrevKv, revision)
	if corrupt, ok := errors.AsType[*corruptError](err); ok && deleted {
		err = storeReadError(fmt.Sprintf("saw a DELETED event, but object data is corrupt - %v", corrupt))
	}
	switch {
	case now == nil:
		return watch.Event{Type: watch.Deleted, Object: before}, err
	case before == nil:
		return watch.Event{Type: watch.Added, Object: now}, err
	default:
		return watch.Event{Type: watch.Modified, Object: now}, nil
	}
}

// matching returns the object at the given revision, or nil if the selector leaves it out.
func (w *watcher) matching(ctx context.Context, kv *mvccpb.KeyValue, revision int64) (runtime.Object, error) {
	obj, err := w.store.values.load(ctx, string(kv.Key), kv.Value, revision, w.store.newFunc())
	if err != nil {
		return nil, err
	}
	if matches, err := w.opts.Predicate.Matches(obj); err != nil || !matches {
		return nil, err
	}
	return obj, nil
}

func (w *watcher) nameOnly(kv *mvccpb.KeyValue) (runtime.Object, error) {
	name, namespace, err := w.store.reverseKey(strings.TrimPrefix(string(kv.Key), w.store.backendPrefix))
	if err != nil {
		return nil, fmt.Errorf("failed to reverse watch event key %q: %w", kv.Key, err)
	}
	obj := w.store.newFunc()
	object, err := meta.Accessor(obj)
	if err != nil {
		return nil, err
	}
	object.SetName(name)
	object.SetNamespace(namespace)
	return obj, versioner.UpdateObject(obj, uint64(kv.ModRevision))
}

func (w *watcher) send(ctx context.Context, event watch.Event) error {
	select {
	case w.result <- event:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// watchSet owns the goroutines of a store's watches.
type watchSet struct {
	wg sync.WaitGroup

	mu       sync.Mutex // guards the fields below
	watchers map[*watcher]struct{}
	closed   bool
}

func (s *watchSet) start(w *watcher, run func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		w.stop()
		close(w.result)
		return
	}
	if s.watchers == nil {
		s.watchers = map[*watcher]struct{}{}
	}
	s.watchers[w] = struct{}{}
	s.wg.Go(func() {
		run()
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.watchers, w)
	})
}

func (s *watchSet) all() []*watcher {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.watchers))
}

func (s *watchSet) close() {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	for _, w := range s.all() {
		w.stop()
	}
	s.wg.Wait()
}
