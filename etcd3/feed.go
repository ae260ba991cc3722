package etcd3

import (
	"context"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"k8s.io/apiserver/pkg/storage/etcd3/metrics"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/ledger"
)

// BatchKind says what a [Batch] means. A feed gives any number of Fill batches, one Filled,
// and then Changes and Resumed for as long as it lasts.
type BatchKind int

const (
	// Fill carries part of the resource's content, in key order.
	Fill BatchKind = iota
	// Filled says that the content is complete and is that of Revision, and that etcd has
	// confirmed the watch from there.
	Filled
	// Changes carries every change since the batch before, up to and including all of Revision.
	// It has no records if there were none.
	Changes
	// Resumed says that the stream broke and goes on. If etcd was restored meanwhile and has
	// already passed the old revision, only comparing content shows it: this is the time to do so.
	Resumed
)

// Batch is one step of a feed.
type Batch struct {
	Kind     BatchKind
	Records  []Record
	Revision int64

	bytes  int64
	breaks int64 // for Resumed: how often the stream had broken
}

// Feed is a resource's content followed by its changes. It reads ahead of its one consumer, so
// that slow decoding does not let compaction overtake it.
type Feed struct {
	store *Store
	watch rangeWatch
	queue *batchQueue
	stop  func()

	received atomic.Int64 // the last revision that etcd has sent
	answers  atomic.Int64
	// outage is why there is no watch that etcd has confirmed, or nil.
	outage atomic.Pointer[error]
	// The feed is intact while the consumer has dealt with as many breaks as there were.
	breaks, mended atomic.Int64
	taken          Batch        // what Next returned last, without records
	takenBytes     atomic.Int64 // its size, which is still charged
}

// Feed starts a feed, which lasts until Stop, the end of ctx, or an error from Next.
func (s *Store) Feed(ctx context.Context) *Feed {
	return s.FeedCharging(ctx, ledger.New(math.MaxInt64).OpenFirm())
}

// FeedCharging is Feed, with the values that it holds charged to an account. It is for package cacher.
func (s *Store) FeedCharging(ctx context.Context, account *ledger.Account) *Feed {
	f := &Feed{store: s, queue: newBatchQueue(account)}
	f.watch = rangeWatch{cluster: s.cluster, line: s.cluster.revisions.timeline(), keys: s.allKeys(), wholeResponse: wholeResponseFor(account.Ledger().Limit())}
	ctx, cancel := f.watch.line.bind(ctx)
	var wg sync.WaitGroup
	wg.Go(func() {
		err := f.read(ctx)
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		f.breaks.Add(1)
		f.queue.close(err)
	})
	f.stop = func() {
		cancel()
		wg.Wait()
		f.queue.discard()
		f.queue.account.Add(-f.takenBytes.Swap(0))
	}
	return f
}

// Stop ends the feed, and returns when its goroutine has.
func (f *Feed) Stop() { f.stop() }

func (f *Feed) read(ctx context.Context) error {
	s := f.store
	// With the revision pinned, a broken range stream can be finished in pages.
	revision, err := f.Current(ctx)
	if err != nil {
		return err
	}
	err = s.Scan(ctx, Scan{Key: s.resourcePrefix, Recursive: true, Revision: revision}, func(records []Record) error {
		return f.queue.push(ctx, Batch{Kind: Fill, Records: records})
	})
	if err != nil {
		return err
	}
	select {
	case <-s.cluster.versions.settled:
	case <-ctx.Done():
	}
	f.received.Store(revision)
	f.reportOutages(ctx, revision)
	return f.watch.run(ctx, revision, func(events []*mvccpb.Event, revision int64) error {
		batch := Batch{Kind: Changes, Records: make([]Record, len(events)), Revision: revision}
		for i, event := range events {
			batch.Records[i], events[i] = s.change(event), nil
			metrics.RecordEtcdEvent(s.resource)
		}
		if len(events) == 0 {
			f.answers.Add(1)
			metrics.RecordEtcdBookmark(s.resource)
		}
		f.received.Store(revision)
		return f.queue.push(ctx, batch)
	})
}

