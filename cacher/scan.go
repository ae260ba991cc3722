package cacher

import (
	"context"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/cacher/internal/session"
	"github.com/crowsnest/crowsnest/internal/apilist"
	"github.com/crowsnest/crowsnest/internal/compact"
	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/pause"
	"github.com/crowsnest/crowsnest/internal/share"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/watchcache"
)

// lister is what the lists of a resource need, with a cache or without.
type lister struct {
	source  feed.Source
	objects watchcache.ObjectConfig
	metrics *telemetry.Resource
	shared  *share.Resource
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
	end, err := pause.Abandon(ctx, func() (apilist.End, error) { return source.Select(ctx, key, opts, g) })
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
	held     int64
}

func (g *gathering) Len() int { return len(g.entries) }

func (g *gathering) Reset() {
	g.selection, g.scratch = selection{}, watchcache.NewScratch(g.lister.objects, g.lister.metrics.PackingMismatch)
}

func (g *gathering) Recall(r feed.Record) bool {
	if g.session == nil {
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
