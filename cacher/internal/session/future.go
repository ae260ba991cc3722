package session

import (
	"context"
	"slices"
	"time"

	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/internal/pause"
	"github.com/crowsnest/crowsnest/internal/worker"
)

// futureSpacing is the least time between two reads of the store's revision for future watches.
const futureSpacing = 250 * time.Millisecond

// futureWatches ends the watches from a revision that the store has not reached after a while. Such a
// client has outlived a restore, and would otherwise skip changes in silence. One read of the
// revision decides all that are due, and most need none because the cache gets there first.
type futureWatches struct {
	ctx     context.Context
	watches *worker.Queue[futureWatch]
	timeout time.Duration
	cached  func() int64
	current func(context.Context) (int64, error)
}

// failableWatch is what is needed of a watchcache.Watcher.
type failableWatch interface {
	Done() <-chan struct{}
	Fail(error)
}

type futureWatch struct {
	failableWatch
	revision int64
	due      time.Time
}

func newFutureWatches(ctx context.Context, timeout time.Duration, cached func() int64, current func(context.Context) (int64, error)) *futureWatches {
	f := &futureWatches{timeout: timeout, cached: cached, current: current}
	f.ctx, f.watches = ctx, worker.NewQueue(ctx, f.decide)
	return f
}

func (f *futureWatches) check(w failableWatch, revision int64) {
	if revision > f.cached() {
		f.watches.Add(futureWatch{failableWatch: w, revision: revision, due: time.Now().Add(f.timeout)})
	}
}

func (f *futureWatches) decide(watches []futureWatch) []futureWatch {
	pause.For(f.ctx, max(time.Until(watches[0].due), min(futureSpacing, f.timeout)))
	cached, now := f.cached(), time.Now()
	watches = slices.DeleteFunc(watches, func(w futureWatch) bool {
		select {
		case <-w.Done():
			return true
		default:
			return w.revision <= cached
		}
	})
	if len(watches) == 0 || watches[0].due.After(now) {
		return watches
	}
	current, err := f.current(f.ctx)
	if err != nil {
		return watches
	}
	return slices.DeleteFunc(watches, func(w futureWatch) bool {
		overdue := w.revision > current && !w.due.After(now)
		if overdue {
			w.Fail(storage.NewTooLargeResourceVersionError(uint64(w.revision), uint64(current), 1))
		}
		return overdue || w.revision <= current
	})
}
