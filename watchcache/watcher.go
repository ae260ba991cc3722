package watchcache

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"
	apirequest "k8s.io/apiserver/pkg/endpoints/request"
	stock "k8s.io/apiserver/pkg/storage/cacher/metrics"

	"github.com/crowsnest/crowsnest/internal/apiwatch"
	"github.com/crowsnest/crowsnest/internal/quota"
)

// The HTTP handler flushes whenever the channel is empty, so a buffer lets it batch. Selective
// watchers get a smaller one because there can be so many more of them.
const (
	broadBuffer  = 128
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

// watcherState says who sends to a watcher's channel, and with that who may close it.
//
//	starting → live or selfServed ⇄ lagging
//	    ↘              ↓           ↙
//	                 ended
type watcherState uint8

const (
	starting   watcherState = iota // its own goroutine, with initial or replayed events
	live                           // dispatch
	selfServed                     // its own goroutine, when its bell rings; in between, upkeep sends bookmarks
	lagging                        // its own goroutine, from history
	ended                          // nobody, apart from one last error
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
	client     quota.Client
	result     chan watch.Event
	// ctx ends when the client is gone.
	ctx    context.Context
	cancel context.CancelFunc
	after  int64
	// bookmarked says that the client asked for bookmarks, and remote that the watch is an API request's.
	bookmarked, remote bool
	// selective is set unless the watch is of the whole resource.
	selective bool
	// openedAt is where history ended when the watch began, and shedAtOpen is contents.shed then.
	openedAt, shedAtOpen int64

	// bell is nil if dispatch evaluates the selector.
	bell *bell

	// position is the next event to look at, unless the watcher is live.
	position atomic.Int64
	// These belong to the sender. revisionEnd is the position after the revision of the last
	// event sent, and serving tells the watcher's goroutine that the state is selfServed.
	revisionEnd int64
	serving     bool
	backlog     backlog
	// voided is set while no event may be encoded: see empty. Events point to it, so it is apart.
	voided *atomic.Bool

	// holdsSnapshot is set until the initial events are out. ownBytes is the size of those that the cache lacks.
	holdsSnapshot atomic.Bool
	ownBytes      int64

	// These are guarded by dispatcher.mu.
	state        watcherState
	withdrawn    bool
	interrupt    context.CancelCauseFunc // of the goroutine, while there is one
	group        *group
	indexInGroup int
}

// Watch starts a watch, which lasts until Stop, the end of ctx or an error event. The error is
// a 400 for a huge selector, a 429 if there are too many watchers, a 410 if history does not reach
// back to After, or that of the unreadable keys that the selector covers.
//
// The user in ctx may hold three watchers for each that MaxWatchers still has room for. There is
// no 429 for system:masters, the server's loopback client, or a ctx that is not a request's.
func (c *Cache) Watch(ctx context.Context, request WatchRequest) (*Watcher, error) {
	selector, d := request.Selector, c.dispatcher
	if selector.weight > maxWatchWeight {
		return nil, apierrors.NewBadRequest(fmt.Sprintf("the selector is too large for a watch: it has more than %d requirements", maxWatchWeight))
	}
	if len(selector.start) > maxTermBytes {
		return nil, apierrors.NewBadRequest(fmt.Sprintf("the name or namespace is too long for a watch: its key has more than %d bytes", maxTermBytes))
	}
	if err := c.config.ReadError(Failures(slices.Values(request.Entries))); err != nil {
		return nil, err
	}
	buffer := broadBuffer
	if !selector.recursive || len(selector.terms) > 0 {
		buffer = narrowBuffer
	}
	w := &Watcher{dispatcher: d, selector: selector, client: quota.ClientOf(ctx), result: make(chan watch.Event, buffer), revisionEnd: math.MinInt64}
	w.ctx, w.cancel = context.WithCancel(ctx)
	w.selective = selector.weight > 0 || selector.start != c.config.Prefix
	_, w.remote = apirequest.RequestInfoFrom(ctx)
	w.voided, w.ownBytes = new(atomic.Bool), c.Snapshot().adopt(request.Entries)
	s, nextBookmark, err := c.admit(w, request, selector.identity())
	if errors.Is(err, errCoversUnreadable) {
		err = c.config.ReadError(Failures(s.Unreadable(selector, "")))
	}
	if err != nil {
		w.cancel()
		return nil, err
	}
	// The handler does not call Stop if it fails early.
	context.AfterFunc(w.ctx, w.Stop)
	c.announceBookmark(time.Now(), nextBookmark)
	return w, nil
}

// admit is the part of Watch that needs the dispatcher's lock, which keeps dispatch, and so the
// start of history, from passing the snapshot. It returns that snapshot.
func (c *Cache) admit(w *Watcher, request WatchRequest, identity string) (s *Snapshot, nextBookmark time.Time, err error) {
	d := c.dispatcher
	d.mu.Lock()
	defer d.mu.Unlock()
	s, w.after = c.Snapshot(), request.After
	first := &prelude{sendInitial: request.SendInitial, endBookmark: request.EndBookmark, onStarted: request.OnStarted}
	switch {
	case request.Entries != nil:
		first.initial = matching(w.selector, slices.Values(request.Entries))
	case request.Initial:
		w.after, first.initial = s.revision, s.Select(w.selector, "")
	}
	position, inHistory := d.history.after(w.after)
	switch {
	case errors.Is(d.closedBy, errClosed):
		err = apierrors.NewTooManyRequests("the cache is shutting down", 1)
	case d.closedBy != nil:
		err = d.closedBy
	case request.Entries == nil && s.unreadable.count(w.selector.start, w.selector.end) > 0:
		err = errCoversUnreadable
	case !inHistory:
		err = apierrors.NewResourceExpired(fmt.Sprintf("too old resource version: %d (%d)", w.after, d.history.extent().floor))
	default:
		if err = d.places.Take(w.client); err != nil {
			d.metrics.Refused("watchers")
		}
	}
	if err != nil {
		return s, nextBookmark, err
	}

	d.audience.add(w, identity)
	w.bell, w.openedAt, w.shedAtOpen, w.bookmarked = w.group.bell, s.position, s.shed, request.Bookmarks
	d.counts[starting]++
	d.backlogs.share(d.counts[starting] + d.counts[live] + d.counts[selfServed] + d.counts[lagging])
	if w.selector.shard != nil {
		stock.RecordShardedWatchStarted(d.config.Resource)
	}
	if request.Bookmarks {
		now := time.Now()
		deadline, _ := w.ctx.Deadline()
		d.bookmarks.Add(w, now, deadline)
		nextBookmark = d.bookmarks.Next(now)
	}
	w.holdsSnapshot.Store(first.initial != nil)
	d.leaveBehind(w, starting, position, first)
	return s, nextBookmark, nil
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

// upToDate reports whether the watcher has had all that was dispatched. If so, nothing else
// sends to it for as long as dispatcher.mu, which it needs, is held.
func (w *Watcher) upToDate() bool {
	return w.state == live || w.state == selfServed && w.bell.answeredBy(w)
}

// end ends a watcher in any state. It needs mu.
func (d *dispatcher) end(w *Watcher, cause error) {
	switch w.state {
	case ended:
	case starting, selfServed, lagging:
		w.interrupt(cause)
	case live:
		if errors.Is(cause, errClosed) || w.offer(apiwatch.ErrorEvent(cause)) {
			d.setState(w, ended)
			d.places.Return(w.client)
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
		if position := w.position.Load(); w.selective && position < d.retention.rearmost.Load() {
			d.retention.rearmost.Store(position)
		}
	} else {
		delete(d.behind, w)
	}
	if state == live || state == ended {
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
