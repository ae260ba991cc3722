package snapshot

import (
	"slices"
	"time"

	"github.com/crowsnest/crowsnest/watchcache/internal/entry"
	"github.com/crowsnest/crowsnest/watchcache/internal/history"
	"github.com/crowsnest/crowsnest/watchcache/internal/selector"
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
func (st *Store) Keep(s *Snapshot) {
	if s.partial {
		return
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	st.kept = slices.DeleteFunc(st.kept, func(k keptSnapshot) bool { return k.position == s.position })
	if len(st.kept) == maxKept {
		st.kept = slices.Delete(st.kept, 0, 1)
	}
	st.kept = append(st.kept, keptSnapshot{Snapshot: s, usedAt: time.Now()})
	st.published.Send()
}

// Rewind returns the snapshot of a revision, for one list of at most limit entries unless that is 0. Only
// that selector may be used on it. It is nil if the revision is before history or after the latest snapshot,
// or if it would cost much more to make than the list itself.
func (st *Store) Rewind(revision int64, sel *selector.Selector, limit int64) *Snapshot {
	past, since := st.forkAfter(revision)
	if past == nil || since == 0 {
		return past
	}
	keys := int64(past.Count(sel, ""))
	candidates := keys
	best, indexed := past.narrowest(sel, sel.Start)
	if indexed {
		candidates = int64(best.candidates)
	}
	maxEvents, maxUndos := rewindLimits(keys, candidates, limit, sel.Weight > 0)
	if since > maxEvents {
		return nil
	}
	events, ok := st.history.Read(nil, past.position, past.position+since)
	events = slices.DeleteFunc(events, func(ev *history.Event) bool {
		return !sel.Covers(ev.Key()) || indexed && !ev.Unreadable() && !best.term.HoldsFor(ev.Before) && !best.term.HoldsFor(ev.After)
	})
	if !ok || int64(len(events)) > maxUndos {
		return nil
	}
	past.partial = int64(len(events)) < since
	past.indexes = slices.DeleteFunc(past.indexes, func(x index) bool { return !x.declared() && x.Attribute != best.index.Attribute })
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
func (st *Store) forkAfter(revision int64) (*Snapshot, int64) {
	latest := st.Latest()
	position, _, ok := st.history.After(revision)
	if !ok || revision > latest.revision {
		return nil, 0
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	nearest := latest
	for _, k := range st.kept {
		if k.position >= position && k.position < nearest.position {
			nearest = k.Snapshot
		}
	}
	return &Snapshot{contents: nearest.fork(), revision: revision, position: position, superseded: latest.superseded}, nearest.position - position
}

func (c *contents) undo(events []*history.Event) {
	c.undone += int64(len(events))
	for _, ev := range slices.Backward(events) {
		c.set(ev.Key(), ev.Before)
	}
}

// dropKept forgets the snapshots that are idle, or that would hold entries which history has let go.
// It returns how many are left.
func (st *Store) dropKept(now time.Time) int {
	start := st.history.Extent().Start
	st.mu.Lock()
	defer st.mu.Unlock()
	st.kept = slices.DeleteFunc(st.kept, func(k keptSnapshot) bool { return k.position < start || now.Sub(k.usedAt) > keptIdle })
	return len(st.kept)
}

// Backfill extends history backwards with every change in (floor, upTo], each with its Previous
// entry. It does nothing unless history is open and begins at upTo. It is safe beside Apply.
func (st *Store) Backfill(changes []Change, floor, upTo int64) {
	now, latest := time.Now(), st.Latest()
	events := make([]*history.Event, len(changes))
	digest, _ := st.DigestAt(upTo)
	for i, change := range slices.Backward(changes) {
		digest += change.Previous.Digest() - change.Entry.Digest()
		events[i] = &history.Event{Before: change.Previous, After: change.Entry, Revision: change.Revision, Time: now, DigestBefore: digest}
	}
	st.history.Prepend(events, floor, upTo, func(e *entry.Entry) bool { return latest.Get(e.Key()) == e })
}

// DigestAt returns the digest of the whole resource at a revision, unless that is before history or
// after the latest snapshot.
func (st *Store) DigestAt(revision int64) (uint64, bool) {
	latest := st.Latest()
	_, next, ok := st.history.After(revision)
	switch {
	case !ok || revision > latest.revision:
		return 0, false
	case next != nil:
		return next.DigestBefore, true
	}
	return latest.digest, true
}
