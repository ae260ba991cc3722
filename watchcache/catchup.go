package watchcache

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"math"
	"slices"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/crowsnest/crowsnest/bookmark"
	"github.com/crowsnest/crowsnest/internal/apiwatch"
)

// catchUpChunk is how many events a watcher takes from history at a time.
const catchUpChunk = 128

// errIncomplete replaces a clean close where a client could not resume from its last event.
var errIncomplete = apierrors.NewResourceExpired("the cache closed in the middle of the initial events or of a revision")

// prelude is what a new watcher gets before history.
type prelude struct {
	initial     iter.Seq[*Entry] // nil for none
	sendInitial InitialSender
	endBookmark bool
	onStarted   func()
}

// leaveBehind hands the watcher to a goroutine of its own, which brings it from the position
// back to dispatch, or serves it for good if it has a bell, or ends it. The goroutine lasts no
// longer than the client's context. It needs mu.
func (d *dispatcher) leaveBehind(w *Watcher, state watcherState, position int64, p *prelude) {
	w.position.Store(position)
	d.setState(w, state)
	ctx, interrupt := context.WithCancelCause(w.ctx)
	w.interrupt = interrupt
	go func() {
		defer interrupt(nil)
		var err error
		if p != nil {
			err = w.sendPrelude(ctx, p)
		}
		if err == nil {
			err = w.catchUp(ctx, math.MaxInt64)
		}
		for err == nil && w.bell != nil {
			if err = w.serveItself(ctx); err == nil {
				err = w.catchUp(ctx, math.MaxInt64)
			}
		}
		if err != nil {
			w.finish(err)
		}
	}()
}

// sendPrelude sends what existed when the watch began: the initial events, or else history up to then.
// What has happened since does not count as starting, or a busy resource would never let it end.
func (w *Watcher) sendPrelude(ctx context.Context, p *prelude) error {
	started := func() {}
	if p.onStarted != nil {
		started = sync.OnceFunc(p.onStarted)
	}
	defer started()
	if p.initial == nil {
		// Stopping short of dispatch leaves going live to the caller.
		return w.catchUp(ctx, min(w.openedAt, w.dispatcher.position.Load()))
	}
	// Letting go of the snapshot matters if the goroutine goes on to wait for a stuck client.
	initial := p.initial
	if p.initial = nil; w.selective {
		// The snapshot would keep old versions alive that are none of the watcher's business.
		initial = draining(slices.Collect(initial))
	}
	err := w.sendInitial(ctx, initial, p.sendInitial)
	w.holdsSnapshot.Store(false)
	started()
	if err == nil && p.endBookmark {
		if err = await(ctx, w.mayBookmark); err == nil {
			err = w.sendWeighing(ctx, bookmark.InitialEventsEnd(w.dispatcher.config.NewFunc(), w.after), 0)
		}
	}
	if errors.Is(err, errClosed) {
		return errIncomplete
	}
	return err
}

// catchUp returns nil once the watcher is at the position until, or has rejoined.
func (w *Watcher) catchUp(ctx context.Context, until int64) error {
	for from := w.position.Load(); from < until; from = w.position.Load() {
		to, err := w.rejoin(ctx, from)
		if err != nil || from >= to {
			return err
		}
		if err := w.replayChunk(ctx, min(to, until)); err != nil {
			return err
		}
	}
	return nil
}

// replayChunk takes the watcher through history, some or all of the way to the position until.
func (w *Watcher) replayChunk(ctx context.Context, until int64) error {
	from := w.position.Load()
	to := min(until, from+catchUpChunk)
	events, ok := w.dispatcher.history.read(make([]*event, 0, to-from), from, to)
	// A send may wait until history has dropped the chunk, and only the watcher's own events are then charged.
	for i, ev := range events {
		if w.selective && !w.mayWant(ev) {
			if events[i] = nil; ev.revision > w.after {
				w.dispatcher.countFiltered(ev, w.selector, 1)
			}
		}
	}
	for i, ev := range events {
		if events[i] = nil; ctx.Err() != nil {
			break
		}
		if ev != nil {
			if err := w.replay(ctx, ev, from+int64(i)); err != nil {
				return err
			}
		}
		w.position.Add(1)
	}
	if !ok && ctx.Err() == nil {
		return w.replayRetained(ctx)
	}
	return context.Cause(ctx)
}

