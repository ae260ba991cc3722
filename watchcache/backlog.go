package watchcache

import (
	"cmp"
	"context"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"github.com/crowsnest/crowsnest/internal/ledger"
	"github.com/crowsnest/crowsnest/internal/pause"
)

// The events in a watcher's channel keep their entries alive. While history has the same events,
// that costs nothing more. Once it has let them go, a client that has stopped reading would hold
// memory outside the budget. So its watch ends with 410, as a lagging one's does, and the events
// are withdrawn: taken out of the channel again. A selective watcher's are charged to the budget
// instead while there is room, since it may be others' writes that have pushed them out of history.

const (
	// A channel may hold 1/lightShare of the budget without being looked after, up to maxLight,
	// and all of a cache's together 1/allLightShare.
	lightShare    = 256
	maxLight      = 128 << 10
	allLightShare = 16
	// Events are withdrawn from a client that has read none for stalledAfter, or that is still
	// reading them tricklingAfter its watch has ended.
	stalledAfter   = time.Second
	tricklingAfter = 10 * time.Second
)

// backlog is what may be in one watcher's channel.
type backlog struct {
	// These belong to the sender. They count from when the channel was last empty. No event in it
	// is from before oldest, which follows mark at the distance of the channel's capacity.
	bytes, events int64
	oldest, mark  int64
	// changes is the bytes of the events since oldest that are not initial ones, and markChanges those since mark.
	changes, markChanges int64
	initial              bool // is set while those are being sent

	// from is oldest while the backlog is heavy, and sent counts the events since it first was.
	from, sent atomic.Int64
	// held is changes while the backlog is heavy.
	held atomic.Int64
	// listed is set while the watcher is on its way to upkeep's list, or on it.
	listed atomic.Bool
	next   *Watcher
}

// weight is the most that the entry may come to keep alive, once its siblings have gone. A nil one has none.
func (e *Entry) weight() int64 {
	if e == nil {
		return 0
	}
	return max(e.size(), int64(e.storedSize))
}

// noteSent follows each send but that of the last error. queued is how many events were in the channel before.
func (w *Watcher) noteSent(queued int, bytes, position int64) {
	b, light := &w.backlog, w.dispatcher.backlogs.light.Load()
	switch {
	case queued == 0:
		if b.from.Load() != math.MaxInt64 {
			b.from.Store(math.MaxInt64)
		}
		b.bytes, b.events, b.oldest, b.mark = 0, 0, position, position
		b.changes, b.markChanges = 0, 0
	case b.events%int64(cap(w.result)) == 0:
		b.oldest, b.mark = b.mark, position
		b.changes, b.markChanges = b.markChanges, 0
	}
	if !b.initial {
		b.changes, b.markChanges = b.changes+bytes, b.markChanges+bytes
	}
	b.events++
	if b.bytes += bytes; b.bytes > light {
		b.held.Store(b.changes)
		b.from.Store(b.oldest)
		b.sent.Add(1)
		if !b.listed.Load() && b.listed.CompareAndSwap(false, true) {
			w.dispatcher.backlogs.add(w)
		}
	}
}

func (w *Watcher) heavy() bool { return len(w.result) > 0 && w.backlog.from.Load() != math.MaxInt64 }

// mayBookmark keeps a request's bookmarks from standing behind other events. They cannot be voided
// as those can, so one that slipped through a withdrawal would vouch for what the client never got.
func (w *Watcher) mayBookmark() bool { return !w.remote || len(w.result) == 0 }

// await returns once the client has read enough for done, of which a channel gives no sign.
func await(ctx context.Context, done func() bool) error {
	for retry := (pause.Backoff{Min: 50 * time.Microsecond, Max: 100 * time.Millisecond}); !done(); {
		if !retry.Wait(ctx) {
			return context.Cause(ctx)
		}
	}
	return nil
}

