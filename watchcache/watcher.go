package watchcache

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"
	stock "k8s.io/apiserver/pkg/storage/cacher/metrics"

	"github.com/crowsnest/crowsnest/bookmark"
	"github.com/crowsnest/crowsnest/internal/apiwatch"
)

// The HTTP handler flushes whenever the channel is empty, so a buffer lets it batch. Selective
// watchers get a smaller one because there can be so many more of them.
const (
	broadBuffer  = 128
	narrowBuffer = 16
)

var (
	// errClosed ends a watch without an error event.
	errClosed  = errors.New("the cache is closed")
	errTooSlow = apierrors.NewResourceExpired("too old resource version: the client fell further behind than history reaches")
)

// watcherState says who sends to a watcher's channel, and with that who may close it.
//
//	starting → live ⇄ lagging
//	    ↘       ↓      ↙
//	          ended
type watcherState uint8

const (
	starting watcherState = iota // its own goroutine, with initial or replayed events
	live                         // dispatch
	lagging                      // its own goroutine, from history
	ended                        // nobody, apart from one last error
)

// WatchRequest says what a watch is to deliver.
type WatchRequest struct {
	Selector *Selector
	// After is the revision that the changes follow. It may be ahead of the cache.
	After int64
	// Initial sends the latest snapshot as ADDED events first, and takes After from it.
	Initial bool
	// Entries, if not nil, are sent in place of the snapshot. They are the content at After, in key order.
	Entries []*Entry
	// SendInitial, if not nil, takes the place of an ADDED event for each entry.
	SendInitial InitialSender
	// EndBookmark closes the initial events with a bookmark, and Bookmarks asks for periodic ones.
	EndBookmark, Bookmarks bool
	// OnStarted is called once the initial and replayed events are on their way, or never will be.
	OnStarted func()
}

// Watcher is one client's watch.
type Watcher struct {
	dispatcher *dispatcher
	selector   *Selector
	result     chan watch.Event
	// ctx ends when the client is gone.
	ctx    context.Context
	cancel context.CancelFunc
	after  int64
	// openedAt is where history ended when the watch began.
	openedAt int64

	// position is the next event to look at, while starting or lagging.
	position atomic.Int64
	// revisionEnd is the position after the revision of the last event sent. It belongs to the sender.
	revisionEnd int64

	// These are guarded by dispatcher.mu.
	state     watcherState
	interrupt context.CancelCauseFunc // of the goroutine, while starting or lagging
	group     *group
	seat      int
}

// Watch starts a watch, which lasts until Stop, the end of ctx or an error event. The error is
// a 429 if there are too many watchers or selectors, a 410 if history does not reach back to After, or that
// of the unreadable keys that the selector covers.
func (c *Cache) Watch(ctx context.Context, request WatchRequest) (*Watcher, error) {
	w, err := c.watch(ctx, request)
	if err == nil && request.Bookmarks {
		now := time.Now()
		deadline, _ := ctx.Deadline()
		c.announceBookmark(now, bookmark.Due(now, deadline, c.config.BookmarkInterval))
	}
	return w, err
}

