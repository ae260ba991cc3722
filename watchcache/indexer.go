package watchcache

import (
	"cmp"
	"math"
	"slices"
	"sync"
	"time"
)

const (
	// maxIndexes bounds the indexes that selectors cause, as each adds to the cost of every write.
	maxIndexes = 4
	indexIdle  = 5 * time.Minute
	// maxWanted bounds the attributes without an index whose demand is remembered.
	maxWanted      = 64
	demandHalfLife = time.Minute

	// cheapScan is the number of candidates for which no index is worth building.
	cheapScan = 128
	// An index's use is estimated from sampleSize entries, for at most sampledTerms terms.
	sampleSize   = 64
	sampledTerms = 8

	// A build catches up with the writer in at most buildRounds rounds, and holds it up for at
	// most maxLockedReplay events.
	buildRounds     = 8
	maxLockedReplay = 128
)

// demand is the entries that an index has spared scans, or would have. It fades with time.
type demand struct {
	entries float64
	at      time.Time
}

func (d demand) asOf(now time.Time) float64 {
	return d.entries * math.Exp2(-float64(now.Sub(d.at))/float64(demandHalfLife))
}

func (d demand) plus(entries int, now time.Time) demand {
	return demand{entries: d.asOf(now) + float64(entries), at: now}
}

// indexer chooses which labels and fields have an index beside the declared ones: those that
// spare the most scanning, whoever asked first. Builds run one at a time, on the goroutine of the
// request that tipped the balance.
type indexer struct {
	mu       sync.Mutex // guards the fields below, and the demand of every index
	wanted   map[attribute]demand
	building bool
}

// standing is how an index that selectors caused is doing.
type standing struct {
	attribute
	demand float64
	empty  bool
}

// roomFor decides whether a wanted index is built, and which one gives way to it, if any. The
// factor of two keeps indexes in like demand from replacing each other over and over.
func roomFor(wanted float64, held []standing) (displaced attribute, ok bool) {
	if len(held) < maxIndexes {
		return attribute{}, true
	}
	weakest := held[0]
	for _, s := range held {
		if s.empty {
			return s.attribute, true
		}
		if s.demand < weakest.demand {
			weakest = s
		}
	}
	return weakest.attribute, wanted > 2*weakest.demand
}

// Index prepares later snapshots for the selector: it notes the use of an index, and may build
// one that would help. It never waits for another caller's build.
func (c *Cache) Index(selector *Selector) {
	if len(selector.terms) == 0 || !selector.recursive {
		return
	}
	s, now := c.Snapshot(), time.Now()
	keys := s.Count(selector, "")
	candidates := keys
	if best, ok := s.narrowest(selector, selector.start); ok {
		candidates = best.candidates
		c.indexer.noteUse(best.index, keys-candidates, now)
	}
	if candidates <= cheapScan {
		return
	}
	a, share := s.mostSelective(selector)
	left := int(share * float64(keys))
	// An index that would have to give way at once is not worth building.
	if left > candidates/2 || !c.accounts.indexes.MayGrow(indexBytes(s.entries.Len())) {
		return
	}
	if x, displaced, ok := c.indexer.beginBuild(c, a, candidates-left, now); ok {
		defer c.indexer.endBuild()
		c.build(x, s, displaced)
		c.settle()
	}
}

// mostSelective returns the attribute of the term without an index that the smallest share of
// the selector's range satisfies. If there is no such term, the share is 1.
func (s *Snapshot) mostSelective(selector *Selector) (best attribute, share float64) {
	sample := s.entries.sample(selector.start, selector.end, sampleSize)
	fewest := len(sample)
	for _, t := range selector.terms[:min(len(selector.terms), sampledTerms)] {
		if _, exists := s.index(t.attribute); exists {
			continue
		}
		satisfied := 0
		for _, e := range sample {
			if t.holdsFor(e) {
				satisfied++
			}
		}
		if satisfied < fewest {
			best, fewest = t.attribute, satisfied
		}
	}
	return best, float64(fewest) / float64(len(sample))
}

