package fanout

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"math"
	"slices"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"
	stock "k8s.io/apiserver/pkg/storage/cacher/metrics"

	"github.com/crowsnest/crowsnest/internal/encoded"
	"github.com/crowsnest/crowsnest/internal/quota"
	"github.com/crowsnest/crowsnest/internal/worker"
	"github.com/crowsnest/crowsnest/watchcache/internal/entry"
	"github.com/crowsnest/crowsnest/watchcache/internal/selector"
	"github.com/crowsnest/crowsnest/watchcache/internal/snapshot"
)

// The HTTP handler flushes whenever the channel is empty, so a buffer lets it write many events at once.
// Selective watchers get a smaller one because there can be so many more of them.
const (
	broadBuffer  = 127 // one more would take the next size class
	narrowBuffer = 16
)

// maxWatchWeight bounds what one watcher spends on an event.
const maxWatchWeight = 10_000

var (
	// errClosed ends a watch without an error event.
	errClosed = errors.New("the cache is closed")
	// errCoversUnreadable is replaced, outside the lock, by the error that names the keys.
	errCoversUnreadable = errors.New("the selector covers an unreadable value")
	errTooSlow          = apierrors.NewResourceExpired("too old resource version: the client fell further behind than history reaches")
)

// state says who sends to a watcher's channel, and with that who may close it.
//
//	starting → live or selfFiltering ⇄ lagging
//	    ↘              ↓              ↙
//	                 ended
type state uint8

const (
	starting      state = iota // its own goroutine, with initial or replayed events
	live                       // the dispatcher
	selfFiltering              // its own goroutine, when it is notified; in between, the dispatcher sends bookmarks
	lagging                    // its own goroutine, from history
	ended                      // nobody, apart from one last error
)

// InitialSender sends the initial events of a watch in a way of its own, and returns how many
// entries they stand for. It runs on the watcher's goroutine, and must return when ctx ends.
type InitialSender = func(ctx context.Context, stages iter.Seq[encoded.Stage], send func(watch.Event) error) (int, error)

// Request says what a watch is to deliver.
type Request struct {
	Selector *selector.Selector
	// After is the revision that the changes follow. It may be ahead of the cache.
	After int64
	// Initial sends the latest snapshot as ADDED events first, and takes After from it.
	Initial bool
	// Entries, if not nil, are sent in place of the snapshot. They are the content at After, in key order.
	Entries []*entry.Entry
	// SendInitial, if not nil, takes the place of an ADDED event for each entry.
	SendInitial InitialSender
	// Relay, if not nil, is given the deflated bytes of each later event while that is written.
	Relay *encoded.Relay
	// EndBookmark closes the initial events with a bookmark, and Bookmarks asks for periodic ones.
	EndBookmark, Bookmarks bool
	// OnStarted is called once the initial and replayed events are on their way, or never will be.
	OnStarted func()
}

// Watcher is one client's watch.
type Watcher struct {
	dispatcher *Dispatcher
	selector   *selector.Selector
	client     quota.Client
	// out is apart, because events point to it.
	out *outbox
	// ctx ends when the client is gone.
	ctx    context.Context
	cancel context.CancelFunc
	after  int64
	// openedAt is where history ended when the watch began.
	openedAt int64
	// bookmarked says that the client asked for bookmarks. selective is set unless the watch is of the whole resource.
	bookmarked, selective bool
	// notifier is nil if the dispatcher evaluates the selector.
	notifier *notifier

	// position is the next event to look at. A live watcher has one only for an oversized event.
	position atomic.Int64
	// These belong to the sender. revisionEnd is the position after the revision of the last
	// event sent, and filtering tells the watcher's goroutine that the state is selfFiltering.
	revisionEnd int64
	filtering   bool

	// These are guarded by the dispatcher's lock.
	state        state
	behind       bool
	interrupt    context.CancelCauseFunc // of the goroutine, while there is one
	pin          *snapshot.Pin           // until the initial events are out
	resumed      chan struct{}           // while it is suspended
	group        *group
	indexInGroup int
}

// Watch starts a watch, which lasts until Stop, the end of ctx or an error event. The error is
// a 400 for a huge selector, a 429 if there are too many watchers, a 410 if history does not reach
// back to After, or that of the unreadable keys that the selector covers.
func (d *Dispatcher) Watch(ctx context.Context, request Request) (*Watcher, error) {
	sel := request.Selector
	if sel.Weight > maxWatchWeight {
		return nil, apierrors.NewBadRequest(fmt.Sprintf("the selector is too large for a watch: it has more than %d requirements", maxWatchWeight))
	}
	if len(sel.Start) > selector.MaxTermBytes {
		return nil, apierrors.NewBadRequest(fmt.Sprintf("the name or namespace is too long for a watch: its key has more than %d bytes", selector.MaxTermBytes))
	}
	if err := d.ReadError(entry.Failures(slices.Values(request.Entries))); err != nil {
		return nil, err
	}
	buffer := broadBuffer
	if !sel.Recursive || len(sel.Terms) > 0 {
		buffer = narrowBuffer
	}
	w := &Watcher{
		dispatcher: d, selector: sel, client: quota.ClientOf(ctx), after: request.After, revisionEnd: math.MinInt64,
		out:        &outbox{events: make(chan watch.Event, buffer), emptied: worker.NewSignal(), share: d.outboxShare, relay: request.Relay},
		bookmarked: request.Bookmarks, selective: sel.Weight > 0 || sel.Start != d.Prefix,
	}
	w.ctx, w.cancel = context.WithCancel(ctx)

	s, nextBookmark, err := d.admit(w, &request, sel.Identity(), d.retireForeign(request.Entries))
	if errors.Is(err, errCoversUnreadable) {
		err = d.ReadError(entry.Failures(s.Unreadable(sel, "")))
	}
	if err != nil {
		w.cancel()
		return nil, err
	}
	// The handler does not call Stop if it fails early.
	context.AfterFunc(w.ctx, w.Stop)
	d.announceBookmark(time.Now(), nextBookmark)
	return w, nil
}

