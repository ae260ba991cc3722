package watchcache

import (
	"context"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/internal/encoded"
	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/watchcache/internal/selector"
	"github.com/crowsnest/crowsnest/watchcache/internal/snapshot"
)

// Snapshot returns the latest snapshot, without taking a lock.
func (c *Cache) Snapshot() *Snapshot { return c.snapshots.Latest() }

// Everything returns the selector of the whole resource.
func (c *Cache) Everything() *Selector { return selector.ForKey(c.config.Prefix, true) }

// Index prepares later snapshots for the selector, and may build an index for it.
func (c *Cache) Index(sel *Selector) { c.snapshots.Index(sel) }

// Rewind returns an earlier snapshot for one list, or nil if history lacks it or it would cost too much.
func (c *Cache) Rewind(revision int64, sel *Selector, limit int64) *Snapshot {
	return c.snapshots.Rewind(revision, sel, limit)
}

// Keep says that the snapshot's revision will be asked for again soon.
func (c *Cache) Keep(s *Snapshot) { c.snapshots.Keep(s) }

// Encoded has the bytes of the cache's entries.
func (c *Cache) Encoded() *encoded.Store { return c.encoded }

// Borrow returns the entries' decoded objects, which must not be modified. Other lists get the same
// ones until giveBack is called.
func (c *Cache) Borrow(entries []*Entry) (objects []runtime.Object, giveBack func()) {
	return c.lender.Borrow(entries)
}

// Watch starts a watch, which lasts until Stop, the end of ctx or an error event.
func (c *Cache) Watch(ctx context.Context, request WatchRequest) (*Watcher, error) {
	return c.dispatcher.Watch(ctx, request)
}

// DigestAt returns the digest of the whole resource at a revision, if history has that.
func (c *Cache) DigestAt(revision int64) (uint64, bool) { return c.snapshots.DigestAt(revision) }

// HistoryFloor returns the revision after which history is complete, and whether Backfill can still lower it.
func (c *Cache) HistoryFloor() (revision int64, open bool) {
	e := c.history.Extent()
	return e.Floor, e.Open
}

// WhyUnpacked returns why new objects are held as they were decoded, or nil.
func (c *Cache) WhyUnpacked() error { return c.entries.WhyUnpacked() }

// Stats describes a cache at one moment.
type Stats struct {
	snapshot.Size
	telemetry.Watchers
	Revision, HistoryFloor int64
	HistoryEvents          int
	Memory                 memory.Usage
}

// Stats returns the cache's present figures.
func (c *Cache) Stats() Stats {
	s, h, usage := c.Snapshot(), c.history.Extent(), c.tracker.Usage()
	usage[memory.Entries] += c.entries.PackedBytes() + s.TreeBytes()
	return Stats{
		Size: s.Size(), Watchers: c.dispatcher.Watchers(), Revision: s.Revision(),
		HistoryFloor: h.Floor, HistoryEvents: h.Events, Memory: usage,
	}
}
