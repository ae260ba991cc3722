package fanout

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
	"github.com/crowsnest/crowsnest/internal/encoded"
	"github.com/crowsnest/crowsnest/watchcache/internal/entry"
	"github.com/crowsnest/crowsnest/watchcache/internal/history"
)

// catchUpStep is how many events a watcher takes from history at a time.
const catchUpStep = 128

// errIncomplete replaces a clean close where a client could not resume from its last event.
var errIncomplete = apierrors.NewResourceExpired("the cache closed in the middle of the initial events or of a revision")

// startCatchUp hands the watcher to a goroutine of its own. That calls first, unless it is nil, and then
// brings the watcher from its position back to the dispatcher, or filters for it for good, or ends it.
// The goroutine lasts no longer than the client's context. It needs mu.
func (d *Dispatcher) startCatchUp(w *Watcher, next state, first func(context.Context) error) {
	d.setState(w, next)
	ctx, interrupt := context.WithCancelCause(w.ctx)
	w.interrupt = interrupt
	go func() {
		defer interrupt(nil)
		var err error
		if first != nil {
			err = first(ctx)
		}
		if err == nil {
			err = w.catchUp(ctx, math.MaxInt64)
		}
		for err == nil && w.notifier != nil {
			if err = w.filterItself(ctx); err == nil {
				err = w.catchUp(ctx, math.MaxInt64)
			}
		}
		if err != nil {
			w.finish(err)
		}
	}()
}

// prelude is what a new watcher gets before history.
type prelude struct {
	initial     iter.Seq[*entry.Entry] // nil for none
	sendInitial InitialSender
	endBookmark bool
	onStarted   func()
}

// sendPrelude sends what existed when the watch began: the initial events, or else history up to then.
// What has happened since does not count as starting, or a busy resource would never let it end.
func (w *Watcher) sendPrelude(ctx context.Context, p *prelude) error {
	d, started := w.dispatcher, func() {}
	if p.onStarted != nil {
		started = sync.OnceFunc(p.onStarted)
	}
	defer started()
	if p.initial == nil {
		// Stopping short of dispatch leaves going live to the caller.
		return w.catchUp(ctx, min(w.openedAt, d.position.Load()))
	}

	// Letting go of the snapshot matters if the goroutine goes on to wait for a stuck client.
	initial := p.initial
	if p.initial = nil; w.selective {
		// The snapshot would keep old versions alive that are none of the watcher's business.
		initial = draining(slices.Collect(initial))
	}
	sent, err := w.sendInitial(ctx, entry.Objects(initial), p.sendInitial)
	d.Metrics.InitialEvents.Add(float64(sent))
	d.mu.Lock()
	w.pin = nil
	d.mu.Unlock()
	started()
	if err == nil {
		err = w.out.awaitRoom(ctx, 0)
	}
	if err == nil && p.endBookmark {
		err = w.send(ctx, bookmark.InitialEventsEnd(d.NewFunc(), w.after), 0)
	}
	if errors.Is(err, errClosed) {
		return errIncomplete
	}
	return err
}

// draining yields each entry once, and lets go of it.
func draining(entries []*entry.Entry) iter.Seq[*entry.Entry] {
	return func(yield func(*entry.Entry) bool) {
		for i, e := range entries {
			if entries[i] = nil; !yield(e) {
				return
			}
		}
	}
}

// sendInitial sends an ADDED event for each object, unless sender does.
func (w *Watcher) sendInitial(ctx context.Context, objects iter.Seq[encoded.Object], sender InitialSender) (sent int, err error) {
	store := w.dispatcher.Encoded
	if sender != nil {
		// Each of its events stands for many entries, and so is oversized.
		return sender(ctx, store.Stages(objects, w.selector.Weight > 0), func(event watch.Event) error { return w.send(ctx, event, maxOutboxBytes+1) })
	}
	for frames := range store.FrameSets(objects) {
		for i, o := range frames.Objects {
			obj := &eventObject{entry: o.(*entry.Entry), store: store, out: w.out, frames: frames, frameIndex: i}
			if err := w.send(ctx, watch.Event{Type: watch.Added, Object: obj}, entry.MaxBytes(obj.entry, nil)); err != nil {
				return sent, err
			}
			sent++
		}
	}
	return sent, nil
}

