// Package worker runs work on goroutines that exist only while there is some.
package worker

import (
	"context"
	"sync"
	"sync/atomic"
)

// For calls do(0) to do(n-1) on at most workers goroutines, and returns when all calls have. Unlike
// workqueue.ParallelizeUntil it counts the caller's goroutine among them, so that one worker starts none.
func For(n, workers int, do func(i int)) {
	var next atomic.Int64
	work := func() {
		for i := int(next.Add(1)) - 1; i < n; i = int(next.Add(1)) - 1 {
			do(i)
		}
	}
	var wg sync.WaitGroup
	for range min(n, workers) - 1 {
		wg.Go(work)
	}
	work()
	wg.Wait()
}

// Signal wakes one goroutine. Signals that it has yet to take count as one.
type Signal chan struct{}

// NewSignal returns a signal that has not been sent.
func NewSignal() Signal { return make(Signal, 1) }

// Send never blocks.
func (s Signal) Send() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Queue works through items on one goroutine, so that a resource at rest has none.
type Queue[T any] struct {
	ctx  context.Context
	step func([]T) []T
	wg   sync.WaitGroup

	mu      sync.Mutex // guards the fields below
	added   []T
	running bool
}

// NewQueue returns a queue that works until ctx ends. step takes the items so far, oldest first,
// and returns those that need another step.
func NewQueue[T any](ctx context.Context, step func([]T) []T) *Queue[T] {
	return &Queue[T]{ctx: ctx, step: step}
}

// Add starts the goroutine, unless it is running.
func (q *Queue[T]) Add(item T) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.ctx.Err() != nil {
		return
	}
	if q.added = append(q.added, item); !q.running {
		q.running = true
		q.wg.Go(func() {
			for items := q.take(nil); len(items) > 0; {
				items = q.take(q.step(items))
			}
		})
	}
}

// take returns nothing if the goroutine is to end.
func (q *Queue[T]) take(left []T) []T {
	q.mu.Lock()
	defer q.mu.Unlock()
	items := append(left, q.added...)
	if q.added = nil; q.ctx.Err() != nil {
		items = nil
	}
	q.running = len(items) > 0
	return items
}

// Wait is for after ctx has ended.
func (q *Queue[T]) Wait() {
	q.take(nil) // An Add that began before the end has now started its goroutine.
	q.wg.Wait()
}
