package snapshot

import (
	"cmp"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/crowsnest/crowsnest/watchcache/internal/selector"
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
	wanted   map[selector.Attribute]demand
	building bool
}

// indexUse is how an index that selectors caused is doing.
type indexUse struct {
	selector.Attribute
	demand      float64
	empty, idle bool
}

// indexUses has the least wanted first. It needs mu.
func indexUses(indexes []index, now time.Time) (all []indexUse) {
	for _, x := range indexes {
		if !x.declared() {
			all = append(all, indexUse{x.Attribute, x.demand.asOf(now), x.Len() == 0, now.Sub(x.demand.at) > indexIdle})
		}
	}
	slices.SortFunc(all, func(a, b indexUse) int { return cmp.Compare(a.demand, b.demand) })
	return all
}

// roomFor decides whether a wanted index is built, and which one it displaces, if any. The factor of
// two keeps indexes in like demand from replacing each other over and over.
func roomFor(wanted float64, held []indexUse) (displaced selector.Attribute, ok bool) {
	if len(held) < maxIndexes {
		return displaced, true
	}
	if i := slices.IndexFunc(held, func(s indexUse) bool { return s.empty }); i >= 0 {
		return held[i].Attribute, true
	}
	return held[0].Attribute, wanted > 2*held[0].demand
}

// Index prepares later snapshots for the selector: it notes the use of an index, and may build
// one that would help. It never waits for another caller's build.
func (st *Store) Index(sel *selector.Selector) {
	if len(sel.Terms) == 0 || !sel.Recursive {
		return
	}
	s, now := st.Latest(), time.Now()
	keys := s.Count(sel, "")
	candidates := keys
	if best, ok := s.narrowest(sel, sel.Start); ok {
		candidates = best.candidates
		st.indexer.noteUse(best.index, keys-candidates, now)
	}
	if candidates <= cheapScan {
		return
	}
	a, share := s.mostSelective(sel)
	left := int(share * float64(keys))
	// An index that would be evicted at once is not worth building.
	if left > candidates/2 || !st.indexAccount.MayGrow(treeBytes(s.entries.Len())) {
		return
	}
	if x, displaced, ok := st.indexer.beginBuild(st, a, candidates-left, now); ok {
		defer st.indexer.endBuild()
		st.build(x, s, displaced)
		st.indexAccount.Budget().Enforce()
	}
}

// mostSelective returns the attribute of the term without an index that the smallest share of
// the selector's range satisfies. If there is no such term, the share is 1.
func (s *Snapshot) mostSelective(sel *selector.Selector) (best selector.Attribute, share float64) {
	sample := s.entries.sample(sel.Start, sel.End, sampleSize)
	fewest := len(sample)
	for _, t := range sel.Terms[:min(len(sel.Terms), sampledTerms)] {
		if _, exists := s.index(t.Attribute); exists {
			continue
		}
		satisfied := 0
		for _, e := range sample {
			if t.HoldsFor(e) {
				satisfied++
			}
		}
		if satisfied < fewest {
			best, fewest = t.Attribute, satisfied
		}
	}
	return best, float64(fewest) / float64(len(sample))
}

func (ix *indexer) noteUse(x index, spared int, now time.Time) {
	if x.declared() {
		return
	}
	ix.mu.Lock()
	defer ix.mu.Unlock()
	*x.demand = x.demand.plus(spared, now)
}

// beginBuild adds to the demand for an attribute, and returns an empty index if it is to be built now.
func (ix *indexer) beginBuild(st *Store, a selector.Attribute, spared int, now time.Time) (x index, displaced selector.Attribute, ok bool) {
	ix.mu.Lock()
	defer ix.mu.Unlock()
	wanted := ix.wanted[a].plus(spared, now)
	delete(ix.wanted, a)
	latest := st.Latest()
	if _, exists := latest.index(a); exists {
		return x, displaced, false
	}
	if displaced, ok = roomFor(wanted.entries, indexUses(latest.indexes, now)); !ok || ix.building {
		ix.remember(a, wanted, now)
		return index{}, selector.Attribute{}, false
	}
	ix.building = true
	// The name may be part of a request of any size.
	return index{Attribute: a.Clone(), tree: newTree(), demand: &wanted}, displaced, true
}

func (ix *indexer) endBuild() {
	ix.mu.Lock()
	defer ix.mu.Unlock()
	ix.building = false
}

func (ix *indexer) remember(a selector.Attribute, wanted demand, now time.Time) {
	if len(ix.wanted) == maxWanted {
		var weakest selector.Attribute
		least := math.Inf(1)
		for other, d := range ix.wanted {
			if entries := d.asOf(now); entries < least {
				weakest, least = other, entries
			}
		}
		delete(ix.wanted, weakest)
	}
	ix.wanted[a.Clone()] = wanted
}

// build sorts a snapshot without holding up the writer, then replays what happened meanwhile.
// If it fails, a later request starts over.
func (st *Store) build(x index, s *Snapshot, displaced selector.Attribute) {
	for e := range s.All() {
		x.replace(nil, e)
	}
	// Asking for what no object has must not cost anyone else an index.
	if x.Len() == 0 && displaced.Kind != selector.None {
		return
	}
	replay := func(to *Snapshot) bool {
		events, ok := st.history.Read(nil, s.position, to.position)
		// Healing changes entries without an event.
		ok = ok && to.heals == s.heals
		for _, ev := range events {
			x.replace(ev.Before, ev.After)
		}
		s = to
		return ok
	}
	for range buildRounds {
		if latest := st.Latest(); latest.position-s.position <= maxLockedReplay/2 {
			break
		} else if !replay(latest) {
			return
		}
	}

	st.mu.Lock()
	defer st.mu.Unlock()
	latest := st.Latest()
	if latest.position-s.position > maxLockedReplay || !replay(latest) {
		return
	}
	st.draft.removeIndex(displaced)
	st.draft.indexes = append(st.draft.indexes, x)
	st.republish()
}

// dropIndexes goes through those that selectors caused, the least wanted first, and returns how many are left.
func (st *Store) dropIndexes(now time.Time, unwanted func(indexUse) bool) (left int) {
	st.indexer.mu.Lock()
	all := indexUses(st.Latest().indexes, now)
	st.indexer.mu.Unlock()
	for _, s := range all {
		if !unwanted(s) {
			left++
			continue
		}
		st.mu.Lock()
		st.draft.removeIndex(s.Attribute)
		st.republish()
		st.mu.Unlock()
	}
	return left
}

func (st *Store) evictIndexes(target int64) {
	st.dropIndexes(time.Now(), func(indexUse) bool { return st.indexAccount.Bytes() > target })
}
