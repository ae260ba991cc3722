package fanout

import (
	"context"
	"math"
	"sync/atomic"

	"github.com/crowsnest/crowsnest/watchcache/internal/history"
)

// notifier tells self-filtering watchers which parts of history may concern them. Notifying costs the
// dispatcher the same however many they are, and they take none of its locks.
//
// A watcher whose position is before the start of the current idle range reads history up to there.
// Otherwise it waits for that range to end, and skips to where it did.
type notifier struct {
	current atomic.Pointer[idleRange]
}

// idleRange is a stretch of history with nothing for a notifier's watchers.
type idleRange struct {
	start, end int64 // end may be read once over has yielded
	// over gets one token, which each watcher passes on. Closing it instead would have the dispatcher
	// wake them all.
	over chan struct{}
}

func newNotifier() *notifier {
	n := &notifier{}
	n.beginIdle(math.MinInt64)
	return n
}

func (n *notifier) beginIdle(start int64) {
	n.current.Store(&idleRange{start: start, over: make(chan struct{}, 1)})
}

// notify announces the event at the position, and the rest of its revision. It needs the dispatcher's lock.
func (n *notifier) notify(ev *history.Event, position int64) {
	if idle := n.current.Load(); position >= idle.start {
		n.beginIdle(ev.RevisionEnd(position))
		idle.end = position
		idle.over <- struct{}{}
	}
}

// caughtUp reports whether the watcher has sent all that was announced.
func (n *notifier) caughtUp(w *Watcher) bool { return w.position.Load() >= n.current.Load().start }

// filterItself does for the watcher what the dispatcher does for a live one. It returns nil once the
// watcher is lagging.
func (w *Watcher) filterItself(ctx context.Context) error {
	for w.filtering {
		idle := w.notifier.current.Load()
		if w.position.Load() < idle.start {
			if err := w.replayStep(ctx, idle.start); err != nil {
				return err
			}
			continue
		}
		select {
		case token := <-idle.over:
			idle.over <- token
			w.position.Store(max(w.position.Load(), idle.end))
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

// stopFiltering makes the watcher lag if it was self-filtering, because it has to wait for its client.
func (w *Watcher) stopFiltering() {
	if d := w.dispatcher; w.filtering {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.Metrics.Resync.Stalls.Inc()
		d.setState(w, lagging)
		w.filtering = false
	}
}
