package testenv

import (
	"context"
	"sync"
	"testing"
	"time"
)

// Repeat calls f in the background until stop is called or the test ends, at most once an
// interval. An error fails the test and ends the calls.
func Repeat(t testing.TB, interval time.Duration, f func(context.Context) error) (stop func()) {
	done := make(chan struct{})
	var running sync.WaitGroup
	running.Go(func() {
		for ticks := time.Tick(max(interval, time.Nanosecond)); ; {
			select {
			case <-done:
				return
			case <-ticks:
			}
			if err := f(t.Context()); err != nil {
				if t.Context().Err() == nil {
					t.Error(err)
				}
				return
			}
		}
	})
	stop = sync.OnceFunc(func() {
		close(done)
		running.Wait()
	})
	t.Cleanup(stop)
	return stop
}
