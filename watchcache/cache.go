// Package watchcache holds one resource in memory, and serves reads and watches from it. It knows
// nothing of etcd or the network, and is a building block of package cacher.
//
// One writer fills a [Cache] and then applies whole revisions. Its parts are packages, of which each
// imports only those before it:
//
//	entry     one version of one object, packed
//	selector  which entries a request is about
//	history   recent events
//	snapshot  all entries at one revision, with their indexes
//	fanout    the watchers, and the sending of events to them
package watchcache

import (
	"context"
	"iter"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/internal/encoded"
	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/internal/worker"
	"github.com/crowsnest/crowsnest/watchcache/internal/entry"
	"github.com/crowsnest/crowsnest/watchcache/internal/fanout"
	"github.com/crowsnest/crowsnest/watchcache/internal/history"
	"github.com/crowsnest/crowsnest/watchcache/internal/selector"
	"github.com/crowsnest/crowsnest/watchcache/internal/snapshot"
)

type (
	// Entry is one key at one revision.
	Entry = entry.Entry
	// Selector says which entries a request is about.
	Selector = selector.Selector
	// Snapshot is the resource at one revision.
	Snapshot = snapshot.Snapshot
	// Change is what one revision did to one key.
	Change = snapshot.Change
	// WatchRequest says what a watch is to deliver.
	WatchRequest = fanout.Request
	// Watcher is one client's watch.
	Watcher = fanout.Watcher

	// Scratch makes entries that belong to one list.
	Scratch = entry.Scratch

	// ObjectConfig, HistoryLimits and WatchOptions are the parts of a Config.
	ObjectConfig  = entry.Config
	HistoryLimits = history.Limits
	WatchOptions  = fanout.Options
)

// ErrDiverged means that a change does not fit what the cache holds, so an earlier one was lost.
var ErrDiverged = snapshot.ErrDiverged

// NewSelector selects the key, or if recursive all keys under it, filtered by the predicate.
func NewSelector(key string, recursive bool, predicate storage.SelectionPredicate) (*Selector, error) {
	return selector.New(key, recursive, predicate)
}

// NewUnreadable makes an entry for a value that could not be decoded.
func NewUnreadable(key string, revision int64, stored []byte, err error) *Entry {
	return entry.NewUnreadable(key, revision, stored, err)
}

// NewStandalone makes an entry that belongs to no cache. It keeps obj, which the caller gives up.
func NewStandalone(key string, revision int64, obj runtime.Object) *Entry {
	return entry.NewStandalone(key, revision, obj)
}

// NewScratch returns one for a list. onMismatch is called if packing fails a check.
func NewScratch(config ObjectConfig, onMismatch func()) *Scratch {
	return entry.NewScratch(config, onMismatch)
}

// Objects yields readable entries as the store of encoded bytes takes them.
func Objects(entries []*Entry) iter.Seq[encoded.Object] { return entry.Objects(slices.Values(entries)) }

// Failures yields the key and error of each entry that is unreadable.
func Failures(entries iter.Seq[*Entry]) iter.Seq2[string, error] { return entry.Failures(entries) }

// Config describes a cache.
type Config struct {
	ObjectConfig
	WatchOptions
	History HistoryLimits
	// Indexes, which may be nil, are always kept. They are named by storage.LabelIndex and storage.FieldIndex.
	Indexes []string
	Budget  *memory.Budget
	// EncodedIdle is how long the frames of events are kept without use.
	EncodedIdle time.Duration
	Metrics     *telemetry.Resource
}

// Cache is one resource, from one fill onwards. To start over, make a new one.
//
// Its writer calls Load until the fill is complete, then Start, then Apply, and in the end Close.
// Once Start has returned, all other methods are safe for concurrent use.
type Cache struct {
	config   Config
	tracker  *memory.Tracker
	incoming *memory.Account

	entries    *entry.Factory
	lender     *entry.Lender
	encoded    *encoded.Store
	history    *history.History
	snapshots  *snapshot.Store
	dispatcher *fanout.Dispatcher

	// One goroutine dispatches for as long as there are events, and another does the maintenance.
	dispatching *worker.Queue[struct{}]
	maintaining sync.WaitGroup
	activity    worker.Signal
	ctx         context.Context
	stop        context.CancelFunc
}

