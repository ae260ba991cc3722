package stream

import (
	"context"
	"errors"
	"strconv"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/internal/apiwatch"
)

var (
	errDiverged        = apierrors.NewResourceExpired("history lacks events that the client has had")
	errDigestUnchecked = apierrors.NewResourceExpired("no cache has checked the client's position")
)

// forwarder keeps a watch of one target open for as long as its stream lasts.
type forwarder struct {
	target *target
	index  int
	events chan<- event
	// opened gets the result of the first attempt to watch, and is nil after that.
	opened chan<- error

	cursor cursor
	// digestAt is from the cache behind the last watch, and nil if there was none.
	digestAt func(revision int64) (uint64, bool)
	// stale is set while the client holds objects that the next snapshot replaces.
	stale bool
}

func (r *forwarder) run(ctx context.Context) { apiwatch.Retry(ctx, r.sendAll, r.failed) }

// sendAll sends what comes after the cursor, and returns why it had to stop.
func (r *forwarder) sendAll(ctx context.Context) error {
	if r.cursor != (cursor{}) {
		return r.resume(ctx)
	}
	return r.watchList(ctx)
}

func (r *forwarder) failed(ctx context.Context, err error) {
	switch {
	// A revision that is too large is from before the store was restored.
	case apierrors.IsResourceExpired(err), apierrors.IsGone(err), storage.IsTooLargeResourceVersion(err):
		r.stale = r.stale || r.cursor != cursor{}
		r.cursor = cursor{}
	case !errors.Is(err, apiwatch.ErrEnded):
		r.send(ctx, watch.Error, responsewriters.ErrorToAPIStatus(err))
	}
}

func (r *forwarder) resume(ctx context.Context) error {
	options := r.options()
	options.ResourceVersion = strconv.FormatInt(r.cursor.lastComplete(), 10)
	w, err := r.watch(ctx, options)
	if err != nil {
		return err
	}
	defer w.Stop()
	if r.cursor.known && r.digestAt == nil {
		return errDigestUnchecked
	}
	if !r.cursor.known {
		r.moveTo(r.cursor)
		r.send(ctx, cursorOnly, nil)
	}
	return r.sendChanges(ctx, w)
}

func (r *forwarder) watchList(ctx context.Context) error {
	options := r.options()
	options.SendInitialEvents, options.ResourceVersionMatch = new(true), metav1.ResourceVersionMatchNotOlderThan
	w, err := r.watch(ctx, options)
	// Nothing is written until every forwarder has opened its watch, so no event may come before that.
	if r.stale {
		r.stale = false
		r.send(ctx, reset, nil)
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
			r.sendInitial(ctx, e.Object)
		} else if end, _ := storage.HasInitialEventsEndBookmarkAnnotation(e.Object); end {
			r.sendSynced(ctx, revision)
			return r.sendChanges(ctx, w)
		}
	}
}

// sendChanges forwards a watch that starts after the cursor's last whole revision.
func (r *forwarder) sendChanges(ctx context.Context, w watch.Interface) error {
	repeats := r.cursor.events
	for {
		e, revision, err := next(ctx, w)
		switch {
		case err != nil:
			return err
		case e.Type == watch.Bookmark && revision < r.cursor.revision:
		case repeats > 0 && (e.Type == watch.Bookmark || revision != r.cursor.revision):
			return errDiverged
		case repeats > 0:
			repeats--
		case e.Type == watch.Bookmark:
			r.moveTo(cursor{revision: revision})
			r.send(ctx, watch.Bookmark, nil)
		default:
			r.moveTo(r.cursor.after(revision))
			r.send(ctx, e.Type, e.Object)
		}
	}
}

func (r *forwarder) sendInitial(ctx context.Context, obj runtime.Object) {
	r.stale = true
	r.send(ctx, watch.Added, obj)
}

func (r *forwarder) sendSynced(ctx context.Context, revision int64) {
	r.moveTo(cursor{revision: revision})
	r.stale = false
	r.send(ctx, synced, nil)
}

// moveTo gives the cursor its digest, if the cache can tell.
func (r *forwarder) moveTo(p cursor) {
	if r.digestAt != nil {
		p.digest, p.known = r.digestAt(p.revision)
	}
	r.cursor = p
}

// send drops every event once the stream has ended, so that none can follow one that was dropped.
func (r *forwarder) send(ctx context.Context, kind watch.EventType, obj runtime.Object) {
	if ctx.Err() != nil {
		return
	}
	select {
	case r.events <- event{index: r.index, kind: kind, object: obj, cursor: r.cursor}:
	case <-ctx.Done():
	}
}

func (r *forwarder) options() *internalversion.ListOptions {
	return &internalversion.ListOptions{LabelSelector: r.target.labels, FieldSelector: r.target.fields, Watch: true, AllowWatchBookmarks: true}
}

func (r *forwarder) watch(ctx context.Context, options *internalversion.ListOptions) (watch.Interface, error) {
	var digests apiwatch.Digests
	if r.cursor.known {
		digests.Revision, digests.Expected = r.cursor.revision, r.cursor.digest
	}
	w, err := r.target.resource.Watch(apiwatch.WithDigests(ctx, &digests), options)
	r.digestAt = digests.At
	if r.opened != nil {
		r.opened <- err
		r.opened = nil
	}
	return w, err
}

// next returns the next event and its revision, or why there is none.
func next(ctx context.Context, w watch.Interface) (watch.Event, int64, error) {
	e, err := apiwatch.Next(ctx, w)
	if err != nil {
		return e, 0, err
	}
	revision, err := revisionOf(e.Object)
	return e, revision, err
}

func revisionOf(obj runtime.Object) (int64, error) {
	header, err := meta.CommonAccessor(obj)
	if err != nil {
		return 0, err
	}
	return strconv.ParseInt(header.GetResourceVersion(), 10, 64)
}
