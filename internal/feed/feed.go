// Package feed is what a cache needs of a store: a resource's content at one revision, and then every
// later revision, whole and in order, across broken watches.
//
// A [Driver] does the reading: package etcd3 has one for etcd, and package backend one for any
// storage.Interface. A [Feed] runs it ahead of its one consumer, so that slow decoding does not let
// compaction overtake it.
package feed

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"sync"
	"time"
	"unsafe"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/internal/schedule"
	"github.com/crowsnest/crowsnest/internal/worker"
	"github.com/crowsnest/crowsnest/ringbuffer"
)

var (
	// ErrRestored means that the revisions seen so far belong to another history than the store's.
	ErrRestored = errors.New("the store was restored or replaced")
	// ErrCompacted means that the store no longer has a revision that was needed.
	ErrCompacted = errors.New("the store has compacted a revision that is needed")
	// ErrOutOfOrder means that the store sent a change after its revision was complete.
	ErrOutOfOrder = errors.New("the store sent a change out of order")
)

// Source is a resource's uncached storage, with what a cache needs on top of that.
type Source interface {
	storage.Interface
	// Follow starts a feed, which charges the values that it holds to the account.
	Follow(context.Context, *memory.Account) *Feed
	// Decode makes an object of a record that is not a deletion. It may call a KMS or a conversion webhook.
	Decode(context.Context, Record) (runtime.Object, error)
	// ReadError is the answer to a request that covers keys on which Decode failed, or nil if there are none.
	ReadError(failures iter.Seq2[string, error]) error
	// Scheduler paces the background work of all caches that share this store's revisions.
	Scheduler() *schedule.Scheduler
	// WhyNoCompaction returns why the server cannot do its part in compaction, or nil.
	WhyNoCompaction() error
	// Close is for when its feeds have stopped.
	Close()
}

// Driver reads one resource for one feed.
type Driver interface {
	// Scan hands visit what is under a key now, a few megabytes at a time, and returns that revision.
	Scan(ctx context.Context, key string, recursive bool, visit func([]Record) error) (int64, error)
	// Watch reports every change after the revision to the feed, until that is impossible or ctx ends.
	Watch(ctx context.Context, after int64, to Writer) error
	// CurrentRevision returns one that the store had at some moment during the call.
	CurrentRevision(context.Context) (int64, error)
	// RequestProgress asks the watch how far it has come. The request may get lost.
	RequestProgress()
	// WhyNoProgress returns why such requests are of no use, or nil. A quiet feed then cannot tell that it is current.
	WhyNoProgress() error
}

// Archive is a Driver that can read earlier revisions, which audits and backfills need.
type Archive interface {
	// Keys hands visit the records of a revision, in key order and without values. pageKeys says how
	// many keys from one on, up to limit, have values of at most that many bytes.
	Keys(ctx context.Context, revision int64, pageKeys func(from string, bytes, limit int64) int64, visit func([]Record) error) error
	// Past reads the changes in (after, upTo], with their previous values. It keeps the latest whole
	// revisions that fit in maxBytes and the budget, and returns the revision after which they are complete.
	Past(ctx context.Context, after, upTo, maxBytes int64) ([]Record, int64, error)
}

// Record is one key at one revision, as the store gave it.
type Record struct {
	Key      string
	Revision int64
	// Unless the record is a deletion it has a stored Value, or an Object that takes ObjectSize bytes.
	Value      []byte
	Object     runtime.Object
	ObjectSize int
	// Created and Deleted are set if the key began or ended at this revision.
	Created, Deleted bool
	// Previous is what the key held before. Only Archive.Past sets it.
	Previous *Record
}

// Size is roughly the memory that the record holds.
func (r *Record) Size() int64 {
	size := int64(int(unsafe.Sizeof(*r)) + len(r.Key) + len(r.Value) + r.ObjectSize)
	if r.Previous != nil {
		size += r.Previous.Size()
	}
	return size
}

func sizeOf(records []Record) (bytes int64) {
	for i := range records {
		bytes += records[i].Size()
	}
	return bytes
}

// Kind says what a [Message] means. A feed gives any number of Fill messages, one Filled, and then
// Changes and Resumed for as long as it lasts.
type Kind int

const (
	// Fill carries part of the resource's content.
	Fill Kind = iota
	// Filled says that the content is complete and is that of Revision, and that the store has
	// accepted the watch from there.
	Filled
	// Changes carries every change since the message before, up to and including all of Revision.
	// It has no records if there were none.
	Changes
	// Resumed says that the watch broke and goes on. If the store was restored meanwhile and has
	// already passed the old revision, only comparing content shows it: this is the time to do so.
	Resumed
)

// Message is one step of a feed.
type Message struct {
	Kind     Kind
	Records  []Record
	Revision int64

	bytes  int64
	breaks int64 // for Resumed: how often the watch had broken
}

