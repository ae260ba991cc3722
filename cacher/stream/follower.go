package stream

import (
	"context"
	"errors"
	"math"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	"k8s.io/apiserver/pkg/storage"
)

// healthyAfter is how long a watch has to last for the retry delay to start over.
const healthyAfter = 10 * time.Second

var (
	retryDelays = wait.Backoff{Duration: 50 * time.Millisecond, Factor: 2, Jitter: 0.5, Steps: math.MaxInt, Cap: 4 * time.Second}

	errEnded    = errors.New("the storage ended the watch")
	errDiverged = apierrors.NewResourceExpired("history lacks events that the client has had")
)

// follower keeps a watch of one target open for as long as its stream lasts.
type follower struct {
	target *target
	index  int
	events chan<- event
	// opened gets the result of the first attempt to watch, and is nil after that.
	opened chan<- error

	position position
	// stale is set while the client holds objects that the next snapshot replaces.
	stale bool
}

func (f *follower) run(ctx context.Context) {
	for delays := retryDelays; ; {
		began := time.Now()
		err := f.follow(ctx)
		switch {
		case ctx.Err() != nil:
			return
		// A revision that is too large is from before etcd was restored.
		case apierrors.IsResourceExpired(err), apierrors.IsGone(err), storage.IsTooLargeResourceVersion(err):
			f.stale = f.stale || f.position != position{}
			f.position = position{}
		case !errors.Is(err, errEnded):
			f.send(ctx, watch.Error, responsewriters.ErrorToAPIStatus(err))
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

// follow sends what comes after the position, and returns why it had to stop.
func (f *follower) follow(ctx context.Context) error {
	if f.position != (position{}) {
		return f.resume(ctx)
	}
	err := f.watchList(ctx)
	// This is how the cache refuses a watch-list on an etcd without progress requests.
	if apierrors.IsInternalError(err) && !f.stale && f.position == (position{}) {
		if err = f.list(ctx); err == nil {
			err = f.resume(ctx)
		}
	}
	return err
}

func (f *follower) resume(ctx context.Context) error {
	options := f.options()
	options.ResourceVersion = strconv.FormatInt(f.position.whole(), 10)
	w, err := f.watch(ctx, options)
	if err != nil {
		return err
	}
	defer w.Stop()
	return f.sendChanges(ctx, w)
}

func (f *follower) watchList(ctx context.Context) error {
	options := f.options()
	options.SendInitialEvents, options.ResourceVersionMatch = new(true), metav1.ResourceVersionMatchNotOlderThan
	w, err := f.watch(ctx, options)
	// Nothing is written until every follower has opened its watch, so no event may come before that.
	if f.stale {
		f.stale = false
		f.send(ctx, reset, nil)
	}
	if err != nil {
		return err
	}
	defer w.Stop()
	for {
		e, revision, err := next(ctx, w)
		if err != nil {
			return err
		}
		if e.Type != watch.Bookmark {
			f.sendInitial(ctx, e.Object)
		} else if end, _ := storage.HasInitialEventsEndBookmarkAnnotation(e.Object); end {
			f.sendSynced(ctx, revision)
			return f.sendChanges(ctx, w)
		}
	}
}

func (f *follower) list(ctx context.Context) error {
	list, err := f.target.resource.List(ctx, &internalversion.ListOptions{LabelSelector: f.target.labels, FieldSelector: f.target.fields})
	if err != nil {
		return err
	}
	revision, err := revisionOf(list)
	if err != nil {
		return err
	}
	err = meta.EachListItem(list, func(obj runtime.Object) error {
		// Items may share memory with the cache, and encoding sets their kind.
		f.sendInitial(ctx, obj.DeepCopyObject())
		return ctx.Err()
	})
	if err == nil {
		f.sendSynced(ctx, revision)
	}
	return err
}

// sendChanges relays a watch that starts after the position's last whole revision.
func (f *follower) sendChanges(ctx context.Context, w watch.Interface) error {
	repeats := f.position.events
	for {
		e, revision, err := next(ctx, w)
		switch {
		case err != nil:
			return err
		case e.Type == watch.Bookmark && revision < f.position.revision:
		case repeats > 0 && (e.Type == watch.Bookmark || revision != f.position.revision):
			return errDiverged
		case repeats > 0:
			repeats--
		case e.Type == watch.Bookmark:
			f.position = position{revision: revision}
			f.send(ctx, watch.Bookmark, nil)
		default:
			f.position = f.position.after(revision)
			f.send(ctx, e.Type, e.Object)
		}
	}
}

func (f *follower) sendInitial(ctx context.Context, obj runtime.Object) {
	f.stale = true
	f.send(ctx, watch.Added, obj)
}

func (f *follower) sendSynced(ctx context.Context, revision int64) {
	f.position, f.stale = position{revision: revision}, false
	f.send(ctx, synced, nil)
}

// send drops every event once the stream has ended, so that none can follow one that was dropped.
func (f *follower) send(ctx context.Context, kind watch.EventType, obj runtime.Object) {
	if ctx.Err() != nil {
		return
	}
	select {
	case f.events <- event{index: f.index, kind: kind, object: obj, position: f.position}:
	case <-ctx.Done():
	}
}

func (f *follower) options() *internalversion.ListOptions {
	return &internalversion.ListOptions{LabelSelector: f.target.labels, FieldSelector: f.target.fields, Watch: true, AllowWatchBookmarks: true}
}

func (f *follower) watch(ctx context.Context, options *internalversion.ListOptions) (watch.Interface, error) {
	w, err := f.target.resource.Watch(ctx, options)
	if f.opened != nil {
		f.opened <- err
		f.opened = nil
	}
	return w, err
}

// next returns the next event and its revision, or why there is none.
func next(ctx context.Context, w watch.Interface) (watch.Event, int64, error) {
	select {
	case <-ctx.Done():
		return watch.Event{}, 0, ctx.Err()
	case e, open := <-w.ResultChan():
		if !open {
			return e, 0, errEnded
		}
		if e.Type == watch.Error {
			return e, 0, apierrors.FromObject(e.Object)
		}
		revision, err := revisionOf(e.Object)
		return e, revision, err
	}
}

func revisionOf(obj runtime.Object) (int64, error) {
	header, err := meta.CommonAccessor(obj)
	if err != nil {
		return 0, err
	}
	return strconv.ParseInt(header.GetResourceVersion(), 10, 64)
}
