package subscriber

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/time/rate"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/apiwatch"
)

// tracker keeps a watch open for one subscription. It never resumes one: a watch in the process
// ends only when its history or its storage is gone, and a snapshot is right even after half a revision.
type tracker[T Object] struct {
	source    *Source[T]
	selection Selection
	reporter  reporter[T]

	expiryLog, failureLog rate.Sometimes
}

func (t *tracker[T]) run(ctx context.Context) {
	t.expiryLog.Interval, t.failureLog.Interval = logInterval, logInterval
	apiwatch.Retry(ctx, t.track, t.log)
}

func (t *tracker[T]) log(ctx context.Context, err error) {
	switch logger := klog.FromContext(ctx); {
	case apierrors.IsResourceExpired(err):
		t.expiryLog.Do(func() {
			logger.Info("A subscriber has lost its place in the cache's history and will resynchronize", "cause", err)
		})
	case apierrors.IsTooManyRequests(err), errors.Is(err, storage.ErrStorageNotReady), errors.Is(err, apiwatch.ErrEnded),
		errors.Is(err, errRebound), errors.Is(err, errBehind):
		logger.V(2).Info("A subscriber is waiting for the cache", "cause", err)
	default:
		t.failureLog.Do(func() { logger.Error(err, "A subscriber cannot watch its resource and will keep trying") })
	}
}

// track reports a snapshot and the changes after it, and returns why it had to stop.
func (t *tracker[T]) track(ctx context.Context) error {
	b, err := t.source.resolve()
	if err != nil {
		return err
	}
	// The end of the binding ends the watch, but must not cut a report short.
	watching, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	defer context.AfterFunc(b.lifetime, func() { stop(errRebound) })()
	w, d, err := t.open(watching, b)
	if err != nil {
		return err
	}
	if err := context.Cause(b.lifetime); err != nil {
		return err
	}
	t.reporter.reportDiff(ctx, b.Resource, d)
	for {
		kind, obj, err := next(watching, w)
		if err == nil {
			err = context.Cause(b.lifetime)
		}
		if err != nil {
			return err
		}
		t.reporter.reportEvent(ctx, b.Resource, kind, obj)
	}
}

// open returns how a recent snapshot differs from what the handler knows, and a watch that goes
// on from there until ctx ends.
func (t *tracker[T]) open(ctx context.Context, b *binding) (watch.Interface, *diff[T], error) {
	key, opts, err := t.selection.request(b.Resource)
	if err != nil {
		return nil, nil, err
	}
	// Asking for a consistent snapshot instead could get one from etcd, ahead of what Get and List show.
	if err := b.reach(ctx, t.reporter.latest); err != nil {
		return nil, nil, err
	}
	opts.Predicate.AllowWatchBookmarks = true
	opts.SendInitialEvents, opts.ResourceVersionMatch = new(true), metav1.ResourceVersionMatchNotOlderThan
	w, err := b.Storage.Watch(ctx, key, opts)
	if err != nil {
		return nil, nil, err
	}
	d := newDiff[T](t.reporter.known)
	for {
		kind, obj, err := next(ctx, w)
		switch {
		case err != nil:
			w.Stop()
			return nil, nil, err
		case kind == watch.Added:
			d.add(obj)
		case kind == watch.Bookmark && obj.GetAnnotations()[metav1.InitialEventsAnnotationKey] == "true":
			d.revision = revisionOf(obj.GetResourceVersion())
			return w, d, nil
		}
	}
}

// next returns the next event, or why there is none.
func next(ctx context.Context, w watch.Interface) (watch.EventType, Object, error) {
	event, err := apiwatch.Next(ctx, w)
	if err != nil {
		return "", nil, err
	}
	obj, ok := event.Object.(Object)
	if !ok {
		return "", nil, fmt.Errorf("an event carries a %T, which has no metadata", event.Object)
	}
	return event.Type, obj, nil
}