// Config describes a feed.
type Config struct {
	// Store is what the store is called in logs and in the status view.
	Store string
	// Prefix starts all of the resource's keys.
	Prefix   string
	Timeline *Timeline
	// Account is charged for the values that the feed holds.
	Account *memory.Account
	// LogInterval is the least time between two log lines about one outage.
	LogInterval time.Duration
}

// Feed lasts until Stop, the end of its context, or an error from Next.
type Feed struct {
	Config
	driver          Driver
	stop            func()
	pushed, drained worker.Signal
	readAhead       int64   // belongs to the driver
	taken           Message // what Next returned last, without records; it is still charged

	mu       sync.Mutex // guards the fields below
	messages ringbuffer.Buffer[*Message]
	queued   int64 // their bytes
	err      error // that follows them
	received int64 // the last revision that the store has sent
	filled   bool
	outage   error // why there is no watch, or nil
	loggedAt time.Time
	// The feed is intact while the consumer has dealt with as many breaks as there were.
	breaks, breaksHandled int64
	pace                  Pace
}

// Start starts the fill.
func Start(ctx context.Context, driver Driver, config Config) *Feed {
	f := newFeed(driver, config)
	ctx, cancel := f.Timeline.Bind(ctx)
	var wg sync.WaitGroup
	wg.Go(func() {
		revision, err := f.Scan(ctx, f.Prefix, true, func(records []Record) error { return f.push(ctx, Message{Kind: Fill, Records: records}) })
		if err == nil {
			f.locked(func() { f.received = revision })
			err = driver.Watch(ctx, revision, Writer{f, ctx})
		}
		f.locked(func() { f.breaks, f.err = f.breaks+1, cmp.Or(context.Cause(ctx), err) })
		f.pushed.Send()
	})
	f.stop = func() {
		cancel()
		wg.Wait()
	}
	return f
}

func newFeed(driver Driver, config Config) *Feed {
	return &Feed{Config: config, driver: driver, pushed: worker.NewSignal(), drained: worker.NewSignal(), readAhead: usualReadAhead, stop: func() {}}
}

func (f *Feed) locked(do func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	do()
}

// Next waits for the next message. Calling it tells the feed that the one before has been dealt
// with. An error is final: what follows can only be had from a new feed.
func (f *Feed) Next() (Message, error) {
	if f.taken.Kind == Resumed {
		f.locked(func() { f.breaksHandled = f.taken.breaks })
	}
	f.Account.Add(-f.taken.bytes)
	message, err := f.pop()
	f.taken = Message{Kind: message.Kind, breaks: message.breaks, bytes: message.bytes}
	if restored := f.Restored(); restored != nil {
		return Message{}, restored
	}
	return message, err
}

// Stop is for the consumer to call, once. It returns when the feed's goroutine has.
func (f *Feed) Stop() {
	f.stop()
	f.locked(func() {
		f.Account.Add(-f.queued - f.taken.bytes)
		f.messages = ringbuffer.Buffer[*Message]{}
	})
}

// Scan and Current are the driver's, but fail if their revisions cannot be compared with the feed's.
func (f *Feed) Scan(ctx context.Context, key string, recursive bool, visit func([]Record) error) (int64, error) {
	revision, err := f.driver.Scan(ctx, key, recursive, visit)
	return revision, cmp.Or(f.Restored(), err)
}

// Current returns the store's current revision.
func (f *Feed) Current(ctx context.Context) (int64, error) {
	revision, err := f.driver.CurrentRevision(ctx)
	return revision, cmp.Or(err, f.Restored())
}

// Archive returns nil if the driver is none.
func (f *Feed) Archive() Archive {
	archive, _ := f.driver.(Archive)
	return archive
}

// Restored returns ErrRestored once it is known that what the feed delivered is not the store's any more.
func (f *Feed) Restored() error { return f.Timeline.Err() }

// Intact reports whether the watch is up, and the consumer is past every Resumed message.
func (f *Feed) Intact() (intact bool) {
	f.locked(func() { intact = f.breaks == f.breaksHandled })
	return intact && f.Restored() == nil
}

// Outage returns why the feed has no watch just now, or nil.
func (f *Feed) Outage() (cause error) {
	f.locked(func() { cause = f.outage })
	return cause
}

// Received is the last revision that the store has sent, which Next may have yet to return.
func (f *Feed) Received() (revision int64) {
	f.locked(func() { revision = f.received })
	return revision
}

// WhyNoProgress is the driver's.
func (f *Feed) WhyNoProgress() error { return f.driver.WhyNoProgress() }

// RequestProgress asks for a message that reaches the revision, unless one has arrived. Whoever waits
// for that repeats the call after the time that it returns.
func (f *Feed) RequestProgress(revision int64) (again time.Duration) {
	send, useful := false, f.WhyNoProgress() == nil
	f.locked(func() {
		if again = idleInterval; useful && f.received < revision {
			send, again = f.pace.Allow(Need{Wanted: revision, Received: f.received, Known: f.Timeline.Highest()}, time.Now())
		}
	})
	if send {
		f.driver.RequestProgress()
	}
	return again
}