func (c *Cache) watch(ctx context.Context, request WatchRequest) (*Watcher, error) {
	selector, d := request.Selector, c.dispatcher
	if selector.weight > maxLoad {
		return nil, apierrors.NewBadRequest(fmt.Sprintf("the selector is too large for a watch: it has more than %d requirements", maxLoad))
	}
	buffer := broadBuffer
	if !selector.recursive || len(selector.terms) > 0 {
		buffer = narrowBuffer
	}
	w := &Watcher{dispatcher: d, selector: selector, after: request.After, result: make(chan watch.Event, buffer)}
	identity := selector.identity()

	// Holding the lock keeps dispatch, and so the start of history, from passing the snapshot.
	d.mu.Lock()
	defer d.mu.Unlock()
	s := c.Snapshot()
	var initial iter.Seq[*Entry]
	unreadable := s.Unreadable(selector, "")
	switch {
	case request.Entries != nil:
		unreadable = slices.Values(request.Entries)
		initial = matching(selector, slices.Values(request.Entries))
	case request.Initial:
		w.after = s.revision
		initial = s.Select(selector, "")
	}
	position, err := d.admit(w.after, unreadable)
	if err != nil {
		return nil, err
	}
	if !d.audience.add(w, identity) {
		d.metrics.Refused("selectors")
		return nil, apierrors.NewTooManyRequests(fmt.Sprintf(
			"the watchers of %s have too many distinct selectors that no equality term tells apart", d.config.Resource), 1)
	}

	w.openedAt = s.position
	w.ctx, w.cancel = context.WithCancel(ctx)
	d.counts[starting]++
	if selector.shard != nil {
		stock.RecordShardedWatchStarted(d.config.Resource)
	}
	if request.Bookmarks {
		deadline, _ := ctx.Deadline()
		d.bookmarks.Add(w, time.Now(), deadline)
	}
	d.leaveBehind(w, starting, position, &opening{initial: initial, sendInitial: request.SendInitial, endBookmark: request.EndBookmark, onStarted: request.OnStarted})
	// The handler does not call Stop if it fails early.
	context.AfterFunc(w.ctx, w.Stop)
	return w, nil
}

// admit returns the position at which a watch from the revision begins, or why it cannot.
func (d *dispatcher) admit(after int64, covered iter.Seq[*Entry]) (int64, error) {
	if errors.Is(d.closedBy, errClosed) {
		return 0, apierrors.NewTooManyRequests("the cache is shutting down", 1)
	}
	if d.closedBy != nil {
		return 0, d.closedBy
	}
	if d.counts[starting]+d.counts[live]+d.counts[lagging]+int(d.finishing.Load()) >= d.config.MaxWatchers {
		d.metrics.Refused("watchers")
		return 0, apierrors.NewTooManyRequests(fmt.Sprintf("%s has reached its limit of %d watchers", d.config.Resource, d.config.MaxWatchers), 1)
	}
	if err := d.config.ReadError(Failures(covered)); err != nil {
		return 0, err
	}
	position, ok := d.history.after(after)
	if !ok {
		return 0, apierrors.NewResourceExpired(fmt.Sprintf("too old resource version: %d (%d)", after, d.history.extent().floor))
	}
	return position, nil
}

// ResultChan implements watch.Interface.
func (w *Watcher) ResultChan() <-chan watch.Event { return w.result }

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

// offer sends the event if there is room.
func (w *Watcher) offer(event watch.Event) bool {
	select {
	case w.result <- event:
		return true
	default:
		return false
	}
}

func (w *Watcher) sent(ev *event, position int64) {
	w.revisionEnd = position + 1 + int64(ev.following)
}

// end ends a watcher in any state. It needs mu.
func (d *dispatcher) end(w *Watcher, cause error) {
	switch w.state {
	case ended:
	case starting, lagging:
		w.interrupt(cause)
	case live:
		if errors.Is(cause, errClosed) || w.offer(apiwatch.ErrorEvent(cause)) {
			d.setState(w, ended)
			close(w.result)
			w.cancel()
			return
		}
		// The error has to wait for room.
		d.leaveBehind(w, lagging, d.position.Load(), nil)
		w.interrupt(cause)
	}
}

// setState needs mu.
func (d *dispatcher) setState(w *Watcher, state watcherState) {
	d.activity.signal()
	d.counts[w.state]--
	if w.state = state; state != ended {
		d.counts[state]++
	}
	if state == starting || state == lagging {
		d.behind[w] = struct{}{}
	} else {
		delete(d.behind, w)
		w.interrupt = nil
	}
	if state == ended {
		d.audience.remove(w)
		d.bookmarks.Remove(w)
		if w.selector.shard != nil {
			stock.RecordShardedWatchStopped(d.config.Resource)
		}
	}
}
