package etcd3

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/etcd3/metrics"
	"k8s.io/apiserver/pkg/util/flowcontrol"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/bookmark"
	"github.com/crowsnest/crowsnest/etcd3/internal/conn"
	"github.com/crowsnest/crowsnest/internal/apiwatch"
	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/pause"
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
		watch: conn.Watch{
			Cluster:  s.cluster,
			Timeline: s.cluster.Timeline(),
			Keys:     conn.RangeOf(etcdKey, opts.Recursive),
			Previous: !opts.WatchWithoutPrevKV,
			OnBreak:  s.giveUpWatch,
			// Previous values make a bulk deletion large, and no budget covers a client's watch.
			WholeResponse: math.MaxInt32,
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
	w.client, w.stop = context.WithCancel(ctx)
	go func() { w.finish(w.read(after, initial)) }()
	return w, nil
}

// read lasts no longer than the store. After that the goroutine is the client's, until it has taken
// the last event or left.
func (w *watcher) read(after int64, initial bool) error {
	s := w.store
	if s.reading.Acquire(s.open, 1) != nil {
		return nil
	}
	defer s.reading.Release(1)
	s.watches.Store(w, nil)
	defer s.watches.Delete(w)
	ctx, interrupt := context.WithCancel(w.client)
	defer interrupt()
	defer context.AfterFunc(s.open, interrupt)()
	return w.run(ctx, after, initial)
}

// RequestWatchProgress implements storage.Interface, for the watches opened through Watch.
func (s *Store) RequestWatchProgress(context.Context) error {
	for w := range s.watches.Range {
		w.(*watcher).watch.RequestProgress()
	}
	return nil
}

// giveUpWatch ends a client's watch that has had no stream for the whole timeout. On a 429 an
// informer resumes, perhaps on a replica that can reach etcd.
func (s *Store) giveUpWatch(cause error, down time.Duration) error {
	if down < s.cluster.Timeout {
		return nil
	}
	s.watchLog.Do(func() {
		klog.Background().WithName("crowsnest").Error(cause, "etcd has not confirmed a client's watch; ending it", "resource", s.resource.String())
	})
	return apierrors.NewTooManyRequests(fmt.Sprintf("etcd has not confirmed the watch of %s for %v: %v", s.resource, s.cluster.Timeout, cause), 1)
}

// watcher turns the events of one conn.Watch into a client's.
type watcher struct {
	store  *Store
	opts   storage.ListOptions
	watch  conn.Watch
	result chan watch.Event
	// client ends on Stop, or with the request.
	client context.Context
	stop   context.CancelFunc
	// midway is set while the client has part of the initial events or of a revision.
	midway bool
}

func (w *watcher) ResultChan() <-chan watch.Event { return w.result }
func (w *watcher) Stop()                          { w.stop() }

// run returns the error that the client is owed, if any.
func (w *watcher) run(ctx context.Context, after int64, initial bool) (err error) {
	if initial {
		after, err = w.sendInitial(ctx, after)
	}
	if err == nil {
		w.midway = false
		err = w.watch.Run(ctx, after, func(events []*mvccpb.Event, revision int64) error { return w.deliver(ctx, events, revision) })
	}
	switch {
	case ctx.Err() != nil && w.midway:
		return apierrors.NewResourceExpired("the storage closed in the middle of the initial events or of a revision")
	case ctx.Err() != nil:
		return nil
	case errors.Is(err, feed.ErrCompacted), errors.Is(err, rpctypes.ErrCompacted):
		return apierrors.NewResourceExpired("The resourceVersion for the provided watch is too old.")
	case errors.Is(err, feed.ErrRestored), errors.Is(err, feed.ErrOutOfOrder):
		return apierrors.NewResourceExpired(err.Error())
	}
	return err
}

// finish closes the channel. The error may have to wait for room, but no longer than the client stays.
func (w *watcher) finish(err error) {
	if err != nil && w.client.Err() == nil {
		_ = w.send(w.client, apiwatch.ErrorEvent(err))
	}
	close(w.result)
	w.stop()
}

// sendInitial sends what exists now, and returns that revision.
func (w *watcher) sendInitial(ctx context.Context, notOlderThan int64) (int64, error) {
	revision, err := w.store.currentRevision(ctx)
	if err != nil {
		return 0, err
	}
	if revision < notOlderThan {
		return 0, apiwatch.TooLarge(w.opts.ResourceVersion, revision, 1)
	}
	c := &conn.Cursor{Resource: w.store.resource, Keys: w.watch.Keys, Revision: revision}
	err = w.store.cluster.Read(ctx, w.store.cluster.Streams, c, 0, func(kvs []*mvccpb.KeyValue) error {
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
	for i, change := range events {
		metrics.RecordEtcdEvent(w.store.resource)
		event, err := w.translate(ctx, change)
		if err == nil && event.Object != nil {
			err = w.send(ctx, event)
		}
		if err != nil {
			return err
		}
		if i == len(events)-1 || events[i+1].Kv.ModRevision != change.Kv.ModRevision {
			w.midway = false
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
		return watch.Event{}, feed.ErrCompacted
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
	var obj runtime.Object
	var err error
	if !pause.RetryTransient(ctx, pause.TransientFaultTimeout, func() bool {
		obj, err = pause.Abandon(ctx, func() (runtime.Object, error) {
			return w.store.values.load(ctx, string(kv.Key), kv.Value, revision, w.store.newFunc())
		})
		return err == nil
	}) {
		return nil, cmp.Or(err, ctx.Err())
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
		w.midway = event.Type != watch.Bookmark
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
