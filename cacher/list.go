package cacher

import (
	"context"
	"iter"
	"math"
	"slices"
	"strconv"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"
	stock "k8s.io/apiserver/pkg/storage/cacher/metrics"

	"github.com/crowsnest/crowsnest/cacher/internal/route"
	"github.com/crowsnest/crowsnest/cacher/internal/session"
	"github.com/crowsnest/crowsnest/internal/apilist"
	"github.com/crowsnest/crowsnest/watchcache"
)

// listRequest is a GetList whose options have been checked.
type listRequest struct {
	route.Read
	opts     storage.ListOptions
	key      string
	from     string // where a continued list resumes
	selector *watchcache.Selector
	// rechecked is set once the unreadable values that it covers have been tried again.
	rechecked bool
}

func (s *cached) parseList(key string, opts storage.ListOptions) (l listRequest, err error) {
	l.opts = opts
	if l.key, err = storage.PrepareKey(s.resourcePrefix, key, opts.Recursive); err != nil {
		return l, err
	}
	var pinned int64
	if pinned, l.from, err = storage.ValidateListOptions(l.key, storage.APIObjectVersioner{}, opts); err != nil {
		return l, err
	}
	switch {
	case pinned > 0:
		l.Read = route.Read{Consistency: route.Exact, Revision: pinned, Version: strconv.FormatInt(pinned, 10)}
	case l.from != "":
		l.Read = route.Read{Consistency: route.Linearizable}
	default:
		if l.Read, err = route.AtLeast(route.List, opts.ResourceVersion); err != nil {
			return l, err
		}
	}
	switch p := opts.Predicate; {
	case !opts.Recursive:
		l.Shape = route.SingleKey
	case p.Limit > 0 && (p.Label == nil || p.Label.Empty()) && (p.Field == nil || p.Field.Empty()):
		l.Shape = route.SmallList
	default:
		l.Shape = route.LargeList
	}
	l.selector, err = watchcache.NewSelector(l.key, opts.Recursive, opts.Predicate)
	return l, err
}

// GetList implements storage.Interface.
func (s *cached) GetList(ctx context.Context, key string, opts storage.ListOptions, list runtime.Object) error {
	if isBatch, err := s.shared.FillBatch(ctx, list); isBatch {
		return err
	}
	l, err := s.parseList(key, opts)
	if err != nil && opts.Predicate.Continue != "" && s.sessions.Settings.Backend != nil {
		return s.listFromStore(ctx, key, opts, list) // The token may be one of its own.
	} else if err != nil {
		return err
	}
	s.noteRead(ctx)
	return s.list(ctx, key, opts, list, func(fromStore scan) error {
		return s.answer(ctx, l.key, l.Read,
			func(ctx context.Context, session *session.Session) error {
				return s.listFromCache(ctx, session, l, list)
			},
			func(ctx context.Context, session *session.Session) error { return fromStore(ctx, session, l.selector) })
	})
}

func (s *cached) listFromCache(ctx context.Context, session *session.Session, l listRequest, list runtime.Object) error {
	session.Cache.Index(l.selector)
	snapshot, err := session.Snapshot(ctx, l.Read)
	if err != nil {
		return err
	}
	if l.Consistency == route.Exact {
		if snapshot = session.Cache.Rewind(l.Revision, l.selector, l.opts.Predicate.Limit); snapshot == nil {
			return route.MissBeyondHistory
		}
	}
	entries, end := s.page(ctx, snapshot, l)
	switch err := s.checkReadable(snapshot, l, end); {
	case err == nil:
	// History does not heal, so only the store can say whether that value is still unreadable.
	case l.Consistency == route.Exact:
		return route.MissUnreadable
	case l.rechecked:
		return err
	default:
		if err := session.Recheck(ctx, l.selector, l.from); err != nil {
			return err
		}
		l.rechecked = true
		return s.listFromCache(ctx, session, l, list)
	}
	if end.More {
		session.Cache.Keep(snapshot)
	}
	stock.RecordListCacheMetrics(s.sessions.Cache.Resource, "", len(entries), len(entries))
	return s.deliver(ctx, selection{entries: entries, end: end, cache: session.Cache}, l.opts, list)
}

// page selects the entries of one response.
func (s *cached) page(ctx context.Context, snapshot *watchcache.Snapshot, l listRequest) ([]*watchcache.Entry, apilist.End) {
	end := apilist.End{Revision: snapshot.Revision(), Prefix: l.key}
	limit := math.MaxInt
	// Clients that list at "0" count on getting everything, as they do from the stock cacher.
	if l.opts.Predicate.Limit > 0 && l.opts.ResourceVersion != "0" {
		limit = int(min(l.opts.Predicate.Limit, math.MaxInt))
	}
	var entries []*watchcache.Entry
	if l.opts.Predicate.Empty() {
		end.Total = int64(snapshot.Count(l.selector, l.from))
		entries = make([]*watchcache.Entry, 0, min(int(end.Total), limit))
	}
	if entries = take(snapshot.Select(l.selector, l.from), entries, limit); len(entries) < limit {
		return entries, end
	}

	// Any further key earns a continue token, matching or not, as finding out could take a scan
	// and etcd does not either. Only through an index that it declared does a registry expect better.
	end.LastKey = entries[limit-1].Key()
	next := end.LastKey + "\x00"
	isDeclared := func(m storage.MatchValue) bool { return slices.Contains(s.listIndexes, m.IndexName) }
	if l.Consistency != route.Exact && slices.ContainsFunc(l.opts.Predicate.MatcherIndex(ctx), isDeclared) {
		end.More = len(take(snapshot.Select(l.selector, next), nil, 1)) > 0
	} else {
		end.More = snapshot.Count(l.selector, next) > 0
	}
	return entries, end
}

// checkReadable fails if the page's stretch of keys has an unreadable one.
func (s *cached) checkReadable(snapshot *watchcache.Snapshot, l listRequest, end apilist.End) error {
	return s.ReadError(func(yield func(string, error) bool) {
		for key, err := range watchcache.Failures(snapshot.Unreadable(l.selector, l.from)) {
			if end.More && key > end.LastKey || !yield(key, err) {
				return
			}
		}
	})
}

// take appends the first n items of seq to dst. n must be positive.
func take[T any](seq iter.Seq[T], dst []T, n int) []T {
	for item := range seq {
		dst = append(dst, item)
		if n--; n == 0 {
			break
		}
	}
	return dst
}