func (r *indexer) noteUse(x index, spared int, now time.Time) {
	if x.declared() {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	*x.demand = x.demand.plus(spared, now)
}

// beginBuild adds to the demand for an attribute, and returns an empty index if it is to be built now.
func (r *indexer) beginBuild(c *Cache, a attribute, spared int, now time.Time) (x index, displaced attribute, ok bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	wanted := r.wanted[a].plus(spared, now)
	delete(r.wanted, a)
	var held []standing
	for _, x := range c.Snapshot().indexes {
		if x.attribute == a {
			return index{}, attribute{}, false
		}
		if !x.declared() {
			held = append(held, standing{attribute: x.attribute, demand: x.demand.asOf(now), empty: x.Len() == 0})
		}
	}
	if displaced, ok = roomFor(wanted.entries, held); !ok || r.building {
		r.remember(a, wanted, now)
		return index{}, attribute{}, false
	}
	r.building = true
	// The name may be part of a request of any size.
	return index{attribute: a.clone(), tree: newTree(), demand: &wanted}, displaced, true
}

func (r *indexer) endBuild() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.building = false
}

func (r *indexer) remember(a attribute, wanted demand, now time.Time) {
	if len(r.wanted) == maxWanted {
		var weakest attribute
		least := math.Inf(1)
		for other, d := range r.wanted {
			if entries := d.asOf(now); entries < least {
				weakest, least = other, entries
			}
		}
		delete(r.wanted, weakest)
	}
	r.wanted[a.clone()] = wanted
}

// build sorts a snapshot without holding up the writer, then replays what happened meanwhile.
// If it fails, a later request starts over.
func (c *Cache) build(x index, s *Snapshot, displaced attribute) {
	for e := range s.Covered(c.everything) {
		x.replace(nil, e)
	}
	// Asking for what no object has must not cost anyone else an index.
	if x.Len() == 0 && displaced.kind != noAttribute {
		return
	}
	replay := func(to *Snapshot) bool {
		events, ok := c.history.read(nil, s.position, to.position)
		// Healing changes entries without an event.
		ok = ok && to.heals == s.heals
		for _, ev := range events {
			x.replace(ev.before, ev.after)
		}
		s = to
		return ok
	}
	for range buildRounds {
		if latest := c.Snapshot(); latest.position-s.position <= maxLockedReplay/2 {
			break
		} else if !replay(latest) {
			return
		}
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	latest := c.Snapshot()
	if latest.position-s.position > maxLockedReplay || !replay(latest) {
		return
	}
	c.draft.removeIndexes(displaced)
	c.draft.indexes = append(c.draft.indexes, x)
	c.publish(c.draft.fork(), latest.revision, latest.position)
}

// dropIdleIndexes returns how many indexes are left that could go idle.
func (c *Cache) dropIdleIndexes(now time.Time) int {
	idle, left := c.indexer.idle(c.Snapshot().indexes, now)
	if len(idle) > 0 {
		c.dropIndexes(idle...)
	}
	return left
}

func (c *Cache) dropIndexes(attributes ...attribute) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.draft.removeIndexes(attributes...)
	latest := c.Snapshot()
	c.publish(c.draft.fork(), latest.revision, latest.position)
}

// leastWantedFirst returns the attributes of the indexes that selectors caused.
func (r *indexer) leastWantedFirst(indexes []index) (attributes []attribute) {
	r.mu.Lock()
	defer r.mu.Unlock()
	indexes, now := slices.DeleteFunc(slices.Clone(indexes), index.declared), time.Now()
	slices.SortFunc(indexes, func(a, b index) int { return cmp.Compare(a.demand.asOf(now), b.demand.asOf(now)) })
	for _, x := range indexes {
		attributes = append(attributes, x.attribute)
	}
	return attributes
}

func (r *indexer) idle(indexes []index, now time.Time) (idle []attribute, others int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, x := range indexes {
		switch {
		case x.declared():
		case now.Sub(x.demand.at) > indexIdle:
			idle = append(idle, x.attribute)
		default:
			others++
		}
	}
	return idle, others
}