// reportOutages turns the watch's ups and downs into batches and log lines. Filled waits for the
// watch, so that no cache serves before etcd has agreed to keep it current.
func (f *Feed) reportOutages(ctx context.Context, filledAt int64) {
	logger, filled := klog.FromContext(ctx), false
	var loggedAt time.Time
	f.watch.onOpen = func(resumed bool) error {
		f.outage.Store(nil)
		if !filled {
			filled = true
			if err := f.queue.push(ctx, Batch{Kind: Filled, Revision: filledAt}); err != nil {
				return err
			}
		}
		if !resumed {
			return nil
		}
		return f.queue.push(ctx, Batch{Kind: Resumed, breaks: f.breaks.Load()})
	}
	f.watch.onBreak = func(cause error, down time.Duration) error {
		f.outage.Store(&cause)
		switch first := f.breaks.Add(1) == f.mended.Load()+1; {
		case first && filled:
			logger.Info("The stream from etcd broke; resuming it", "revision", f.received.Load(), "err", cause)
		case first || time.Since(loggedAt) >= f.store.cluster.timeout:
			logger.Error(cause, "etcd has not confirmed the watch; retrying", "revision", f.received.Load(), "down", down)
		default:
			return nil
		}
		loggedAt = time.Now()
		return nil
	}
}

// Next waits for the next batch. Calling it tells the feed that the one before has been dealt
// with. An error is final: what follows can only be had from a new feed.
func (f *Feed) Next() (Batch, error) {
	if f.taken.Kind == Resumed {
		f.mended.Store(f.taken.breaks)
	}
	f.queue.account.Add(-f.takenBytes.Swap(0))
	batch, err := f.queue.pop()
	f.takenBytes.Store(batch.bytes)
	if restored := f.watch.line.err(); restored != nil {
		return Batch{}, restored
	}
	f.taken = Batch{Kind: batch.Kind, breaks: batch.breaks}
	return batch, err
}

// Current returns etcd's current revision, or ErrRestored if the feed's revisions cannot be compared with it.
func (f *Feed) Current(ctx context.Context) (int64, error) {
	revision, err := f.store.currentRevision(ctx)
	if err != nil {
		return 0, err
	}
	return revision, f.Restored()
}

// Restored returns ErrRestored once it is known that what the feed delivered is not etcd's any more.
func (f *Feed) Restored() error { return f.watch.line.err() }

// Intact reports whether the stream is up, and the consumer is past every Resumed batch.
func (f *Feed) Intact() bool {
	return f.breaks.Load() == f.mended.Load() && f.Restored() == nil
}

// Outage returns why the feed has no stream just now, or nil.
func (f *Feed) Outage() error {
	if cause := f.outage.Load(); cause != nil {
		return *cause
	}
	return nil
}

// HasProgress reports whether this etcd's progress notifications can be trusted. Without them,
// a quiet feed cannot tell that it is current.
func (f *Feed) HasProgress() bool { return f.WhyNoProgress() == nil }

// WhyNoProgress is nil if HasProgress is true.
func (f *Feed) WhyNoProgress() error { return f.store.cluster.versions.distrust() }

// RequestProgress asks for a batch that reaches the revision, unless one has arrived. etcd may
// drop the request, so repeat the call while waiting.
func (f *Feed) RequestProgress(revision int64) {
	if received := f.received.Load(); received < revision && f.HasProgress() {
		f.watch.progress.requestPaced(progressNeed{wanted: revision, received: received, known: f.watch.line.highest.Load()})
	}
}

// Received is the last revision that etcd has sent, which Next may have yet to return.
func (f *Feed) Received() int64 { return f.received.Load() }

// ProgressCount is how many progress notifications have arrived.
func (f *Feed) ProgressCount() int64 { return f.answers.Load() }
