package watchcache

import (
	"cmp"
	"math"
	"slices"

	"github.com/crowsnest/crowsnest/internal/btree"
	"github.com/crowsnest/crowsnest/internal/ledger"
)

// Beside its live objects, a cache holds memory in five accounts of its budget's ledger:
//
//	account    holds                                           gives way by
//	history    events, and the versions that they replaced     dropping its oldest revisions (history.go)
//	forms      decoded objects, frames and shared bytes        dropping the least useful (origin.go)
//	indexes    the indexes that selectors caused               dropping the least wanted
//	snapshots  what paged lists and starting watches hold      forgetting the oldest, or ending its watch
//	incoming   values read from etcd and not applied yet       it cannot, so it asks before it grows
//
// An entry loses its forms when history lets it go, and so do the snapshots and channels (backlog.go)
// that still refer to it. Only a selective watcher's own events may stay longer, in its queue
// (retention.go) or its channel. Their two accounts are reported with the snapshots.

// leafSlots is how many slots one write copies of a tree that an older snapshot shares.
const leafSlots = btree.Degree * 3 / 2

// accounts are those of a cache's that history and its origin do not keep themselves.
type accounts struct{ indexes, snapshots, incoming *ledger.Account }

// Incoming is the account for values on their way into the cache. It is of no use outside this module.
func (c *Cache) Incoming() *ledger.Account { return c.accounts.incoming }

func indexBytes(entries int) int64 { return int64(entries) * slotSize }

// chargeIndexes needs mu.
func (c *Cache) chargeIndexes() {
	var bytes int64
	for _, x := range c.draft.indexes {
		if !x.declared() {
			bytes += indexBytes(x.Len())
		}
	}
	if bytes != c.accounts.indexes.Bytes() {
		c.accounts.indexes.Set(bytes)
	}
}

func (c *Cache) shrinkIndexes(target int64) {
	for _, a := range c.indexer.leastWantedFirst(c.Snapshot().indexes) {
		if c.accounts.indexes.Bytes() > target {
			c.dropIndexes(a)
		}
	}
}

// pin is an old snapshot that somebody holds.
type pin struct {
	// position and shed are those of the published snapshot that it is, or was made from.
	position, shed int64
	// own is the entries and nodes that only this holder has.
	own int64
	// watcher is nil for a kept snapshot.
	watcher *Watcher
}

// pinPrices is what an old snapshot can hold that a newer one does not.
type pinPrices struct {
	// perEvent is the nodes that one change copies, and whole all the nodes that there are.
	perEvent, whole int64
	// indexes is all that selectors can cause.
	indexes int64
}

func (p pinPrices) nodes(events int64) int64 { return min(events*p.perEvent, p.whole) }

// affordable returns how many of the pins, which are newest first, fit in the target, and their
// cost. Each holds the nodes that were copied, and the indexes that were dropped, between it and the next newer.
func (p pinPrices) affordable(pins []pin, newer pin, target int64) (n int, cost int64) {
	for ; n < len(pins); n++ {
		older := pins[n]
		more := p.nodes(max(0, newer.position-older.position)) + min(max(0, newer.shed-older.shed), p.indexes) + older.own
		if cost+more > target {
			break
		}
		newer, cost = older, cost+more
	}
	return n, cost
}

// shrinkSnapshots brings the account up to date, after releasing what does not fit in the target.
// Kept snapshots go first, as they can be made again.
func (c *Cache) shrinkSnapshots(target int64) {
	starting := c.dispatcher.pins(c.Snapshot())
	c.mu.Lock()
	latest := c.Snapshot()
	entries := latest.entries.Len()
	prices := pinPrices{
		perEvent: int64(1+len(latest.indexes)) * slotSize * leafSlots,
		whole:    int64(entries) * slotSize,
		indexes:  maxIndexes * indexBytes(entries),
	}
	for _, x := range latest.indexes {
		prices.whole += indexBytes(x.Len())
	}
	fit := func(pins []pin) (int, int64) {
		slices.SortFunc(pins, func(a, b pin) int { return cmp.Or(cmp.Compare(b.position, a.position), cmp.Compare(b.shed, a.shed)) })
		return prices.affordable(pins, pin{position: latest.position, shed: latest.shed}, target)
	}
	var pins []pin
	var n int
	var cost int64
	for ; ; c.kept = slices.Delete(c.kept, 0, 1) {
		pins = slices.Clone(starting)
		for _, k := range c.kept {
			pins = append(pins, pin{position: k.position + k.undone, shed: k.shed, own: prices.nodes(k.undone)})
		}
		if n, cost = fit(pins); n == len(pins) || len(c.kept) == 0 {
			break
		}
	}
	if c.closed {
		cost = 0
	}
	c.accounts.snapshots.Set(cost)
	c.mu.Unlock()
	for _, p := range pins[n:] {
		p.watcher.Fail(errTooSlow)
	}
	if target != math.MaxInt64 {
		c.activity.signal()
	}
}

// pins returns what the watchers hold that are being sent their initial events.
func (d *dispatcher) pins(latest *Snapshot) (pins []pin) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for w := range d.behind {
		switch {
		case !w.holdsSnapshot.Load():
		case !w.selective:
			pins = append(pins, pin{position: w.openedAt, shed: w.shedAtOpen, own: w.ownBytes, watcher: w})
		case w.ownBytes > 0: // It has taken its entries out of the snapshot.
			pins = append(pins, pin{position: latest.position, shed: latest.shed, own: w.ownBytes, watcher: w})
		}
	}
	return pins
}

// adopt returns the size of the entries that are not the snapshot's. They get no forms, as no
// event would ever come to retire them.
func (s *Snapshot) adopt(entries []*Entry) (bytes int64) {
	for _, e := range entries {
		if s.Get(e.key) != e {
			e.retire()
			bytes += e.size()
		}
	}
	return bytes
}
