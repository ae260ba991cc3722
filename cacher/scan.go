package cacher

import (
	"context"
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

// listFromStore gathers entries as a cache would have, so that they take the same way to the client.
// session may be nil, and then so may selector.
func (l *lister) listFromStore(ctx context.Context, key string, opts storage.ListOptions, list runtime.Object, session *session.Session, selector *watchcache.Selector) error {
	source, selects := l.source.(feed.Selector)
	if !opts.Recursive || !share.Filtered(ctx) {
		return l.source.GetList(ctx, key, opts, list)
	}
	if !selects {
		// A backend decodes all at once, and only the encoding is left to wait.
		if err := l.source.GetList(ctx, key, opts, list); err != nil {
			return err
		}
		return l.shared.HoldDecoded(ctx, int64(compact.Measure(list)))
	}
	g := &gathering{lister: l, session: session, selector: selector}
	g.Reset()
	end, err := g.gather(ctx, source, key, opts)
	if err != nil {
		return err
	}
	g.end = end
	return l.deliver(ctx, g.selection, opts, list)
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

func (g *gathering) gather(ctx context.Context, source feed.Selector, key string, opts storage.ListOptions) (apilist.End, error) {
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
			return apilist.End{}, err
		}
		defer end()
	}
	end, err := pause.Abandon(ctx, func() (apilist.End, error) { return source.Select(ctx, key, opts, g) })
	if err == nil && whole && opts.Predicate.Limit <= 0 {
		l.small.Store(g.read < largeScan)
	}
	return end, err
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
	g.held += more
	return g.lister.shared.Hold(ctx, more)
}
