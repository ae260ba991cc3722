package subscriber

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"golang.org/x/time/rate"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/cacher"
)

// healthyAfter is how long a watch has to last for the retry delay to start over.
const healthyAfter = 10 * time.Second

var (
	retryDelays = wait.Backoff{Duration: 50 * time.Millisecond, Factor: 2, Jitter: 0.5, Steps: math.MaxInt, Cap: 4 * time.Second}
	errEnded    = errors.New("the storage ended the watch")
)

// follower keeps a watch open for one subscription. It never resumes one: a watch in the process
// ends only when its history or its storage is gone, and a snapshot is right even after half a revision.
type follower[T Object] struct {
	source    *Source[T]
	selection Selection
	reporter  reporter[T]
}

func (f *follower[T]) run(ctx context.Context) {
	logger, delays := klog.FromContext(ctx), retryDelays
	expiries, failures := rate.Sometimes{Interval: logInterval}, rate.Sometimes{Interval: logInterval}
	for {
		began := time.Now()
		err := f.follow(ctx)
		switch {
		case ctx.Err() != nil:
			return
		case apierrors.IsResourceExpired(err):
			expiries.Do(func() {
				logger.Info("A subscriber has lost its place in the cache's history and will resynchronize", "cause", err)
			})
		case apierrors.IsTooManyRequests(err), errors.Is(err, storage.ErrStorageNotReady), errors.Is(err, errEnded):
			logger.V(2).Info("A subscriber is waiting for the cache", "cause", err)
		default:
			failures.Do(func() { logger.Error(err, "A subscriber cannot watch its resource and will keep trying") })
		}
		if time.Since(began) > healthyAfter {
			delays = retryDelays
		}
		select {
		case <-time.After(delays.Step()):
		case <-ctx.Done():
			return
		}
	}
}

// follow reports a snapshot and the changes after it, and returns why it had to stop.
func (f *follower[T]) follow(ctx context.Context) error {
	// This context ends the watches.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	r, err := f.source.resolve()
	if err != nil {
		return err
	}
	key, opts, err := f.selection.request(r)
	if err != nil {
		return err
	}
	if err := awaitFresh(ctx, r); err != nil {
		return err
	}
	opts.Predicate.AllowWatchBookmarks = true
	w, s, err := f.watchList(ctx, r, key, opts)
	if apierrors.IsInternalError(err) {
		// This is how the cache refuses a watch-list on an etcd without progress requests.
		w, s, err = f.listThenWatch(ctx, r, key, opts)
	}
	if err != nil {
		return err
	}
	f.reporter.reportSnapshot(ctx, r, s)
	for {
		kind, obj, err := next(ctx, w)
		if err != nil {
			return err
		}
		f.reporter.reportEvent(ctx, r, kind, obj)
	}
}

// awaitFresh lets the cache catch up with etcd, by a consistent read of one arbitrary key. Asking
// for a consistent snapshot instead could get one from etcd, ahead of what Get and List show.
func awaitFresh(ctx context.Context, r *cacher.Resource) error {
	// While the cache fills, etcd would answer in its place.
	if err := r.Storage.ReadinessCheck(); err != nil {
		return err
	}
	key, err := objectKey(r, "", "-")
	if err != nil {
		return err
	}
	return r.Storage.GetList(ctx, key, storage.ListOptions{Predicate: storage.Everything}, r.NewList())
}

func (f *follower[T]) watchList(ctx context.Context, r *cacher.Resource, key string, opts storage.ListOptions) (watch.Interface, *snapshot, error) {
	opts.SendInitialEvents, opts.ResourceVersionMatch = new(true), metav1.ResourceVersionMatchNotOlderThan
	w, err := r.Storage.Watch(ctx, key, opts)
	if err != nil {
		return nil, nil, err
	}
	s := newSnapshot(f.reporter.known)
	for {
		kind, obj, err := next(ctx, w)
		switch {
		case err != nil:
			w.Stop()
			return nil, nil, err
		case kind == watch.Added:
			s.add(obj)
		case kind == watch.Bookmark && obj.GetAnnotations()[metav1.InitialEventsAnnotationKey] == "true":
			s.revision = revisionOf(obj.GetResourceVersion())
			return w, s, nil
		}
	}
}

func (f *follower[T]) listThenWatch(ctx context.Context, r *cacher.Resource, key string, opts storage.ListOptions) (watch.Interface, *snapshot, error) {
	items, resourceVersion, err := list[T](ctx, r, key, opts)
	if err != nil {
		return nil, nil, err
	}
	s := newSnapshot(f.reporter.known)
	s.revision = revisionOf(resourceVersion)
	for _, item := range items {
		s.add(item)
	}
	opts.ResourceVersion = resourceVersion
	w, err := r.Storage.Watch(ctx, key, opts)
	return w, s, err
}

// next returns the next event, or why there is none.
func next(ctx context.Context, w watch.Interface) (watch.EventType, Object, error) {
	select {
	case <-ctx.Done():
		return "", nil, ctx.Err()
	case event, open := <-w.ResultChan():
		if !open {
			return "", nil, errEnded
		}
		if event.Type == watch.Error {
			return "", nil, apierrors.FromObject(event.Object)
		}
		obj, ok := event.Object.(Object)
		if !ok {
			return "", nil, fmt.Errorf("an event carries a %T, which has no metadata", event.Object)
		}
		return event.Type, obj, nil
	}
}
