package session

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/cacher/internal/route"
	"github.com/crowsnest/crowsnest/internal/apiwatch"
	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/watchcache"
)

// Intact reports whether the cache follows the store, on a watch that is up and confirmed.
func (s *Session) Intact() bool { return s.feed.Intact() && s.ctx.Err() == nil }

// HasProgress reports whether the store can tell a quiet cache that it is current.
func (s *Session) HasProgress() bool { return s.feed.WhyNoProgress() == nil }

// RequestProgress asks for the store's revision.
func (s *Session) RequestProgress() { s.feed.RequestProgress(math.MaxInt64) }

// Snapshot returns one that is as recent as the read demands, or a route.Miss. For an exact read that is
// the latest, from which the caller goes back.
func (s *Session) Snapshot(ctx context.Context, r route.Read) (*watchcache.Snapshot, error) {
	return s.fresh.snapshot(ctx, r)
}

// Recall returns the cache's entry for a record that was read from the store, or nil if it has none that can be trusted.
func (s *Session) Recall(r feed.Record) *watchcache.Entry {
	if !s.Intact() {
		return nil
	}
	return entryOf(s.Cache.Snapshot(), r)
}

// Recheck is for a request that covers unreadable values, and has them tried again. It returns nil
// if they have healed or have just failed for good, and otherwise a 429.
func (s *Session) Recheck(ctx context.Context, selector *watchcache.Selector, from string) error {
	for deadline := time.Now().Add(retryTimeout); ; {
		var first *watchcache.Entry
		for first = range s.Cache.Snapshot().Unreadable(selector, from) {
			break
		}
		if first == nil {
			return nil
		}
		tried := s.healer.retry(ctx, first, deadline)
		if s.Cache.Snapshot().Get(first.Key()) != first {
			continue
		}
		if tried && !s.mayYetHeal() {
			return nil
		}
		return s.config.RetryLater(s.config.Source.ReadError(watchcache.Failures(slices.Values([]*watchcache.Entry{first}))))
	}
}

// RetryLater returns a 429, and counts it.
func (c Config) RetryLater(cause error) error {
	c.Cache.Metrics.Refused("not_ready")
	return apierrors.NewTooManyRequests(fmt.Sprintf("%s cannot be served just now: %v", c.Cache.Resource, cause), 1)
}

// PrepareWatch readies the cache for a watch, whose start is the read, and completes the request.
func (s *Session) PrepareWatch(ctx context.Context, r route.Read, fromNow bool, request *watchcache.WatchRequest) (err error) {
	switch {
	case request.Initial:
		s.Cache.Index(request.Selector)
		_, err = s.fresh.snapshot(ctx, r)
	case fromNow:
		request.After, err = s.fresh.current(ctx)
	case request.After == 0:
		request.After = s.Revision()
	// Without progress notifications, a backfill could not tell that it has read everything.
	case s.HasProgress():
		err = s.backfill.awaitHistory(ctx, request.After)
	}
	if err == nil {
		err = s.Recheck(ctx, request.Selector, "")
	}
	if digests := apiwatch.DigestsFrom(ctx); err == nil && digests != nil && digests.Revision != 0 {
		err = s.checkDigest(ctx, digests.Revision, digests.Expected)
	}
	return err
}

// checkDigest returns 410 unless the resource had the digest at the revision, or 429 while the cache cannot tell.
func (s *Session) checkDigest(ctx context.Context, revision int64, digest uint64) error {
	_, err := s.fresh.snapshot(ctx, route.Read{Consistency: route.NotOlderThan, Revision: revision, Version: strconv.FormatInt(revision, 10)})
	switch m, missed := err.(route.Miss); {
	case m == route.MissNoProgress: // The cache of a quiet resource might never get there.
	case missed:
		return s.config.RetryLater(m)
	case err != nil:
		return err
	}
	if actual, known := s.Cache.DigestAt(revision); !known || actual != digest {
		return apierrors.NewResourceExpired(fmt.Sprintf("revision %d is not in the cache's history, or belongs to another", revision))
	}
	return nil
}

// ScanInitial is PrepareWatch for initial events that come from the store. The changes after them still
// come from the cache, when it gets there, so that no client keeps a watch open on the store.
func (s *Session) ScanInitial(ctx context.Context, r route.Read, request *watchcache.WatchRequest) (err error) {
	// Every informer would cost the store a scan. On a 500, as from stock, it lists at "0" and then watches.
	// A stream, which alone asks for digests, promises a current snapshot.
	if request.EndBookmark && !s.HasProgress() && apiwatch.DigestsFrom(ctx) == nil {
		return apierrors.NewInternalError(fmt.Errorf("a current watch-list needs the storage feature %s, which %s lacks", storage.RequestWatchProgress, s.feed.Store))
	}
	if r.Revision > 0 {
		if current, err := s.fresh.current(ctx); err != nil {
			return err
		} else if current < r.Revision {
			return apiwatch.TooLarge(r.Version, current, 1)
		}
	}
	entries := []*watchcache.Entry{}
	request.After, err = s.feed.Scan(ctx, request.Selector.Start, request.Selector.Recursive, func(records []feed.Record) error {
		more, err := s.entriesOf(ctx, records)
		entries = append(entries, more...)
		return err
	})
	if errors.Is(err, feed.ErrRestored) {
		return route.MissInDoubt
	}
	if err != nil {
		return err
	}
	slices.SortFunc(entries, func(a, b *watchcache.Entry) int { return strings.Compare(a.Key(), b.Key()) })
	request.Entries = entries
	return nil
}

// Watch opens a watch whose preparation ended with err.
func (s *Session) Watch(ctx context.Context, request watchcache.WatchRequest, err error) (*watchcache.Watcher, error) {
	if s.ctx.Err() != nil {
		return nil, route.MissInDoubt
	}
	if err != nil {
		return nil, err
	}
	if digests := apiwatch.DigestsFrom(ctx); digests != nil {
		digests.At = s.Cache.DigestAt
	}
	w, err := s.Cache.Watch(ctx, request)
	if err == nil && !request.Initial {
		s.futures.check(w, request.After)
	}
	return w, err
}
