package cacher

import (
	"context"
	"sync"
)

// errand works through items on a goroutine that exists only while there are any, so that a
// resource at rest has none. The goroutine ends with ctx; wait says when.
type errand[T any] struct {
	ctx context.Context
	// step takes the items so far, oldest first, and returns those that need another.
	step func([]T) []T
	wg   sync.WaitGroup

	mu      sync.Mutex // guards the fields below
	added   []T
	running bool
}

func (e *errand[T]) add(item T) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.ctx.Err() != nil {
		return
	}
	if e.added = append(e.added, item); !e.running {
		e.running = true
		e.wg.Go(func() {
			for items := e.take(nil); len(items) > 0; {
				items = e.take(e.step(items))
			}
		})
	}
}

// take returns nothing if the goroutine is to end.
func (e *errand[T]) take(left []T) []T {
	e.mu.Lock()
	defer e.mu.Unlock()
	items := append(left, e.added...)
	if e.added = nil; e.ctx.Err() != nil {
		items = nil
	}
	e.running = len(items) > 0
	return items
}

// wait is for after ctx has ended.
func (e *errand[T]) wait() {
	e.take(nil) // An add that began before the end has now started its goroutine.
	e.wg.Wait()
}
