// Package pause is waiting that a context can cut short.
package pause

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// For reports whether the time passed before ctx ended.
func For(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-ctx.Done():
		return false
	}
}

// Backoff spaces out retries. Each pause is twice the last, from Min up to Max, plus up to half
// as much again at random so that replicas and resources do not retry in step.
type Backoff struct {
	Min, Max time.Duration
	last     time.Duration
}

// Wait reports whether the next pause passed before ctx ended.
func (b *Backoff) Wait(ctx context.Context) bool {
	b.last = min(max(2*b.last, b.Min), b.Max)
	return For(ctx, wait.Jitter(b.last, 0.5))
}

// Reset makes the next pause the shortest.
func (b *Backoff) Reset() { b.last = 0 }
