package cacher

import (
	"context"
	"iter"
	"math"
	"slices"
	"strconv"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/storage"
	stock "k8s.io/apiserver/pkg/storage/cacher/metrics"

	"github.com/crowsnest/crowsnest/internal/apilist"
	"github.com/crowsnest/crowsnest/internal/share"
	"github.com/crowsnest/crowsnest/watchcache"
)

// listRequest is a GetList whose options have been checked.
type listRequest struct {
	read
	opts     storage.ListOptions
	key      string
	from     string // where a continued list resumes
	selector *watchcache.Selector
	// rechecked is set once the unreadable values that it covers have been tried again.
	rechecked bool
}

func (s *store) parseList(key string, opts storage.ListOptions) (l listRequest, err error) {
	l.opts = opts
	if l.key, err = storage.PrepareKey(s.resourcePrefix, key, opts.Recursive); err != nil {
		return l, err
	}
	var pinned int64
	if pinned, l.from, err = storage.ValidateListOptions(l.key, s.Versioner(), opts); err != nil {
		return l, err
	}
	switch {
	case pinned > 0:
		l.read = read{consistency: exact, revision: pinned, version: strconv.FormatInt(pinned, 10)}
	case l.from != "":
		l.read = read{consistency: linearizable}
	default:
		if l.read, err = readOf(listVerb, opts.ResourceVersion); err != nil {
			return l, err
		}
	}
	switch p := opts.Predicate; {
	case !opts.Recursive:
		l.shape = singleKey
	case p.Limit > 0 && (p.Label == nil || p.Label.Empty()) && (p.Field == nil || p.Field.Empty()):
		l.shape = smallList
	default:
		l.shape = largeList
	}
	l.selector, err = watchcache.NewSelector(l.key, opts.Recursive, opts.Predicate)
	return l, err
}

// GetList implements storage.Interface.
func (s *store) GetList(ctx context.Context, key string, opts storage.ListOptions, list runtime.Object) error {
	if isBatch, err := s.shared.FillBatch(ctx, list); isBatch {
		return err
	}
	s.cacher.installation.checkFiltered(ctx)
	l, err := s.parseList(key, opts)
	if err != nil {
		return err
	}
	s.noteRead()
	return s.answer(ctx, l.key, l.read,
		func(ctx context.Context, session *session) error { return s.listFromCache(ctx, session, l, list) },
		func(ctx context.Context, _ *session) error { return s.etcd.GetList(ctx, key, opts, list) })
}

func (s *store) listFromCache(ctx context.Context, session *session, l listRequest, list runtime.Object) error {
	items, err := apilist.Of(list)
	if err != nil {
		return err
	}
	session.cache.Index(l.selector)
	snapshot, err := session.fresh.snapshot(ctx, l.read)
	if err != nil {
		return err
	}
	if l.consistency == exact {
		if snapshot = session.cache.Rewind(l.revision, l.selector, l.opts.Predicate.Limit); snapshot == nil {
			return missBeyondHistory
		}
	}
	entries, end := s.page(ctx, snapshot, l)
	switch err := s.checkReadable(snapshot, l, end); {
	case err == nil:
	// History does not heal, so only etcd can say whether that value is still unreadable.
	case l.consistency == exact:
		return missUnreadable
	case l.rechecked:
		return err
	default:
		if err := s.recheck(ctx, session, l.selector, l.from); err != nil {
			return err
		}
		l.rechecked = true
		return s.listFromCache(ctx, session, l, list)
	}
	if end.More {
		session.cache.Keep(snapshot)
	}
	stock.RecordListCacheMetrics(s.cacheConfig.Resource, "", len(entries), len(entries))

	finish := func(items apilist.Items) error { return items.Finish(l.opts, end) }
	if !l.opts.Recursive || !s.shared.TakeList(ctx, share.List{Entries: entries, Filtered: !l.opts.Predicate.Empty(), Finish: finish}) {
		if err := s.decodeInto(ctx, session.cache, entries, items); err != nil {
			return err
		}
	}
	return finish(items)
}

// decodeInto adds the entries' objects to items.
func (s *store) decodeInto(ctx context.Context, cache *watchcache.Cache, entries []*watchcache.Entry, items apilist.Items) error {
	borrow := cache.Borrow
	if s.shared != nil {
		// Few lists come this way, and the memory is better spent on shared bytes.
		borrow = cache.BorrowBriefly
	}
	loan := borrow(entries)
	if len(entries) >= minHeldLoan && endsWithResponse(ctx) {
		defer func() { context.AfterFunc(ctx, loan.Return) }()
	} else {
		defer loan.Return()
	}
	items.Reserve(len(entries))
	for obj := range loan.Objects() {
		if err := items.Append(obj); err != nil {
			return err
		}
	}
	return nil
}

// minHeldLoan is the size from which a list is worth sharing for as long as it is being sent.
const minHeldLoan = 64

// endsWithResponse reports whether ctx is an HTTP list's, which ends when the list has been sent.
// Any other may go on for ever.
func endsWithResponse(ctx context.Context) bool {
	info, ok := request.RequestInfoFrom(ctx)
	return ok && info.Verb == "list" && ctx.Done() != nil
}

// page selects the entries of one response.
func (s *store) page(ctx context.Context, snapshot *watchcache.Snapshot, l listRequest) ([]*watchcache.Entry, apilist.End) {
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
	isDeclared := func(m storage.MatchValue) bool { return slices.Contains(s.declared.forLists, m.IndexName) }
	if l.consistency != exact && slices.ContainsFunc(l.opts.Predicate.MatcherIndex(ctx), isDeclared) {
		end.More = len(take(snapshot.Select(l.selector, next), nil, 1)) > 0
	} else {
		end.More = snapshot.Count(l.selector, next) > 0
	}
	return entries, end
}

// checkReadable fails if the page's stretch of keys has an unreadable one.
func (s *store) checkReadable(snapshot *watchcache.Snapshot, l listRequest, end apilist.End) error {
	return s.etcd.ReadError(func(yield func(string, error) bool) {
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
