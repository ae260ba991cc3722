package feed

import (
	"context"
	"fmt"
	"sync/atomic"
)

// Timeline is one unbroken history of one store. Whoever holds revisions also holds the timeline that
// they came from, and stops trusting them when it ends.
type Timeline struct {
	ctx     context.Context
	end     context.CancelCauseFunc
	highest atomic.Int64
}

// NewTimeline returns one that has seen no revision.
func NewTimeline() *Timeline {
	t := &Timeline{}
	t.ctx, t.end = context.WithCancelCause(context.Background())
	return t
}

// End ends the timeline with ErrRestored, and says what showed it.
func (t *Timeline) End(sign string) { t.end(fmt.Errorf("%w: %s", ErrRestored, sign)) }

// Err is nil for as long as the timeline is the store's.
func (t *Timeline) Err() error {
	if t.ctx.Err() == nil {
		return nil
	}
	return context.Cause(t.ctx)
}

// Bind returns a context that also ends with the timeline, and with its cause.
func (t *Timeline) Bind(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	unbind := context.AfterFunc(t.ctx, func() { cancel(t.Err()) })
	return ctx, func() {
		unbind()
		cancel(nil)
	}
}

// Saw notes that the store has committed the revision.
func (t *Timeline) Saw(revision int64) {
	for highest := t.highest.Load(); revision > highest; highest = t.highest.Load() {
		if t.highest.CompareAndSwap(highest, revision) {
			return
		}
	}
}

// Highest is the latest revision that was seen.
func (t *Timeline) Highest() int64 { return t.highest.Load() }

// CheckRead ends the timeline if a linearizable read, sent when floor was the highest, is behind that.
func (t *Timeline) CheckRead(revision, floor int64) {
	if revision < floor {
		t.End(fmt.Sprintf("the revision went back from %d to %d", floor, revision))
	}
	t.Saw(revision)
}