// catchUp returns nil once the watcher is at the position until, or has rejoined.
func (w *Watcher) catchUp(ctx context.Context, until int64) error {
	for from := w.position.Load(); from < until; from = w.position.Load() {
		to, err := w.rejoin(ctx, from)
		if err != nil || from >= to {
			return err
		}
		if err := w.replayStep(ctx, min(to, until)); err != nil {
			return err
		}
	}
	return nil
}

// replayStep takes the watcher through history, some or all of the way to the position until.
func (w *Watcher) replayStep(ctx context.Context, until int64) error {
	from := w.position.Load()
	to := min(until, from+catchUpStep)
	events, ok := w.dispatcher.History.Read(make([]*history.Event, 0, to-from), from, to)
	if !ok && ctx.Err() == nil {
		next, ok := w.dispatcher.retention.next(w)
		if !ok {
			return errTooSlow
		}
		if w.position.Store(next.position); next.Event != nil {
			events = append(events, next.Event)
		}
	}
	// A send may wait until history has dropped these, and only the watcher's own events are then charged.
	for i, ev := range events {
		if w.selective && !w.mayWant(ev) {
			if events[i] = nil; ev.Revision > w.after {
				w.dispatcher.countFiltered(ev, w.selector, 1)
			}
		}
	}
	for i, ev := range events {
		if events[i] = nil; ctx.Err() != nil {
			break
		}
		if err := w.replay(ctx, ev); err != nil {
			return err
		}
		if err := w.pass(ctx); err != nil {
			return err
		}
	}
	return context.Cause(ctx)
}

// rejoin returns how far dispatch has come, and makes the watcher live or self-filtering if it is there too.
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
	case w.notifier == nil:
		d.setState(w, live)
	default:
		d.setState(w, selfFiltering)
		w.filtering = true
	}
	return dispatched, nil
}

// replay sends the event at the watcher's position, if there is one and it concerns the watcher.
func (w *Watcher) replay(ctx context.Context, ev *history.Event) error {
	if ev == nil || ev.Revision <= w.after || !w.selector.Covers(ev.Key()) {
		return nil
	}
	if ev.Unreadable() {
		return w.unreadableError(ev)
	}
	seen := deliveryOf(ev, w.selector)
	if seen.entry == nil {
		w.dispatcher.countFiltered(ev, w.selector, 1)
		return nil
	}
	err := w.send(ctx, seen.eventFor(w), seen.bytes)
	if err == nil {
		w.revisionEnd = ev.RevisionEnd(w.position.Load())
	}
	return err
}

// pass moves the watcher beyond the event at its position, once an oversized one has been read.
func (w *Watcher) pass(ctx context.Context) (err error) {
	if w.out.oversized() {
		w.stopFiltering()
		err = w.out.awaitRoom(ctx, 0)
	}
	w.position.Add(1)
	return err
}

// unreadableError tells a value that has just gone bad from one that has been repaired since. A
// client that resumed into the latter again and again would never get past it, so it must list.
func (w *Watcher) unreadableError(ev *history.Event) error {
	if w.position.Load() >= w.openedAt && ev.After != nil && !ev.After.Readable() {
		return w.dispatcher.ReadError(entry.Failures(slices.Values([]*entry.Entry{ev.After})))
	}
	return apierrors.NewResourceExpired(fmt.Sprintf("too old resource version: %s was unreadable around revision %d", ev.Key(), ev.Revision))
}

func (w *Watcher) send(ctx context.Context, event watch.Event, bytes int64) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if w.out.offer(event, bytes) {
		return nil
	}
	w.stopFiltering()
	return w.out.send(ctx, event, bytes)
}

// finish ends the watch from its own goroutine.
func (w *Watcher) finish(err error) {
	d := w.dispatcher
	d.mu.Lock()
	d.setState(w, ended)
	d.mu.Unlock()
	if errors.Is(err, errClosed) && w.position.Load() < w.revisionEnd {
		err = errIncomplete
	}
	w.sendLast(err)
}

// sendLast may wait long for room. By now the watcher holds nothing but its channel, and its place
// among the limited number of watchers.
func (w *Watcher) sendLast(err error) {
	d := w.dispatcher
	if err == error(errTooSlow) {
		d.Metrics.Terminated.Inc()
	}
	if apierrors.IsResourceExpired(err) {
		w.out.takeBack()
	}
	// A client that has left needs no error.
	if !errors.Is(err, errClosed) && w.ctx.Err() == nil {
		select {
		case w.out.events <- apiwatch.ErrorEvent(err):
		case <-w.ctx.Done():
		}
	}
	d.release(w)
}
