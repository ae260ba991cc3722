package watchcache

import (
	"slices"
	"time"
)

const (
	// maxKept bounds the past snapshots of a cache. They share their entries with history, so
	// each costs only the tree nodes that have changed since.
	maxKept  = 16
	keptIdle = time.Minute

	// Rewind undoes freeUndos events, and undosPerEntry more for each entry that the list will
	// look at. It passes over skipsPerUndo times as many that do not concern the list.
	freeUndos     = 256
	undosPerEntry = 4
	skipsPerUndo  = 16
)

// keptSnapshot is a snapshot that some client is paging through.
type keptSnapshot struct {
	*Snapshot
	usedAt time.Time
}

// Keep says that the snapshot's revision will be asked for again soon.
func (c *Cache) Keep(s *Snapshot) {
	if s.partial {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.kept = slices.DeleteFunc(c.kept, func(k keptSnapshot) bool { return k.position == s.position })
	if len(c.kept) == maxKept {
		c.kept = slices.Delete(c.kept, 0, 1)
	}
	c.kept = append(c.kept, keptSnapshot{Snapshot: s, usedAt: time.Now()})
	c.activity.signal()
}

// At returns the snapshot of a revision, or nil if that is before history or after the latest
// snapshot. Unless it was kept, it costs as much as the events since the nearest one that was.
// Use Rewind if a client chose the revision.
func (c *Cache) At(revision int64) *Snapshot {
	past, since := c.forkAfter(revision)
	if past == nil {
		return nil
	}
	events, ok := c.history.read(nil, past.position, past.position+since)
	if !ok {
		return nil
	}
	past.undo(events)
	return past
}

// Rewind is At for one list, of at most limit entries unless that is 0. Only that selector may be
// used on the result. It is also nil if it would cost much more to make than the list itself.
func (c *Cache) Rewind(revision int64, selector *Selector, limit int64) *Snapshot {
	past, since := c.forkAfter(revision)
	if past == nil || since == 0 {
		return past
	}
	keys := int64(past.Count(selector, ""))
	candidates := keys
	best, indexed := past.narrowest(selector, selector.start)
	if indexed {
		candidates = int64(best.candidates)
	}
	maxEvents, maxUndos := rewindLimits(keys, candidates, limit, selector.weight > 0)
	if since > maxEvents {
		return nil
	}
	events, ok := c.history.read(nil, past.position, past.position+since)
	events = slices.DeleteFunc(events, func(ev *event) bool {
		return !selector.covers(ev.key()) || indexed && !ev.unreadable() && !best.term.holdsFor(ev.before) && !best.term.holdsFor(ev.after)
	})
	if !ok || int64(len(events)) > maxUndos {
		return nil
	}
	past.partial = int64(len(events)) < since
	past.indexes = slices.DeleteFunc(past.indexes, func(x index) bool { return !x.declared() && x.attribute != best.index.attribute })
	past.undo(events)
	return past
}

// rewindLimits returns how many events a list may look at, and how many of them it may undo.
// Its range has keys entries, of which an index leaves candidates. A filtered list may have to
// read past its limit, here and in etcd.
func rewindLimits(keys, candidates, limit int64, filtered bool) (events, undos int64) {
	if limit > 0 && !filtered {
		keys = min(keys, limit)
	}
	return skipsPerUndo * (freeUndos + keys), freeUndos + undosPerEntry*min(keys, candidates)
}

// forkAfter returns a snapshot that is labelled with the revision, but holds the nearest contents
// at or after it, and the number of events in between.
func (c *Cache) forkAfter(revision int64) (*Snapshot, int64) {
	latest := c.Snapshot()
	position, ok := c.history.after(revision)
	if !ok || revision > latest.revision {
		return nil, 0
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	nearest := latest
	for _, k := range c.kept {
		if k.position >= position && k.position < nearest.position {
			nearest = k.Snapshot
		}
	}
	return &Snapshot{contents: nearest.fork(), revision: revision, position: position, superseded: latest.superseded}, nearest.position - position
}

func (c *contents) undo(events []*event) {
	c.undone += int64(len(events))
	for _, ev := range slices.Backward(events) {
		c.set(ev.key(), ev.before)
	}
}

// dropKept forgets the snapshots that are idle, or that would hold entries which history has let go.
// It returns how many are left.
func (c *Cache) dropKept(now time.Time) int {
	start := c.history.extent().start
	c.mu.Lock()
	defer c.mu.Unlock()
	c.kept = slices.DeleteFunc(c.kept, func(k keptSnapshot) bool { return k.position < start || now.Sub(k.usedAt) > keptIdle })
	return len(c.kept)
}

// HistoryFloor returns the revision after which history is complete, and whether Backfill can still lower it.
func (c *Cache) HistoryFloor() (revision int64, open bool) {
	e := c.history.extent()
	return e.floor, !e.trimmed
}

// Backfill extends history backwards with every change in (floor, upTo], each with its Previous
// entry. It does nothing unless upTo is the open HistoryFloor. It is safe beside Apply.
func (c *Cache) Backfill(changes []Change, floor, upTo int64) {
	now := time.Now()
	events := make([]*event, len(changes))
	digest, _ := c.DigestAt(upTo)
	for i, change := range slices.Backward(changes) {
		digest += change.Previous.digest() - change.Entry.digest()
		events[i] = &event{before: change.Previous, after: change.Entry, revision: change.Revision, time: now, digestBefore: digest}
	}
	c.footprint.backfill(events, c.Snapshot())
	c.history.prepend(events, floor, upTo)
	c.settle()
	c.activity.signal()
}
