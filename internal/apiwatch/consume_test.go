package apiwatch

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/watch"
)

func TestNextSaysWhyThereIsNoEvent(t *testing.T) {
	if _, err := Next(t.Context(), Closed()); !errors.Is(err, ErrEnded) {
		t.Errorf("a closed watch: %v", err)
	}
	cause := errors.New("moved")
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(cause)
	for range 20 {
		if _, err := Next(ctx, ended(watch.Event{Type: watch.Added})); !errors.Is(err, cause) {
			t.Fatalf("an event after the end of the context: %v", err)
		}
	}
}

func TestRetryBacksOffUntilAWatchLasts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const lasting = 9
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		var pauses []time.Duration // before each attempt
		failures, failedAt := 0, time.Now()
		Retry(ctx, func(context.Context) error {
			switch pauses = append(pauses, time.Since(failedAt)); len(pauses) - 1 {
			case lasting:
				time.Sleep(2 * healthyAfter)
			case lasting + 1:
				cancel()
			}
			return ErrEnded
		}, func(context.Context, error) { failures, failedAt = failures+1, time.Now() })

		for attempt, least := range map[int]time.Duration{1: minRetryDelay, 2: 2 * minRetryDelay, lasting: maxRetryDelay, lasting + 1: minRetryDelay} {
			if got := pauses[attempt]; got < least || got > least*3/2 {
				t.Errorf("the pause before attempt %d is %v, want about %v", attempt, got, least)
			}
		}
		if failures != lasting+1 {
			t.Errorf("%d failures were reported", failures)
		}
	})
}
