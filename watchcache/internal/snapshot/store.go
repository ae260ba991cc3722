// Package snapshot holds the entries of a resource as immutable snapshots, with their indexes.
package snapshot

import (
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/internal/worker"
	"github.com/crowsnest/crowsnest/watchcache/internal/entry"
	"github.com/crowsnest/crowsnest/watchcache/internal/history"
	"github.com/crowsnest/crowsnest/watchcache/internal/selector"
)

// ErrDiverged means that a change does not fit what the cache holds, so an earlier one was lost.
var ErrDiverged = errors.New("the cache has diverged from storage")

// Change is what one revision did to one key.
type Change struct {
	Key      string
	Revision int64
	// Entry is nil if the key was deleted.
	Entry *entry.Entry
	// Created is set if the key did not exist before.
	Created bool
	// Previous is only for Backfill. Apply knows what it replaces.
	Previous *entry.Entry
}

// Store makes the snapshots of one cache. The latest is behind one atomic pointer, so readers take no
// lock. Earlier ones are made on demand, by undoing history (past.go).
type Store struct {
	entries   *entry.Factory
	history   *history.History
	pins      func() []Pin
	published worker.Signal
	latest    atomic.Pointer[Snapshot]

	indexer                  indexer
	indexAccount, pinAccount *memory.Account

	mu     sync.Mutex // guards the fields below, publishing, and the forking of any snapshot
	draft  contents
	kept   []keptSnapshot // least recently used first
	closed bool
}

// Config is what a Store works with.
type Config struct {
	// Declared are the indexes that are always kept.
	Declared []selector.Attribute
	Entries  *entry.Factory
	History  *history.History
	Tracker  *memory.Tracker
	// Pins returns what others hold of old snapshots.
	Pins func() []Pin
	// Published is sent for each new snapshot.
	Published worker.Signal
}

// NewStore returns an empty store, ready for Load.
func NewStore(config Config) *Store {
	st := &Store{entries: config.Entries, history: config.History, published: config.Published, pins: config.Pins}
	st.indexer.wanted = map[selector.Attribute]demand{}
	st.indexAccount = config.Tracker.Open(memory.Indexes, st.evictIndexes)
	st.pinAccount = config.Tracker.Open(memory.Snapshots, st.evictPins)
	st.draft = contents{entries: newKeyTree(), unreadable: newKeyTree()}
	for _, a := range config.Declared {
		st.draft.indexes = append(st.draft.indexes, index{Attribute: a, tree: newTree()})
	}
	return st
}

// Load adds entries of the fill.
func (st *Store) Load(entries []*entry.Entry) {
	for _, e := range entries {
		st.replace(e)
	}
}

// replace is a change without an event.
func (st *Store) replace(e *entry.Entry) {
	st.entries.Hold(e)
	st.entries.Release(st.draft.set(e.Key(), e), nil)
}

// Start publishes what was loaded as the snapshot of the revision.
func (st *Store) Start(revision int64) {
	st.history.Start(revision)
	st.publish(st.draft.fork(), revision, 0)
}

// Latest is nil before Start.
func (st *Store) Latest() *Snapshot { return st.latest.Load() }

// Apply appends the changes to history, and publishes the revision. After an error nothing has changed.
func (st *Store) Apply(changes []Change, revision int64) ([]*history.Event, error) {
	st.mu.Lock()
	defer st.mu.Unlock()
	latest := st.Latest()
	if len(changes) == 0 {
		if revision > latest.revision {
			st.publish(latest.contents, revision, latest.position)
		}
		return nil, nil
	}
	now := time.Now()
	events := make([]*history.Event, len(changes))
	earliest := latest.revision + 1
	for i, change := range changes {
		digest := st.draft.digest
		before := st.draft.set(change.Key, change.Entry)
		var err error
		switch {
		case change.Revision < earliest || change.Revision > revision:
			err = fmt.Errorf("%w: %s changed at revision %d, outside [%d, %d]", ErrDiverged, change.Key, change.Revision, earliest, revision)
		case before != nil && change.Created:
			err = fmt.Errorf("%w: %s was created at revision %d, but is cached already", ErrDiverged, change.Key, change.Revision)
		case before == nil && (!change.Created || change.Entry == nil):
			err = fmt.Errorf("%w: %s changed at revision %d, but is not cached", ErrDiverged, change.Key, change.Revision)
		}
		if err != nil {
			st.draft = latest.fork()
			return nil, err
		}
		earliest = change.Revision
		events[i] = &history.Event{Before: before, After: change.Entry, Revision: change.Revision, Time: now, DigestBefore: digest}
	}
	st.publish(st.draft.fork(), revision, st.history.Append(events))
	return events, nil
}

// Heal puts a readable entry in the place of the unreadable one with the same key and revision,
// if that is still there. No event results, as no watcher that covers the key can be open.
func (st *Store) Heal(e *entry.Entry) {
	st.mu.Lock()
	defer st.mu.Unlock()
	latest := st.Latest()
	if old := latest.Get(e.Key()); old == nil || old.Readable() || old.Revision() != e.Revision() {
		return
	}
	st.replace(e)
	st.draft.heals++
	st.republish()
}

// republish is for a change to the draft that makes no new revision. It needs mu, as does publish.
func (st *Store) republish() {
	latest := st.Latest()
	st.publish(st.draft.fork(), latest.revision, latest.position)
}

func (st *Store) publish(frozen contents, revision, position int64) {
	if st.closed {
		return
	}
	s := &Snapshot{contents: frozen, revision: revision, position: position, superseded: make(chan struct{})}
	if old := st.latest.Swap(s); old != nil {
		close(old.superseded)
	}
	st.indexAccount.Set(s.indexBytes(false))
	st.published.Send()
}

// Expire drops the kept snapshots and the indexes that are idle, and brings the account of old snapshots
// up to date. It reports whether anything is left that could go idle.
func (st *Store) Expire(now time.Time) bool {
	left := st.dropKept(now) + st.dropIndexes(now, func(s indexUse) bool { return s.idle })
	st.evictPins(math.MaxInt64)
	return left > 0
}

// Close publishes no more. Snapshots stay valid.
func (st *Store) Close() {
	st.mu.Lock()
	defer st.mu.Unlock()
	st.closed, st.kept = true, nil
	st.indexAccount.Set(0)
	st.pinAccount.Set(0)
	if last := st.Latest(); last != nil {
		close(last.superseded)
	}
}
