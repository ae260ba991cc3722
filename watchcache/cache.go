package watchcache

import (
	"errors"
	"fmt"
	"iter"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/internal/telemetry"
)

// ErrDiverged means that a change does not fit what the cache holds, so an earlier one was lost.
var ErrDiverged = errors.New("the cache has diverged from storage")

// Config describes a cache. Every field is required, unless it says otherwise.
type Config struct {
	Resource schema.GroupResource
	// Prefix starts every key, and ends with a slash.
	Prefix   string
	NewFunc  func() runtime.Object
	GetAttrs storage.AttrFunc
	// ReadError makes the error for a request that covers unreadable keys, or nil if there are none.
	ReadError func(iter.Seq2[string, error]) error
	Budget    *Budget
	// Unpacked, which is optional, keeps objects as they were decoded.
	Unpacked bool
	// Confidential, which is optional, keeps an object's bytes from outliving its history as a part of
	// another's: it is packed by itself, and bytes that it shares with neighbours are not kept.
	Confidential bool

	// History keeps events for HistoryWindow, and the last HistoryMinEvents for longer, but never
	// more than HistoryMaxEvents or its share of the budget.
	HistoryWindow    time.Duration
	HistoryMinEvents int
	HistoryMaxEvents int

	BookmarkInterval time.Duration
	// BookmarkDelay, which is optional, is how old a revision without events must be for a bookmark to name it.
	BookmarkDelay time.Duration
	// BookmarksDue, which may be nil, is called about once a second while some watcher's bookmark
	// is at most two seconds away. That is the time to Apply a recent revision. It is called under
	// no lock, from any goroutine, and must not block.
	BookmarksDue func()

	// MaxWatchers bounds the watchers, and with that each user's share of them: see Cache.Watch.
	MaxWatchers int
	// Indexes, which may be nil, are always kept. They are named by storage.LabelIndex and storage.FieldIndex.
	Indexes []string
}

// Change is what one revision did to one key.
type Change struct {
	Key      string
	Revision int64
	// Entry is nil if the key was deleted.
	Entry *Entry
	// Created is set if the key did not exist before.
	Created bool
	// Previous is only for Backfill. Apply knows what it replaces.
	Previous *Entry
}

// Cache is one resource, from one fill onwards. To start over, make a new one.
//
// Its writer calls Load until the fill is complete, then Start, then Apply, and in the end Close.
// Once Start has returned, all other methods are safe for concurrent use.
type Cache struct {
	config     Config
	objectType reflect.Type
	everything *Selector
	footprint  footprint
	repacker   repacker
	origin     *origin
	accounts   accounts

	snapshot   atomic.Pointer[Snapshot]
	history    *history
	dispatcher *dispatcher

	// undispatched counts the calls of Apply that dispatch has yet to answer. A goroutine
	// dispatches for as long as it is not zero.
	undispatched atomic.Int64
	activity     activity
	stop         chan struct{}
	wg           sync.WaitGroup

	indexer indexer

	mu     sync.Mutex // guards the fields below, publishing, and the forking of any snapshot
	draft  contents
	kept   []keptSnapshot // least recently used first
	closed bool
}

// New returns an empty cache, ready for Load.
func New(config Config) *Cache {
	c := &Cache{
		config:     config,
		objectType: reflect.TypeOf(config.NewFunc()),
		indexer:    indexer{wanted: map[attribute]demand{}},
		activity:   make(activity, 1),
		stop:       make(chan struct{}),
		draft:      contents{entries: newKeyTree(), unreadable: newKeyTree()},
	}
	c.origin = newOrigin(config.Budget, telemetry.Acquire(config.Resource), c.activity)
	c.origin.confidential = config.Confidential
	c.history = &history{window: config.HistoryWindow, minEvents: config.HistoryMinEvents, maxEvents: config.HistoryMaxEvents, activity: c.activity}
	c.startPacking()
	c.everything = keySelector(config.Prefix, true)
	declared := declaredAttributes(config.Indexes)
	for _, a := range declared {
		c.draft.indexes = append(c.draft.indexes, index{attribute: a, tree: newTree()})
	}
	c.dispatcher = newDispatcher(config, declared, c.history, c.origin.metrics, c.activity)
	c.history.undispatched, c.history.retention = &c.dispatcher.position, c.dispatcher.retention
	books := config.Budget.ledger
	c.history.account = books.Open(c.history.giveWay)
	c.accounts = accounts{indexes: books.Open(c.shrinkIndexes), snapshots: books.Open(c.shrinkSnapshots), incoming: books.OpenFirm()}
	return c
}

