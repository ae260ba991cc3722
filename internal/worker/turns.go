package worker

import (
	"context"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
)

// Turns lets work that makes much garbage run on all cores but one. More of it at once would only hold
// its memory for longer, and the heap grows by half again when the collector finds no core free.
type Turns struct{ places *semaphore.Weighted }

// NewTurns returns turns that nobody has taken.
func NewTurns() Turns { return Turns{semaphore.NewWeighted(int64(max(1, runtime.GOMAXPROCS(0)-1)))} }

// Take waits for a turn, in the order of asking. It lasts until end is called, but no longer than
// longest, so that work which hangs keeps nobody out.
func (t Turns) Take(ctx context.Context, longest time.Duration) (end func(), err error) {
	if err := t.places.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	release := sync.OnceFunc(func() { t.places.Release(1) })
	overdue := time.AfterFunc(longest, release)
	return func() {
		overdue.Stop()
		release()
	}, nil
}
