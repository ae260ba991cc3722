package cacher

import (
	"context"
	"maps"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
)

// A server replaces a resource's storage when its definition changes. The same values may then
// decode to other objects, with new defaults or pruned fields, and no event says so. A client that
// resumed would keep the old ones for ever, so it must get 410 and list. It is told at both ends:
//
//   - The old store ends with 410 the watches that have bookmarks, as an informer's does, since a
//     bookmark may have carried the client past the change. Other watches close without an error,
//     which the API server's own tests demand.
//   - The new store serves no watch from before its fill.
//
// Within a process, a store replaces those of its name that have already been read; the versions
// of one resource are all opened before that. Across processes only etcd can tell, by the revision
// of a custom resource's definition, and no backfill goes beyond that.

// definitionTimeout bounds what destroying a store waits for etcd.
const definitionTimeout = 2 * time.Second

// lineage remembers which resources have had a store that was read. Cacher.mu guards it.
type lineage struct {
	// closed has the time at which such a store was last destroyed.
	closed map[schema.GroupResource]time.Time
}

// retire notes the end of a store. Its clients come back within the window, or not to a backfill.
func (l *lineage) retire(name schema.GroupResource, now time.Time, window time.Duration) {
	if l.closed == nil {
		l.closed = map[schema.GroupResource]time.Time{}
	}
	maps.DeleteFunc(l.closed, func(_ schema.GroupResource, at time.Time) bool { return now.Sub(at) > window })
	l.closed[name] = now
}

// succeed tells the open stores that a new one of the name replaces them, and reports whether it
// replaces any, open or not.
func (l *lineage) succeed(name schema.GroupResource, open []*Resource) bool {
	_, replaces := l.closed[name]
	for _, r := range open {
		if s, cached := r.Storage.(*store); cached && r.name == name && s.wasRead.Load() {
			s.replaced.Store(true)
			replaces = true
		}
	}
	return replaces
}

// outdated reports whether a store that is being destroyed goes because its objects have changed
// their meaning. Its successor may not have been opened yet.
func (s *store) outdated(session *session) bool {
	if s.replaced.Load() {
		return true
	}
	if stats := session.cache.Stats(); stats.Starting+stats.Live+stats.Lagging == 0 || session.feed.Outage() != nil {
		return false
	}
	ctx, cancel := context.WithTimeout(context.Background(), definitionTimeout)
	defer cancel()
	definedAt, _ := s.etcd.DefinedAt(ctx) // If etcd cannot tell now, it tells the next backfill.
	return definedAt > s.firstFill
}

func (c *Cacher) replaces(name schema.GroupResource) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.lineage.succeed(name, c.resources)
}

// noteRead is for lists and watches, whose revisions clients resume from.
func (s *store) noteRead() {
	if !s.wasRead.Load() {
		s.wasRead.Store(true)
	}
}
