package watchcache

import (
	"slices"
	"sync/atomic"
	"time"
)

const (
	// maxIndexes bounds the indexes of a cache, as clients choose them. Further selectors scan.
	maxIndexes = 16
	indexIdle  = 5 * time.Minute
	// cheapScan is the number of candidates for which no index is worth building.
	cheapScan = 128
)

// index files entries by one label or field. It is built when a selector first needs it, and
// from then on is part of every snapshot.
type index struct {
	attribute
	tree
	// usedAt is in Unix nanoseconds, and shared between the index's forks.
	usedAt *atomic.Int64
}

func (x index) slotOf(e *Entry) (slot, bool) {
	if e == nil {
		return slot{}, false
	}
	value, ok := x.of(e)
	return slot{value: value, key: e.key, entry: e}, ok
}

func (x index) replace(old, e *Entry) {
	was, wasFiled := x.slotOf(old)
	is, isFiled := x.slotOf(e)
	if wasFiled && (!isFiled || was.value != is.value) {
		x.Delete(was)
	}
	if isFiled {
		x.Set(is)
	}
}

func (c *contents) index(a attribute) (index, bool) {
	for _, x := range c.indexes {
		if x.attribute == a {
			return x, true
		}
	}
	return index{}, false
}

// lookup is one way to find a selector's candidates.
type lookup struct {
	index      index
	values     []string
	candidates int
}

// narrowest returns the existing index that leaves the fewest candidates.
func (c *contents) narrowest(selector *Selector, start string) (best lookup, found bool) {
	if !selector.recursive {
		return best, false
	}
	for _, t := range selector.terms {
		x, ok := c.index(t.attribute)
		if !ok {
			continue
		}
		l := lookup{index: x, values: t.values}
		for _, value := range t.values {
			l.candidates += x.count(value, start, selector.end)
		}
		if !found || l.candidates < best.candidates {
			best, found = l, true
		}
	}
	return best, found
}

// Index prepares later snapshots for the selector: it builds one index that would help, or
// keeps the best one from going idle. It never waits for another caller's build.
func (c *Cache) Index(selector *Selector) {
	if len(selector.terms) == 0 || !selector.recursive {
		return
	}
	s := c.Snapshot()
	best, indexed := s.narrowest(selector, selector.start)
	if indexed {
		best.index.usedAt.Store(time.Now().UnixNano())
	} else {
		best.candidates = s.Count(selector, "")
	}
	if best.candidates <= cheapScan || len(s.indexes) >= maxIndexes {
		return
	}
	for _, t := range selector.terms {
		if _, exists := s.index(t.attribute); !exists {
			c.build(t.attribute)
			return
		}
	}
}

// build sorts a snapshot without holding up the writer, then replays what happened meanwhile.
func (c *Cache) build(a attribute) {
	if !c.building.TryLock() {
		return
	}
	defer c.building.Unlock()
	heals := c.heals.Load()
	s := c.Snapshot()
	if _, exists := s.index(a); exists || len(s.indexes) >= maxIndexes {
		return
	}
	x := index{attribute: a, tree: newTree(), usedAt: &atomic.Int64{}}
	x.usedAt.Store(time.Now().UnixNano())
	for e := range s.Covered(c.everything) {
		x.replace(nil, e)
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	latest := c.Snapshot()
	events, ok := c.history.read(nil, s.position, latest.position)
	// Healing changes entries without an event. The next request starts over.
	if !ok || c.closed || c.heals.Load() != heals {
		return
	}
	for _, ev := range events {
		x.replace(ev.before, ev.after)
	}
	c.draft.indexes = append(c.draft.indexes, x)
	c.publish(c.draft.fork(), latest.revision, latest.position)
}

func (c *Cache) dropIdleIndexes(now time.Time) {
	cold := now.Add(-indexIdle).UnixNano()
	idle := func(x index) bool { return x.usedAt.Load() < cold }
	if !slices.ContainsFunc(c.Snapshot().indexes, idle) {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.draft.indexes = slices.DeleteFunc(c.draft.indexes, idle)
	latest := c.Snapshot()
	c.publish(c.draft.fork(), latest.revision, latest.position)
}
