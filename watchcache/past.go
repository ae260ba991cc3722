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
)

// keptSnapshot is a snapshot that some client is paging through.
type keptSnapshot struct {
	*Snapshot
	usedAt time.Time
}

// Keep says that the snapshot's revision will be asked for again soon.
func (c *Cache) Keep(s *Snapshot) {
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
func (c *Cache) At(revision int64) *Snapshot {
	latest := c.Snapshot()
	position, ok := c.history.after(revision)
	if !ok || revision > latest.revision {
		return nil
	}
	c.mu.Lock()
	nearest := latest
	for _, k := range c.kept {
		if k.position >= position && k.position < nearest.position {
			nearest = k.Snapshot
		}
	}
	past := &Snapshot{contents: nearest.fork(), revision: revision, position: position, superseded: latest.superseded}
	c.mu.Unlock()

	events, ok := c.history.read(nil, position, nearest.position)
	if !ok {
		return nil
	}
	for _, ev := range slices.Backward(events) {
		past.set(ev.key(), ev.before)
	}
	return past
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
	for i, change := range changes {
		events[i] = &event{before: change.Previous, after: change.Entry, revision: change.Revision, time: now}
	}
	c.history.prepend(events, floor, upTo)
	c.history.shrink(c.dispatcher.position.Load())
	c.activity.signal()
}