// New returns an empty cache, ready for Load.
func New(config Config) *Cache {
	c, metrics, declared := &Cache{config: config, activity: worker.NewSignal()}, config.Metrics, selector.Declared(config.Indexes)
	c.ctx, c.stop = context.WithCancel(context.Background())
	c.tracker = config.Budget.Track(c.activity)
	c.incoming = c.tracker.Open(memory.Incoming, nil)
	c.entries = entry.NewFactory(config.ObjectConfig, c.tracker, metrics.PackingMismatch)
	c.lender = entry.NewLender(c.tracker, metrics.DecodedHits, metrics.DecodedMisses)
	c.encoded = encoded.NewStore(encoded.Config{
		Idle: config.EncodedIdle, Confidential: config.Confidential, FrameHits: metrics.FrameHits, FrameMisses: metrics.FrameMisses,
	}, c.tracker)
	evictHistory := func(target int64) { c.dropHistory(history.OverBytes(target, time.Now())) }
	c.history = history.New(config.History, c.tracker.Open(memory.History, evictHistory), c.entries)
	c.snapshots = snapshot.NewStore(snapshot.Config{
		Declared: declared, Entries: c.entries, History: c.history, Tracker: c.tracker, Published: c.activity,
		Pins: func() []snapshot.Pin { return c.dispatcher.Pins() },
	})
	c.dispatcher = fanout.New(fanout.Config{
		Options: config.WatchOptions, NewFunc: config.NewFunc, Declared: declared, Limits: config.History,
		History: c.history, Snapshots: c.snapshots, Encoded: c.encoded, Tracker: c.tracker, Metrics: metrics, Activity: c.activity,
	})
	c.dispatching = worker.NewQueue(c.ctx, func([]struct{}) []struct{} {
		c.dispatcher.Dispatch()
		return nil
	})
	return c
}

// NewEntry makes an entry of obj, which the caller gives up. storedSize is 0 if it is not known. It is
// safe for concurrent use at any time.
func (c *Cache) NewEntry(key string, revision int64, storedSize int, obj runtime.Object) (*Entry, error) {
	var other *Entry
	if s := c.Snapshot(); s != nil {
		other = s.Get(key)
	}
	return c.entries.New(key, revision, storedSize, obj, other)
}

// Incoming is the account for values on their way into the cache.
func (c *Cache) Incoming() *memory.Account { return c.incoming }

// Load adds entries of the fill.
func (c *Cache) Load(entries []*Entry) { c.snapshots.Load(entries) }

// Start publishes what was loaded as the snapshot of the revision.
func (c *Cache) Start(revision int64) {
	c.snapshots.Start(revision)
	c.maintaining.Go(c.maintain)
}

// Apply takes the cache to the revision. The changes are all those since the last call, in order.
// After an error the cache stays at its last snapshot, and must be closed.
func (c *Cache) Apply(changes []Change, revision int64) error {
	events, err := c.snapshots.Apply(changes, revision)
	if err != nil || len(events) == 0 {
		return err
	}
	c.config.Metrics.Received.Add(float64(len(events)))
	if !c.dispatcher.SkipIfUnwatched() {
		c.dispatching.Add(struct{}{})
	}
	for _, ev := range events {
		if ev.Before != nil {
			c.encoded.Supersede(ev.Before.Slot())
		}
	}
	c.enforceLimits()
	// Only when undispatched events keep history from shrinking does the writer wait for them.
	if h := c.history.Extent(); h.Start >= c.dispatcher.Position() && (h.Events > c.config.History.MaxEvents || c.tracker.Used() > c.tracker.Limit()) {
		c.dispatcher.Dispatch()
		c.enforceLimits()
	}
	return nil
}

// Heal puts a readable entry in the place of the unreadable one with the same key and revision.
func (c *Cache) Heal(e *Entry) { c.snapshots.Heal(e) }

// Backfill extends history backwards with every change in (floor, upTo], each with its Previous
// entry. It does nothing unless upTo is the open HistoryFloor.
func (c *Cache) Backfill(changes []Change, floor, upTo int64) {
	c.snapshots.Backfill(changes, floor, upTo)
	c.enforceLimits()
}

// enforceLimits must be called without any lock.
func (c *Cache) enforceLimits() {
	c.dropHistory(history.TooMany)
	c.tracker.Enforce()
}

func (c *Cache) dropHistory(rule history.Rule) {
	c.dispatcher.DropHistory(rule, func(e *Entry) { c.encoded.Retire(e.Slot()) })
}

// Close ends every watch, with cause or, if that is nil, in a way that lets the client resume
// elsewhere. Snapshots stay valid. Call it once.
func (c *Cache) Close(cause error) {
	c.stop()
	c.maintaining.Wait()
	c.dispatching.Wait()
	c.snapshots.Close()
	c.dispatcher.Close(cause)
	c.history.Close()
	c.dropHistory(history.All)
	c.encoded.Close()
	c.tracker.Close()
}
