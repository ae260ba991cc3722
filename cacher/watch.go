package cacher

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/util/flowcontrol"

	"github.com/crowsnest/crowsnest/cacher/internal/route"
	"github.com/crowsnest/crowsnest/cacher/internal/session"
	"github.com/crowsnest/crowsnest/internal/apiwatch"
	"github.com/crowsnest/crowsnest/internal/share"
	"github.com/crowsnest/crowsnest/watchcache"
)

// Watch implements storage.Interface. Bad requests and 429s are returned, so that they get their
// HTTP status and Retry-After. Any other failure is the watch's one and only event.
func (s *cached) Watch(ctx context.Context, key string, opts storage.ListOptions) (watch.Interface, error) {
	opening, resumed, err := s.shared.OpenWatch(ctx)
	if resumed != nil || err != nil {
		return resumed, err
	}
	if key, err = storage.PrepareKey(s.resourcePrefix, key, opts.Recursive); err != nil {
		return nil, err
	}
	relay := share.TakeGzip(ctx, opts)
	if !s.holds(key) {
		return s.Source.Watch(ctx, key, opts)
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
		Relay:       relay,
		Initial:     apiwatch.WantsInitialEvents(opts, revision),
		EndBookmark: apiwatch.WantsEndBookmark(opts),
		Bookmarks:   opts.Predicate.AllowWatchBookmarks,
		// Until this is called, the watch holds its seats in priority and fairness.
		OnStarted: func() { flowcontrol.WatchInitialized(ctx) },
	}
	s.noteRead(ctx)
	if request.Initial && opts.Recursive {
		request.SendInitial = s.shared.TakeWatch(ctx)
	}
	// Stock waits no longer than this for anything, and so neither do the seats.
	overdue := time.AfterFunc(s.sessions.Settings.FreshnessTimeout, request.OnStarted)
	w, err := s.watch(ctx, opening.Lifetime(), key, opts, request)
	overdue.Stop()
	switch {
	case err == nil:
		return opening.Keep(w), nil
	case ctx.Err() != nil:
		return apiwatch.Closed(), nil
	case apierrors.IsTooManyRequests(err), apierrors.IsBadRequest(err):
		return nil, err
	default:
		flowcontrol.WatchInitialized(ctx)
		return apiwatch.Failed(err), nil
	}
}

func (s *cached) watch(ctx, lifetime context.Context, key string, opts storage.ListOptions, request watchcache.WatchRequest) (w *watchcache.Watcher, err error) {
	// Without initial events a watch reads nothing, and any state of the cache will do.
	r := route.Read{Verb: route.Watch, Consistency: route.NotOlderThan}
	if request.Initial {
		if r, err = route.AtLeast(route.Watch, opts.ResourceVersion); err != nil {
			return nil, err
		}
	}
	if opts.Recursive {
		r.Shape = route.LargeList
	}
	// Either way the watch is opened on its lifetime, which outlasts the span of its start.
	fromCache := func(startCtx context.Context, session *session.Session) (err error) {
		err = session.PrepareWatch(startCtx, r, opts.ResourceVersion == "", &request)
		w, err = session.Watch(lifetime, request, err)
		return err
	}
	fromStore := func(startCtx context.Context, session *session.Session) (err error) {
		err = session.ScanInitial(startCtx, r, &request)
		w, err = session.Watch(lifetime, request, err)
		return err
	}
	err = s.answer(ctx, key, r, fromCache, fromStore)
	return w, err
}
