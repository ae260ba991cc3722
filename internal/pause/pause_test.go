package pause

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

func timeOfWait(ctx context.Context, b *Backoff) time.Duration {
	start := time.Now()
	b.Wait(ctx)
	return time.Since(start)
}

func TestBackoffDoublesUpToMaxAndResets(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := Backoff{Min: time.Second, Max: 5 * time.Second}
		for range 2 {
			for _, least := range []time.Duration{time.Second, 2 * time.Second, 4 * time.Second, b.Max, b.Max} {
				if got := timeOfWait(t.Context(), &b); got < least || got > least+least/2 {
					t.Errorf("paused for %v, want %v to %v", got, least, least+least/2)
				}
			}
			b.Reset()
		}
	})
}

func TestBackoffKeepsItsJitterAtMax(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := Backoff{Min: time.Second, Max: time.Second}
		seen := map[time.Duration]bool{}
		for range 20 {
			seen[timeOfWait(t.Context(), &b)] = true
		}
		if len(seen) < 10 {
			t.Errorf("20 pauses had only these lengths: %v", seen)
		}
	})
}

func TestTheEndOfTheContextCutsAPauseShort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		start := time.Now()
		if !For(ctx, time.Second) {
			t.Error("a pause that ran its time says that it was cut short")
		}
		if For(ctx, time.Hour) || time.Since(start) != time.Minute {
			t.Errorf("a pause outlasted its context: %v have passed", time.Since(start))
		}
	})
}