// replayRetained takes a watcher that history has passed one step towards its start.
func (w *Watcher) replayRetained(ctx context.Context) error {
	next, ok := w.dispatcher.retention.next(w)
	if !ok {
		return errTooSlow
	}
	if w.position.Store(next.position); next.event == nil {
		return nil
	}
	err := w.replay(ctx, next.event, next.position)
	if err == nil {
		w.position.Add(1)
	}
	return err
}

// rejoin returns how far dispatch has come, and makes the watcher live or self-served if it is there too.
func (w *Watcher) rejoin(ctx context.Context, position int64) (int64, error) {
	d := w.dispatcher
	d.mu.Lock()
	defer d.mu.Unlock()
	if ctx.Err() != nil {
		return 0, context.Cause(ctx)
	}
	dispatched := d.position.Load()
	switch {
	case position < dispatched:
	case w.bell == nil:
		d.setState(w, live)
	default:
		d.setState(w, selfServed)
		w.serving = true
	}
	return dispatched, nil
}

func (w *Watcher) replay(ctx context.Context, ev *event, position int64) error {
	if ev.revision <= w.after || !w.selector.covers(ev.key()) {
		return nil
	}
	if ev.unreadable() {
		return w.unreadableError(ev, position)
	}
	seen := ev.seenBy(w.selector)
	if seen.entry == nil {
		w.dispatcher.countFiltered(ev, w.selector, 1)
		return nil
	}
	if err := w.sendWeighing(ctx, seen.eventFor(w), seen.weight()); err != nil {
		return err
	}
	w.revisionEnd = ev.revisionEnd(position)
	return nil
}

// unreadableError tells a value that has just gone bad from one that has been mended since. A
// client that resumed into the latter again and again would never get past it, so it must list.
func (w *Watcher) unreadableError(ev *event, position int64) error {
	if position >= w.openedAt && ev.after != nil && ev.after.unreadable != nil {
		return w.dispatcher.config.ReadError(Failures(slices.Values([]*Entry{ev.after})))
	}
	return apierrors.NewResourceExpired(fmt.Sprintf("too old resource version: %s was unreadable around revision %d", ev.key(), ev.revision))
}

// sendWeighing sends an event that keeps that many bytes alive, and is at the watcher's position.
func (w *Watcher) sendWeighing(ctx context.Context, event watch.Event, bytes int64) error {
	queued := len(w.result)
	err := w.send(ctx, event)
	if err == nil {
		w.noteSent(queued, bytes, w.position.Load())
	}
	return err
}

func (w *Watcher) send(ctx context.Context, event watch.Event) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if w.offer(event) {
		return nil
	}
	if w.serving {
		w.stopServing()
	}
	select {
	case w.result <- event:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// finish ends the watch from its own goroutine. The error may wait long for room, so the watcher
// first gives up everything but its place among the limited number of watchers.
func (w *Watcher) finish(err error) {
	d := w.dispatcher
	d.mu.Lock()
	d.setState(w, ended)
	ctx, interrupt := context.WithCancelCause(w.ctx)
	defer interrupt(nil)
	if w.interrupt = interrupt; w.withdrawn {
		err = errTooSlow
		interrupt(err)
	}
	d.mu.Unlock()
	w.serving = false
	w.holdsSnapshot.Store(false)
	if errors.Is(err, errClosed) && w.position.Load() < w.revisionEnd {
		err = errIncomplete
	}
	if err == error(errTooSlow) {
		d.metrics.Terminated.Inc()
		// Nothing could be withdrawn from the closed channel. If this wait fails, so does the send.
		_ = await(ctx, func() bool { return !w.heavy() })
	}
	// A client that has left needs no error.
	if !errors.Is(err, errClosed) && w.send(ctx, apiwatch.ErrorEvent(err)) != nil && w.ctx.Err() == nil {
		w.empty()
		w.offer(apiwatch.ErrorEvent(errTooSlow))
	}
	d.mu.Lock()
	d.places.Return(w.client)
	d.mu.Unlock()
	close(w.result)
	w.cancel()
}
