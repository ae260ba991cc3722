package cacher

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/cacher/internal/session"
	"github.com/crowsnest/crowsnest/internal/apilist"
	"github.com/crowsnest/crowsnest/internal/compact"
	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/pause"
	"github.com/crowsnest/crowsnest/internal/settings"
	"github.com/crowsnest/crowsnest/internal/share"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/internal/worker"
	"github.com/crowsnest/crowsnest/watchcache"
)

const (
	// largeScan is the stored bytes from which a scan fills the buffers of its stream from etcd, which take about 15 MB.
	largeScan = 4 << 20
	// scanTurn is how long such a scan may keep another waiting.
	scanTurn = 2 * time.Second
)

// lister is what the lists of a resource need, with a cache or without.
type lister struct {
	source  feed.Source
	objects watchcache.ObjectConfig
	metrics *telemetry.Resource
	shared  *share.Resource

	// turns is for large scans. Each resource has its own, as they may all hang in its webhook.
	turns worker.Turns
	// root is the key of the whole resource, and small says that the last scan of all of it was not large.
	root  string
	small atomic.Bool
}

func newLister(r *Resource, source feed.Source, tuning settings.Settings, metrics *telemetry.Resource) *lister {
	return &lister{
		source: source, metrics: metrics, shared: share.NewResource(r.New(), tuning.CheckSharedEvery, metrics),
		turns: worker.NewTurns(), root: r.keyPrefix(),
		objects: watchcache.ObjectConfig{
			Resource: r.name, NewFunc: r.New, GetAttrs: r.GetAttrs, Unpacked: !tuning.Packing, Confidential: r.name == schema.GroupResource{Resource: "secrets"},
		},
	}
}

// scan reads a list from the store. session may be nil, and then so may selector.
type scan func(ctx context.Context, session *session.Session, selector *watchcache.Selector) error

// errNoRoom ends a scan that would have to wait for memory, with a stream open and perhaps a place among the fallbacks.
var errNoRoom = errors.New("the list needs its turn")

// list calls read, which answers from a cache or else calls the scan. That gathers entries as a cache
// would have, so that they take the same way to the client. Any wait for memory comes after read has returned.
func (l *lister) list(ctx context.Context, key string, opts storage.ListOptions, list runtime.Object, read func(scan) error) error {
	source, selects := l.source.(feed.Selector)
	bounded, scanned := opts.Recursive && share.Filtered(ctx), false
	var g *gathering
	fromStore := func(ctx context.Context, session *session.Session, selector *watchcache.Selector) error {
		if scanned = true; !bounded || !selects {
			return l.source.GetList(ctx, key, opts, list)
		}
		g = &gathering{lister: l, session: session, selector: selector}
		return g.gather(ctx, source, key, opts)
	}
	err := read(fromStore)
	if err == errNoRoom {
		held := g.held
		g, scanned = nil, false
		if err = l.shared.AwaitTurn(ctx, held); err == nil {
			err = read(fromStore)
		}
	}
	switch {
	case err != nil || !scanned || !bounded:
		return err
	case !selects: // A backend decodes all at once, and only the encoding is left to wait.
		return l.shared.HoldDecoded(ctx, int64(compact.Measure(list)))
	}
	return l.deliver(ctx, g.selection, opts, list)
}

// listFromStore is list where no cache could answer.
func (l *lister) listFromStore(ctx context.Context, key string, opts storage.ListOptions, list runtime.Object) error {
	return l.list(ctx, key, opts, list, func(fromStore scan) error { return fromStore(ctx, nil, nil) })
}

// gathering is a feed.Selection. What the cache has already it neither decodes nor holds, and the rest it packs.
type gathering struct {
	selection
	lister   *lister
	session  *session.Session
	selector *watchcache.Selector
	scratch  *watchcache.Scratch
	// held is what the request has been lent, and read the stored bytes that the store has sent.
	held, read int64
}

func (g *gathering) gather(ctx context.Context, source feed.Selector, key string, opts storage.ListOptions) error {
	l := g.lister
	paged := opts.Predicate.Limit > 0 && opts.Predicate.Empty()
	whole := !paged && strings.TrimSuffix(key, "/")+"/" == l.root
	large := whole && !l.small.Load()
	if g.session != nil && !paged {
		snapshot := g.session.Cache.Snapshot()
		size := snapshot.Size()
		large = int64(snapshot.Count(g.selector, ""))*size.StoredBytes > largeScan*int64(size.Entries)
	}
	if large && !share.IsLoopback(ctx) {
		end, err := l.turns.Take(ctx, scanTurn)
		if err != nil {
			return err
		}
		defer end()
	}
	g.Reset()
	end, err := pause.Abandon(ctx, func() (apilist.End, error) { return source.Select(ctx, key, opts, g) })
	if err != nil {
		return err
	}
	if g.end = end; whole && opts.Predicate.Limit <= 0 {
		l.small.Store(g.read < largeScan)
	}
	return nil
}

func (g *gathering) Len() int { return len(g.entries) }

func (g *gathering) Reset() {
	g.selection, g.scratch = selection{}, watchcache.NewScratch(g.lister.objects, g.lister.metrics.PackingMismatch)
}

func (g *gathering) Recall(r feed.Record) bool {
	if g.read += int64(len(r.Value)); g.session == nil {
		return false
	}
	e := g.session.Recall(r)
	if e != nil && g.selector.Matches(e) {
		g.entries, g.cache = append(g.entries, e), g.session.Cache
	}
	return e != nil
}

func (g *gathering) Add(ctx context.Context, r feed.Record, obj runtime.Object) error {
	g.entries, g.mixed = append(g.entries, g.scratch.New(r.Key, r.Revision, len(r.Value), obj)), true
	more := max(g.scratch.Bytes()-g.held, 0)
	if !share.TryHold(ctx, more) {
		return errNoRoom
	}
	g.held += more
	return nil
}
