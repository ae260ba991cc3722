package snapshot

import (
	"cmp"
	"math"
	"slices"

	"github.com/crowsnest/crowsnest/internal/btree"
)

// leafItems is how many items one write copies of a tree that an older snapshot shares.
const leafItems = btree.Degree * 3 / 2

// Pin is an old snapshot that somebody holds.
type Pin struct {
	// position and dropped are those of the published snapshot that it is, or was made from.
	position, dropped int64
	// own is the entries and nodes that only this holder has.
	own int64
	// release makes the holder let go. It is nil for a kept snapshot.
	release func()
}

// Pin describes a holder of the snapshot, who has that many bytes of its own beside it. A holder of
// no snapshot passes nil.
func (s *Snapshot) Pin(own int64, release func()) Pin {
	if s == nil {
		return Pin{position: math.MaxInt64, dropped: math.MaxInt64, own: own, release: release}
	}
	return Pin{position: s.position, dropped: s.dropped, own: own, release: release}
}

// pinCosts is what an old snapshot can hold that a newer one does not.
type pinCosts struct {
	// perEvent is the nodes that one change copies, and whole all the nodes that there are.
	perEvent, whole int64
	// indexes is all that selectors can cause.
	indexes int64
}

func (p pinCosts) nodes(events int64) int64 { return min(events*p.perEvent, p.whole) }

// affordable returns how many of the pins, which are newest first, fit in the target, and their
// cost. Each holds the nodes that were copied, and the indexes that were dropped, between it and the next newer.
func (p pinCosts) affordable(pins []Pin, newer Pin, target int64) (n int, cost int64) {
	for ; n < len(pins); n++ {
		older := Pin{position: min(pins[n].position, newer.position), dropped: min(pins[n].dropped, newer.dropped)}
		more := p.nodes(newer.position-older.position) + min(newer.dropped-older.dropped, p.indexes) + pins[n].own
		if cost+more > target {
			break
		}
		newer, cost = older, cost+more
	}
	return n, cost
}

// evictPins brings the account up to date, after releasing what does not fit in the target. Kept
// snapshots go first, as they can be made again.
func (st *Store) evictPins(target int64) {
	held := st.pins()
	st.mu.Lock()
	latest := st.Latest()
	costs := pinCosts{
		perEvent: treeBytes(1+len(latest.indexes)) * leafItems,
		whole:    latest.TreeBytes() + latest.indexBytes(false),
		indexes:  maxIndexes * treeBytes(latest.entries.Len()),
	}
	var pins []Pin
	var n int
	var cost int64
	for ; ; st.kept = slices.Delete(st.kept, 0, 1) {
		pins = slices.Clone(held)
		for _, k := range st.kept {
			pins = append(pins, Pin{position: k.position + k.undone, dropped: k.dropped, own: costs.nodes(k.undone)})
		}
		slices.SortFunc(pins, func(a, b Pin) int {
			return cmp.Or(cmp.Compare(b.position, a.position), cmp.Compare(b.dropped, a.dropped))
		})
		if n, cost = costs.affordable(pins, latest.Pin(0, nil), target); n == len(pins) || len(st.kept) == 0 {
			break
		}
	}
	if !st.closed {
		st.pinAccount.Set(cost)
	}
	st.mu.Unlock()
	for _, p := range pins[n:] {
		p.release()
	}
}
