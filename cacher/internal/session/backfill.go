package session

import (
	"context"
	"errors"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/cacher/internal/route"
	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/schedule"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/internal/worker"
	"github.com/crowsnest/crowsnest/watchcache"
)

const (
	// backfillTimeout and backfillBytes cover all rounds together.
	backfillTimeout = 20 * time.Second
	backfillBytes   = 128 << 20
	// roundShare is the part of the budget that a round may hold as stored values. Three run at once.
	roundShare = 6
	// backfillWaitTimeout is how long a client waits, for the rounds and for their places among the scans.
	backfillWaitTimeout = backfillTimeout + 5*time.Second
	// The store scans every revision in a round, of all resources, and a round that fails yields nothing.
	// So rounds start short, and each goes backfillGrowth times as far back as the one before.
	firstBackfillDepth = 1024
	backfillGrowth     = 4
)

var errNoRoomForBackfill = errors.New("the memory budget has no room for the values that were read")

// historySource is what a backfill needs of the store.
type historySource struct {
	archive feed.Archive
	limit   limitFunc
	decode  func(context.Context, []feed.Record) ([]*watchcache.Entry, error)
}

// backfillLimits say how far back a backfill may go, and until when it may begin.
type backfillLimits struct {
	revisions, budget int64
	window            time.Duration
}

// backfill extends a new cache's history backwards from the store's, so that watches resume across a
// restart. Rounds run one at a time, and each is followed by a look at all who wait, so that a
// client who needs several cannot hold up or fail the others.
type backfill struct {
	ctx        context.Context
	waiters    *worker.Queue[backfillWaiter]
	cache      *watchcache.Cache
	source     historySource
	metrics    *telemetry.Resource
	filledAt   int64
	oldest     int64 // no client may ask for more
	closesAt   time.Time
	roundBytes int64

	// These belong to the queue's goroutine.
	timeLeft  time.Duration
	bytesLeft int64
	exhausted bool
}

type backfillWaiter struct {
	revision int64
	done     chan struct{}
}

func newBackfill(ctx context.Context, cache *watchcache.Cache, source historySource, limits backfillLimits, metrics *telemetry.Resource) *backfill {
	filledAt := cache.Snapshot().Revision()
	b := &backfill{
		cache: cache, source: source, metrics: metrics,
		filledAt:   filledAt,
		oldest:     max(1, filledAt-limits.revisions),
		closesAt:   time.Now().Add(limits.window),
		timeLeft:   backfillTimeout,
		bytesLeft:  min(backfillBytes, limits.budget/2),
		roundBytes: limits.budget / roundShare,
	}
	b.ctx, b.waiters = ctx, worker.NewQueue(ctx, b.serve)
	return b
}

// awaitHistory returns nil when history reaches the revision or never will, and route.MissBackfilling if that
// is still open after backfillWaitTimeout.
func (b *backfill) awaitHistory(ctx context.Context, revision int64) error {
	if floor, open := b.cache.HistoryFloor(); revision >= floor || !open || revision < b.oldest || !time.Now().Before(b.closesAt) {
		return nil
	}
	waiter := backfillWaiter{revision: revision, done: make(chan struct{})}
	b.waiters.Add(waiter)
	// A round may have ended since the look above, and the next would hold this client up for nothing.
	if floor, _ := b.cache.HistoryFloor(); revision >= floor {
		return nil
	}
	select {
	case <-waiter.done:
		return nil
	case <-time.After(backfillWaitTimeout):
		return route.MissBackfilling
	case <-b.ctx.Done():
		return route.MissInDoubt
	case <-ctx.Done():
		return ctx.Err()
	}
}

// serve lets go of the waiters for whom no round can do more, and runs one for the others.
func (b *backfill) serve(waiters []backfillWaiter) []backfillWaiter {
	floor, open := b.cache.HistoryFloor()
	waiters = slices.DeleteFunc(waiters, func(w backfillWaiter) bool {
		over := w.revision >= floor || !open || b.exhausted
		if over {
			close(w.done)
		}
		return over
	})
	if len(waiters) > 0 {
		b.exhausted = !b.extend(floor)
	}
	return waiters
}

// nextTarget is the revision that the round from floor goes back to.
func nextTarget(filledAt, floor, oldest int64) int64 {
	depth := max(firstBackfillDepth, backfillGrowth*(filledAt-floor))
	return min(max(filledAt-depth, oldest), floor)
}

// extend runs one round, and reports whether another could get further.
func (b *backfill) extend(floor int64) bool {
	target, err := b.round(floor)
	// History may have had no room for all that the round read.
	reached, _ := b.cache.HistoryFloor()
	switch {
	case b.ctx.Err() != nil:
	case err != nil:
		b.metrics.Backfilled("failed")
		klog.FromContext(b.ctx).Error(err, "Could not read the store's history; older watches get 410", "revision", reached)
	case reached > target:
		b.metrics.Backfilled("partial")
		klog.FromContext(b.ctx).V(2).Info("The store's history is compacted or too large; older watches get 410", "revision", reached)
	default:
		b.metrics.Backfilled("complete")
	}
	return err == nil && reached == target && target < floor
}

// round prepends the changes in (target, floor] to history, or as many of the later ones as it can.
func (b *backfill) round(floor int64) (target int64, err error) {
	target = nextTarget(b.filledAt, floor, b.oldest)
	err = b.source.limit(b.ctx, schedule.Deferrable, func() error {
		// Waiting for the place has used up none of the time.
		ctx, cancel := context.WithTimeout(b.ctx, b.timeLeft)
		defer cancel()
		defer func(started time.Time) { b.timeLeft -= time.Since(started) }(time.Now())
		records, reached, err := b.source.archive.Past(ctx, target, floor, min(b.bytesLeft, b.roundBytes))
		if err != nil {
			return err
		}
		changes, err := b.changes(ctx, records)
		if err == nil {
			b.cache.Backfill(changes, reached, floor)
		}
		return err
	})
	return target, err
}

func (b *backfill) changes(ctx context.Context, records []feed.Record) ([]watchcache.Change, error) {
	// Only a key's first change brings a previous value that is not another change's result.
	all := records
	previous := make([]int, len(records)) // indexes into all, or -1
	latest := map[string]int{}
	var bytes int64
	for i, r := range records {
		before, seen := latest[r.Key]
		switch {
		case r.Previous == nil:
			before = -1
		case !seen:
			before, all = len(all), append(all, *r.Previous)
			bytes += int64(len(r.Previous.Value))
		}
		bytes += int64(len(r.Value))
		previous[i], latest[r.Key] = before, i
	}
	if b.bytesLeft -= bytes; bytes > 0 && !b.cache.Incoming().MayGrow(bytes) {
		return nil, errNoRoomForBackfill
	}
	b.cache.Incoming().Add(bytes)
	defer b.cache.Incoming().Add(-bytes)
	entries, err := b.source.decode(ctx, all)
	if err != nil {
		return nil, err
	}
	changes := changesOf(records, entries)
	for i, before := range previous {
		if before >= 0 {
			changes[i].Previous = entries[before]
		}
	}
	return changes, nil
}
