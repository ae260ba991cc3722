package cacher

import (
	"context"
	"fmt"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/util/flowcontrol"

	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/internal/apiwatch"
	"github.com/crowsnest/crowsnest/watchcache"
)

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
	s.noteRead()
	s.cacher.installation.checkFiltered(ctx)
	if request.Initial && opts.Recursive {
		request.SendInitial = s.shared.TakeWatch(ctx, opts)
	}
	// Stock waits no longer than this for anything, and so neither do the seats.
	overdue := time.AfterFunc(s.cacher.settings.FreshnessTimeout, request.OnStarted)
	w, err := s.watch(ctx, key, opts, request)
	overdue.Stop()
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

func (s *store) watch(ctx context.Context, key string, opts storage.ListOptions, request watchcache.WatchRequest) (w *watchcache.Watcher, err error) {
	// Without initial events a watch reads nothing, and any state of the cache will do.
	r := read{verb: watchVerb, consistency: notOlderThan}
	if request.Initial {
		if r, err = readOf(watchVerb, opts.ResourceVersion); err != nil {
			return nil, err
		}
	}
	if opts.Recursive {
		r.shape = largeList
	}
	digests := apiwatch.DigestsFrom(ctx)
	// startAfter completes the request with prepare, and opens the watch on the client's own context.
	startAfter := func(prepare attempt) attempt {
		return func(startCtx context.Context, session *session) error {
			if request.EndBookmark && !session.feed.HasProgress() {
				return apiwatch.ErrNoWatchList
			}
			err := prepare(startCtx, session)
			if session.ctx.Err() != nil {
				return missInDoubt
			}
			if err != nil {
				return err
			}
			if digests != nil {
				digests.At = session.cache.DigestAt
			}
			if w, err = session.cache.Watch(ctx, request); err == nil && !request.Initial {
				session.futures.check(w, request.After)
			}
			return err
		}
	}
	fromCache := func(ctx context.Context, session *session) (err error) {
		switch {
		case request.Initial:
			session.cache.Index(request.Selector)
			_, err = session.fresh.snapshot(ctx, r)
		case opts.ResourceVersion == "":
			request.After, err = session.fresh.current(ctx)
		case request.After == 0:
			request.After = session.revision()
		// Without progress notifications, a backfill could not tell that it has read everything.
		case session.feed.HasProgress():
			err = session.backfill.reach(ctx, request.After)
		}
		if err == nil {
			err = s.recheck(ctx, session, request.Selector, "")
		}
		if err == nil && digests != nil && digests.Revision != 0 {
			err = s.vouch(ctx, session, digests.Revision, digests.Expected)
		}
		return err
	}
	fromEtcd := func(ctx context.Context, session *session) error {
		return s.scanInitial(ctx, session, r, etcd3.Scan{Key: key, Recursive: opts.Recursive}, &request)
	}
	err = s.answer(ctx, key, r, startAfter(fromCache), startAfter(fromEtcd))
	if m, missed := err.(miss); missed {
		err = s.retryLater(m)
		s.logRefusal(ctx, err)
	}
	return w, err
}

// scanInitial takes the initial events from etcd. The changes after them still come from the
// cache, when it gets there, so that no client keeps a watch open on etcd.
func (s *store) scanInitial(ctx context.Context, session *session, r read, scan etcd3.Scan, request *watchcache.WatchRequest) (err error) {
	if scan.Revision, err = session.fresh.current(ctx); err != nil {
		return err
	}
	if scan.Revision < r.revision {
		return apiwatch.TooLarge(r.version, scan.Revision, 1)
	}
	request.After, request.Entries = scan.Revision, []*watchcache.Entry{}
	return s.etcd.Scan(ctx, scan, func(records []etcd3.Record) error {
		entries, err := session.entriesOf(ctx, records)
		request.Entries = append(request.Entries, entries...)
		return err
	})
}

// vouch returns 410 unless the resource had the digest at the revision, or 429 while the cache cannot tell.
func (s *store) vouch(ctx context.Context, session *session, revision int64, digest uint64) error {
	// Without progress, the cache of a quiet resource might never get there.
	if session.feed.HasProgress() {
		_, err := session.fresh.snapshot(ctx, read{consistency: notOlderThan, revision: revision, version: strconv.FormatInt(revision, 10)})
		if m, missed := err.(miss); missed {
			return s.retryLater(m)
		} else if err != nil {
			return err
		}
	}
	if actual, known := session.cache.DigestAt(revision); !known || actual != digest {
		return apierrors.NewResourceExpired(fmt.Sprintf("revision %d is not in the cache's history, or belongs to another", revision))
	}
	return nil
}
