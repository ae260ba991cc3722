// Package pause is waiting that a context can cut short.
package pause

import (
	"context"
	"fmt"
	"runtime/debug"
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
// as much again at random so that replicas and resources do not retry in step. Unlike
// wait.Backoff it can be reset.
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

// RetryTransient repeats an attempt to decrypt or decode that has failed, until it succeeds or the
// fault has outlasted timeout, and reports which. It makes at least one, unless ctx has ended.
func RetryTransient(ctx context.Context, timeout time.Duration, attempt func() (ok bool)) bool {
	retry := Backoff{Min: 10 * time.Millisecond, Max: 500 * time.Millisecond}
	for deadline := time.Now().Add(timeout); ctx.Err() == nil; {
		if attempt() {
			return true
		}
		if !time.Now().Before(deadline) || !retry.Wait(ctx) {
			break
		}
	}
	return false
}

// TransientFaultTimeout is how long a KMS or a webhook is retried while one client waits.
const TransientFaultTimeout = 1500 * time.Millisecond

// Abandon returns the result of work, or the cause of ctx if that ends first. It is for a codec,
// which takes no context and may hang in a conversion webhook. The work then goes on by itself until
// that call times out, so it must share nothing with the caller, and start no further call.
// A panic in it is the caller's, unless the caller has left.
func Abandon[T any](ctx context.Context, work func() (T, error)) (T, error) {
	type outcome struct {
		value    T
		err      error
		panicked string
	}
	done := make(chan outcome, 1)
	go func() {
		var o outcome
		defer func() {
			if cause := recover(); cause != nil {
				o.panicked = fmt.Sprintf("%v\n%s", cause, debug.Stack())
			}
			done <- o
		}()
		o.value, o.err = work()
	}()
	select {
	case o := <-done:
		if o.panicked != "" {
			panic(o.panicked)
		}
		return o.value, o.err
	case <-ctx.Done():
		var none T
		return none, context.Cause(ctx)
	}
}