// Load adds entries of the fill.
func (c *Cache) Load(entries []*Entry) {
	for _, e := range entries {
		c.footprint.replace(c.draft.set(e.key, e), e)
	}
}

// Start publishes what was loaded as the snapshot of the revision.
func (c *Cache) Start(revision int64) {
	c.history.floor, c.dispatcher.revision = revision, revision
	c.publish(c.draft.fork(), revision, 0)
	c.wg.Go(c.keepUp)
}

// Snapshot returns the latest snapshot.
func (c *Cache) Snapshot() *Snapshot { return c.snapshot.Load() }

// Everything returns the selector of the whole resource.
func (c *Cache) Everything() *Selector { return c.everything }

// Apply takes the cache to the revision. The changes are all those since the last call, in order.
// After an error the cache stays at its last snapshot, and must be closed.
func (c *Cache) Apply(changes []Change, revision int64) error {
	events, err := c.apply(changes, revision)
	if err != nil || len(events) == 0 {
		return err
	}
	c.origin.metrics.Received.Add(float64(len(changes)))
	if !c.dispatcher.skipTo(c.Snapshot()) && c.undispatched.Add(1) == 1 {
		c.wg.Go(c.dispatch)
	}
	for _, ev := range events {
		if ev.before != nil {
			ev.before.shelf.Clear()
		}
	}
	// Only when history is full of undispatched events does the writer wait for fan-out.
	if c.settle(); c.history.clogged.Swap(false) {
		c.dispatcher.advance(c.Snapshot())
		c.settle()
	}
	return nil
}

// settle enforces the bounds on memory. The caller must hold no lock.
func (c *Cache) settle() {
	c.history.limitEvents()
	c.config.Budget.ledger.Settle()
}

func (c *Cache) apply(changes []Change, revision int64) ([]*event, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	latest := c.Snapshot()
	if len(changes) == 0 {
		if revision > latest.revision {
			c.publish(latest.contents, revision, latest.position)
		}
		return nil, nil
	}
	now := time.Now()
	events := make([]*event, len(changes))
	earliest := latest.revision + 1
	for i, change := range changes {
		digest := c.draft.digest
		before := c.draft.set(change.Key, change.Entry)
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
			c.draft = latest.fork()
			return nil, err
		}
		earliest = change.Revision
		events[i] = &event{before: before, after: change.Entry, revision: change.Revision, time: now, digestBefore: digest}
	}
	c.footprint.apply(events)
	c.publish(c.draft.fork(), revision, c.history.append(events))
	return events, nil
}

// Heal puts a readable entry in the place of the unreadable one with the same key and revision,
// if that is still there. No event results, as no watcher that covers the key can be open.
func (c *Cache) Heal(e *Entry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	latest := c.Snapshot()
	if old := latest.Get(e.key); old == nil || old.unreadable == nil || old.revision != e.revision {
		return
	}
	c.footprint.replace(c.draft.set(e.key, e), e)
	c.draft.heals++
	c.publish(c.draft.fork(), latest.revision, latest.position)
}

func (c *Cache) publish(frozen contents, revision, position int64) {
	if c.closed {
		return
	}
	s := &Snapshot{contents: frozen, revision: revision, position: position, superseded: make(chan struct{})}
	if old := c.snapshot.Swap(s); old != nil {
		close(old.superseded)
	}
	c.chargeIndexes()
	c.activity.signal()
}

func (c *Cache) dispatch() {
	for calls := c.undispatched.Load(); calls > 0; calls = c.undispatched.Add(-calls) {
		c.dispatcher.advance(c.Snapshot())
	}
}

// Close ends every watch, with cause or, if that is nil, in a way that lets the client resume
// elsewhere. Snapshots stay valid. Call it once.
func (c *Cache) Close(cause error) {
	close(c.stop)
	c.wg.Wait()
	c.mu.Lock()
	c.closed, c.kept = true, nil
	c.accounts.indexes.Set(0)
	c.accounts.snapshots.Set(0)
	c.mu.Unlock()
	if last := c.Snapshot(); last != nil {
		c.dispatcher.advance(last)
		close(last.superseded)
	}
	c.dispatcher.close(cause)
	c.dispatcher.retention.close()
	c.dispatcher.backlogs.close()
	c.history.close()
	c.origin.close()
	c.accounts.indexes.Close()
	c.accounts.snapshots.Close()
	c.origin.metrics.Release()
}
