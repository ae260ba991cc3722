package cacher

import (
	"context"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"
)

const (
	// backfillTimeout and backfillBytes cover all rounds together.
	backfillTimeout = 20 * time.Second
	backfillBytes   = 128 << 20
	// etcd scans every revision in a round, of all resources, and a round that fails yields nothing.
	// So rounds start short, and each goes backfillGrowth times as far back as the one before.
	firstBackfillDepth = 1024
	backfillGrowth     = 4
)

// backfill extends a new cache's history backwards from etcd's, so that watches resume across a
// restart. One goroutine runs the rounds, and all who wait look again after each, so that a client
// who needs several cannot hold up or fail the others.
type backfill struct {
	oldest int64      // no round goes further back
	wanted chan int64 // takes a revision whenever no round is under way
	// nextRound is closed and replaced when a round ends, and over is closed when no more will run.
	nextRound atomic.Pointer[chan struct{}]
	over      chan struct{}

	// These belong to the goroutine.
	filledAt  int64
	timeLeft  time.Duration
	bytesLeft int64
}

func (s *session) startBackfill(allowed bool) {
	limits, filledAt := s.store.cacher.settings, s.cache.Snapshot().Revision()
	s.backfill = backfill{
		oldest:    max(1, filledAt-limits.BackfillRevisions),
		wanted:    make(chan int64),
		over:      make(chan struct{}),
		filledAt:  filledAt,
		timeLeft:  backfillTimeout,
		bytesLeft: min(backfillBytes, limits.MemoryBudget/2),
	}
	s.backfill.nextRound.Store(new(make(chan struct{})))
	s.wg.Go(func() {
		defer close(s.backfill.over)
		window := time.After(limits.BackfillWindow)
		for allowed {
			select {
			case revision := <-s.backfill.wanted:
				allowed = s.backfillToward(revision)
				close(*s.backfill.nextRound.Swap(new(make(chan struct{}))))
			case <-window:
				return
			case <-s.ctx.Done():
				return
			}
		}
	})
}

// reachBack returns when history reaches the revision, or will not.
func (s *session) reachBack(ctx context.Context, revision int64) {
	// Without progress notifications, a round could not tell that it has read everything.
	if revision < s.backfill.oldest || !s.feed.HasProgress() {
		return
	}
	for ctx.Err() == nil {
		roundEnded := *s.backfill.nextRound.Load()
		if floor, open := s.cache.HistoryFloor(); revision >= floor || !open {
			return
		}
		select {
		case s.backfill.wanted <- revision:
		case <-roundEnded:
		case <-s.backfill.over:
			return
		case <-ctx.Done():
		}
	}
}

// backfillToward runs the next round if the revision needs it, and reports whether another could get further.
func (s *session) backfillToward(revision int64) bool {
	b := &s.backfill
	floor, open := s.cache.HistoryFloor()
	if revision >= floor || !open {
		return open
	}
	depth := max(firstBackfillDepth, backfillGrowth*(b.filledAt-floor))
	target := max(b.filledAt-depth, b.oldest)

	started := time.Now()
	ctx, cancel := context.WithTimeout(s.ctx, b.timeLeft)
	defer cancel()
	err := s.backfillRound(ctx, target, floor)
	b.timeLeft -= time.Since(started)
	// History may have had no room for all that the round read.
	reached, _ := s.cache.HistoryFloor()
	switch {
	case err != nil:
		s.store.metrics.Backfilled("failed")
		klog.FromContext(ctx).Error(err, "Could not read etcd's history; older watches get 410", "revision", reached)
	case reached > target:
		s.store.metrics.Backfilled("partial")
		klog.FromContext(ctx).V(2).Info("etcd's history is compacted or too large; older watches get 410", "revision", reached)
	default:
		s.store.metrics.Backfilled("complete")
	}
	return err == nil && reached == target
}

func (s *session) backfillRound(ctx context.Context, after, upTo int64) error {
	records, reached, err := s.feed.Past(ctx, after, upTo, s.backfill.bytesLeft)
	if err != nil {
		return err
	}
	// Only a key's first change brings a previous value that is not another change's result.
	all := records
	previous := make([]int, len(records)) // indexes into all, or -1
	latest := map[string]int{}
	for i, r := range records {
		before, seen := latest[r.Key]
		switch {
		case r.Previous == nil:
			before = -1
		case !seen:
			before, all = len(all), append(all, *r.Previous)
			s.backfill.bytesLeft -= int64(len(r.Previous.Value))
		}
		s.backfill.bytesLeft -= int64(len(r.Value))
		previous[i], latest[r.Key] = before, i
	}
	entries, err := s.decodeMissing(ctx, all)
	if err != nil {
		return err
	}
	changes := changesOf(records, entries)
	for i, before := range previous {
		if before >= 0 {
			changes[i].Previous = entries[before]
		}
	}
	s.cache.Backfill(changes, reached, upTo)
	return nil
}
