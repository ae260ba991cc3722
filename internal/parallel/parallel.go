// Package parallel spreads a loop over a few goroutines.
package parallel

import (
	"sync"
	"sync/atomic"
)

// For calls do(0) to do(n-1) on at most workers goroutines, the caller's among them, and
// returns when all calls have.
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
