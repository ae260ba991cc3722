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

func (f *forwarder) run(ctx context.Context) { apiwatch.Retry(ctx, f.sendAll, f.failed) }

// sendAll sends what comes after the cursor, and returns why it had to stop.
func (f *forwarder) sendAll(ctx context.Context) error {
	if f.cursor != (cursor{}) {
		return f.resume(ctx)
	}
	return f.watchList(ctx)
}

func (f *forwarder) failed(ctx context.Context, err error) {
	switch {
	// A revision that is too large is from before the store was restored.
	case apierrors.IsResourceExpired(err), apierrors.IsGone(err), storage.IsTooLargeResourceVersion(err):
		f.stale = f.stale || f.cursor != cursor{}
		f.cursor = cursor{}
	case !errors.Is(err, apiwatch.ErrEnded):
		f.send(ctx, watch.Error, responsewriters.ErrorToAPIStatus(err))
	}
}

func (f *forwarder) resume(ctx context.Context) error {
	options := f.options()
	options.ResourceVersion = strconv.FormatInt(f.cursor.lastComplete(), 10)
	w, err := f.watch(ctx, options)
	if err != nil {
		return err
	}
	defer w.Stop()
	if f.cursor.known && f.digestAt == nil {
		return errDigestUnchecked
	}
	if !f.cursor.known {
		f.moveTo(f.cursor)
		f.send(ctx, cursorOnly, nil)
	}
	return f.sendChanges(ctx, w)
}

func (f *forwarder) watchList(ctx context.Context) error {
	options := f.options()
	options.SendInitialEvents, options.ResourceVersionMatch = new(true), metav1.ResourceVersionMatchNotOlderThan
	w, err := f.watch(ctx, options)
	// Nothing is written until every forwarder has opened its watch, so no event may come before that.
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

// sendChanges forwards a watch that starts after the cursor's last whole revision.
func (f *forwarder) sendChanges(ctx context.Context, w watch.Interface) error {
	repeats := f.cursor.events
	for {
		e, revision, err := next(ctx, w)
		switch {
		case err != nil:
			return err
		case e.Type == watch.Bookmark && revision < f.cursor.revision:
		case repeats > 0 && (e.Type == watch.Bookmark || revision != f.cursor.revision):
			return errDiverged
		case repeats > 0:
			repeats--
		case e.Type == watch.Bookmark:
			f.moveTo(cursor{revision: revision})
			f.send(ctx, watch.Bookmark, nil)
		default:
			f.moveTo(f.cursor.after(revision))
			f.send(ctx, e.Type, e.Object)
		}
	}
}

func (f *forwarder) sendInitial(ctx context.Context, obj runtime.Object) {
	f.stale = true
	f.send(ctx, watch.Added, obj)
}

func (f *forwarder) sendSynced(ctx context.Context, revision int64) {
	f.moveTo(cursor{revision: revision})
	f.stale = false
	f.send(ctx, synced, nil)
}

// moveTo gives the cursor its digest, if the cache can tell.
func (f *forwarder) moveTo(p cursor) {
	if f.digestAt != nil {
		p.digest, p.known = f.digestAt(p.revision)
	}
	f.cursor = p
}

// send drops every event once the stream has ended, so that none can follow one that was dropped.
func (f *forwarder) send(ctx context.Context, kind watch.EventType, obj runtime.Object) {
	if ctx.Err() != nil {
		return
	}
	select {
	case f.events <- event{index: f.index, kind: kind, object: obj, cursor: f.cursor}:
	case <-ctx.Done():
	}
}

func (f *forwarder) options() *internalversion.ListOptions {
	return &internalversion.ListOptions{LabelSelector: f.target.labels, FieldSelector: f.target.fields, Watch: true, AllowWatchBookmarks: true}
}

func (f *forwarder) watch(ctx context.Context, options *internalversion.ListOptions) (watch.Interface, error) {
	var digests apiwatch.Digests
	if f.cursor.known {
		digests.Revision, digests.Expected = f.cursor.revision, f.cursor.digest
	}
	w, err := f.target.resource.Watch(apiwatch.WithDigests(ctx, &digests), options)
	f.digestAt = digests.At
	if f.opened != nil {
		f.opened <- err
		f.opened = nil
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