// backlogs is the watchers whose channels may hold much. Senders add to it without a lock, and
// upkeep alone reviews it.
type backlogs struct {
	budget int64
	// account has what selective watchers' channels hold beyond history.
	account *ledger.Account
	light   atomic.Int64
	added   atomic.Pointer[Watcher] // linked by backlog.next
	watched []watchedBacklog
}

type watchedBacklog struct {
	*Watcher
	// read changes when the client reads, which it last did at readAt.
	read            int64
	readAt, endedAt time.Time
	held            int64
}

// share sets what each of that many watchers may hold without being looked after.
func (b *backlogs) share(watchers int) {
	b.light.Store(min(maxLight, b.budget/max(lightShare, allLightShare*int64(watchers))))
}

func (b *backlogs) add(w *Watcher) {
	for w.backlog.next = b.added.Load(); !b.added.CompareAndSwap(w.backlog.next, w); {
		w.backlog.next = b.added.Load()
	}
	w.dispatcher.activity.signal()
}

// review withdraws what history, which now begins at start, has passed. It returns how many
// backlogs need another look.
func (b *backlogs) review(now time.Time, start int64) int {
	for w := b.added.Swap(nil); w != nil; {
		b.watched = append(b.watched, watchedBacklog{Watcher: w, readAt: now, read: w.backlog.sent.Load() - int64(len(w.result))})
		w, w.backlog.next = w.backlog.next, nil
	}
	// The lightest get the room first.
	for i := range b.watched {
		b.watched[i].held = b.watched[i].backlog.held.Load()
	}
	slices.SortFunc(b.watched, func(x, y watchedBacklog) int { return cmp.Compare(x.held, y.held) })
	b.account.Set(0)
	for i := range b.watched {
		if w := &b.watched[i]; !w.review(now, start) {
			w.Watcher = nil
		}
	}
	if b.watched = slices.DeleteFunc(b.watched, func(w watchedBacklog) bool { return w.Watcher == nil }); len(b.watched) == 0 {
		b.watched = nil
	}
	return len(b.watched)
}

// close is for when upkeep has stopped.
func (b *backlogs) close() {
	b.account.Set(0)
	b.account.Close()
}

func (w *watchedBacklog) review(now time.Time, start int64) (again bool) {
	if w.ctx.Err() != nil {
		return false
	}
	if !w.heavy() {
		// A sender that still saw the flag has put its event in the channel by now.
		w.backlog.listed.Store(false)
		return w.heavy() && w.backlog.listed.CompareAndSwap(false, true)
	}
	if read := w.backlog.sent.Load() - int64(len(w.result)); read != w.read {
		w.read, w.readAt = read, now
	}
	if w.backlog.from.Load() >= start {
		return true
	}
	d := w.dispatcher
	affordable := w.selective && now.Sub(w.readAt) < d.config.HistoryWindow && d.backlogs.account.MayGrow(w.held)
	d.mu.Lock()
	defer d.mu.Unlock()
	if affordable && w.state != ended {
		d.backlogs.account.Add(w.held)
		return true
	}
	if w.state != ended || w.endedAt.IsZero() {
		w.endedAt = now
	}
	if now.Sub(w.readAt) < stalledAfter && now.Sub(w.endedAt) < tricklingAfter {
		return true
	}
	w.withdrawn = true
	if w.state == live {
		d.leaveBehind(w.Watcher, lagging, d.position.Load(), nil)
	}
	if w.interrupt != nil {
		w.interrupt(errTooSlow)
	}
	return false
}

// empty takes the events out of the channel. Only its sender may call it.
//
// A client that wakes up at this very moment can receive an event from behind one that was taken.
// Were it to send that on and then lose its connection, its peer would resume beyond a gap. So no
// event of the watch can be encoded meanwhile, nor afterwards if the client did get one.
func (w *Watcher) empty() {
	w.voided.Store(true)
	for left := len(w.result); left > 0; left-- {
		select {
		case <-w.result:
		default:
			return
		}
	}
	w.voided.Store(false)
}
