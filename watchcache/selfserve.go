package watchcache

import (
	"context"
	"math"
	"sync/atomic"
)

// bell tells self-served watchers which parts of history may concern them. Ringing it costs
// dispatch the same however many they are, and answering it takes none of dispatch's locks.
//
// Time is cut into silences. A watcher whose position is before the start of the current one
// reads history up to there. Otherwise it waits for that silence to end, and skips to where it did.
type bell struct {
	current atomic.Pointer[silence]
}

// silence is a stretch of history with nothing for a bell's watchers.
type silence struct {
	start, end int64 // end may be read once over has yielded
	// over gets one token, which each watcher passes on. Closing it instead would have dispatch
	// wake them all.
	over chan struct{}
}

func newBell() *bell {
	b := &bell{}
	b.beginSilence(math.MinInt64)
	return b
}

func (b *bell) beginSilence(start int64) {
	b.current.Store(&silence{start: start, over: make(chan struct{}, 1)})
}

// ring announces the event at the position, and the rest of its revision. It needs dispatcher.mu.
func (b *bell) ring(ev *event, position int64) {
	if s := b.current.Load(); position >= s.start {
		b.beginSilence(ev.revisionEnd(position))
		s.end = position
		s.over <- struct{}{}
	}
}

// answeredBy reports whether the watcher has sent all that the bell has announced.
func (b *bell) answeredBy(w *Watcher) bool { return w.position.Load() >= b.current.Load().start }

// serveItself does for the watcher what dispatch does for a live one. It returns nil once the
// watcher is lagging.
func (w *Watcher) serveItself(ctx context.Context) error {
	for w.serving {
		s := w.bell.current.Load()
		if w.position.Load() < s.start {
			if err := w.replayChunk(ctx, s.start); err != nil {
				return err
			}
			continue
		}
		select {
		case token := <-s.over:
			s.over <- token
			w.position.Store(max(w.position.Load(), s.end))
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

// stopServing makes a self-served watcher whose channel is full a lagging one.
func (w *Watcher) stopServing() {
	d := w.dispatcher
	d.mu.Lock()
	defer d.mu.Unlock()
	d.metrics.Resync.Stalls.Inc()
	d.setState(w, lagging)
	w.serving = false
}