// retireForeign returns the size of the entries that are not the cache's. No event would ever come to retire
// those, so that is done now.
func (d *Dispatcher) retireForeign(entries []*entry.Entry) (bytes int64) {
	latest := d.Snapshots.Latest()
	for _, e := range entries {
		if latest.Get(e.Key()) != e {
			d.Encoded.Retire(e.Slot())
			bytes += e.Bytes()
		}
	}
	return bytes
}

// admit is the part of Watch that needs the lock, which keeps dispatch, and so the start of history,
// from passing the snapshot. It returns that snapshot.
func (d *Dispatcher) admit(w *Watcher, request *Request, identity string, ownBytes int64) (s *snapshot.Snapshot, nextBookmark time.Time, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	s = d.Snapshots.Latest()
	var initial iter.Seq[*entry.Entry]
	switch {
	case request.Entries != nil:
		initial = snapshot.Matching(w.selector, slices.Values(request.Entries))
	case request.Initial:
		w.after, initial = s.Revision(), s.Select(w.selector, "")
	}
	position, _, inHistory := d.History.After(w.after)
	switch {
	case errors.Is(d.closedBy, errClosed):
		err = apierrors.NewTooManyRequests("the cache is shutting down", 1)
	case d.closedBy != nil:
		err = d.closedBy
	case request.Entries == nil && s.CoversUnreadable(w.selector):
		err = errCoversUnreadable
	case !inHistory:
		err = apierrors.NewResourceExpired(fmt.Sprintf("too old resource version: %d (%d)", w.after, d.History.Extent().Floor))
	default:
		if err = d.quota.Take(w.client); err != nil {
			d.Metrics.Refused("watchers")
		}
	}
	if err != nil {
		return s, nextBookmark, err
	}

	d.index.add(w, identity)
	w.notifier, w.openedAt = w.group.notifier, s.Position()
	d.shareOutboxBytes()
	d.counts[starting]++
	if w.selector.Sharded() {
		stock.RecordShardedWatchStarted(d.Metrics.GroupResource)
	}
	if request.Bookmarks {
		now := time.Now()
		deadline, _ := w.ctx.Deadline()
		d.bookmarks.Add(w, now, deadline)
		nextBookmark = d.bookmarks.Next(now)
	}
	if initial != nil && (!w.selective || ownBytes > 0) {
		held := s
		if w.selective {
			held = nil // It takes its entries out of the snapshot.
		}
		w.pin = new(held.Pin(ownBytes, func() { w.Fail(errTooSlow) }))
	}
	first := &prelude{initial: initial, sendInitial: request.SendInitial, endBookmark: request.EndBookmark, onStarted: request.OnStarted}
	w.position.Store(position)
	d.startCatchUp(w, starting, func(ctx context.Context) error { return w.sendPrelude(ctx, first) })
	return s, nextBookmark, nil
}

// ResultChan implements watch.Interface.
func (w *Watcher) ResultChan() <-chan watch.Event { return w.out.events }

// Stop implements watch.Interface. Events already in the channel stay readable.
func (w *Watcher) Stop() {
	w.cancel()
	w.Fail(errClosed)
}

// Done is closed when the watch has ended.
func (w *Watcher) Done() <-chan struct{} { return w.ctx.Done() }

// Fail ends the watch with an error event, after the events that are already in the channel.
func (w *Watcher) Fail(err error) {
	w.dispatcher.mu.Lock()
	defer w.dispatcher.mu.Unlock()
	w.dispatcher.end(w, err)
}

// end ends a watcher in any state. It needs mu, as do setState and what that calls.
func (d *Dispatcher) end(w *Watcher, cause error) {
	switch w.state {
	case ended:
	case live:
		d.setState(w, ended)
		if errors.Is(cause, errClosed) {
			d.release(w)
		} else {
			go w.sendLast(cause)
		}
	default:
		w.interrupt(cause)
	}
}

// release closes the channel of a watcher that has ended, and gives up its place.
func (d *Dispatcher) release(w *Watcher) {
	d.quota.Return(w.client)
	d.shareOutboxBytes()
	close(w.out.events)
	w.cancel()
}

func (d *Dispatcher) setState(w *Watcher, next state) {
	d.count(w.state, -1)
	d.count(next, 1)
	w.state = next
	w.wakeSuspended()
	d.setBehind(w, next == starting || next == lagging)
	if next == live || next == ended {
		w.interrupt, w.pin = nil, nil
	}
	if next == ended {
		d.index.remove(w)
		d.bookmarks.Remove(w)
		if w.selector.Sharded() {
			stock.RecordShardedWatchStopped(d.Metrics.GroupResource)
		}
	}
}

func (d *Dispatcher) count(s state, by int) {
	if d.counts[s] += by; s == lagging {
		d.Metrics.Resync.StalledWatchers.Add(float64(by))
	}
}

// setBehind says whether the watcher needs history from its position on.
func (d *Dispatcher) setBehind(w *Watcher, behind bool) {
	if w.behind = behind; !behind {
		delete(d.behind, w)
		return
	}
	d.behind[w] = struct{}{}
	d.Activity.Send()
	if position := w.position.Load(); w.selective && position < d.retention.minPosition.Load() {
		d.retention.minPosition.Store(position)
	}
}
