package fanout

import (
	"context"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/crowsnest/crowsnest/internal/encoded"
	"github.com/crowsnest/crowsnest/internal/worker"
)

const (
	// maxOutboxBytes is the most that a channel's events may keep alive. A channel gets at most
	// 1/minOutboxes of the budget, and all of a cache's together 1/allOutboxesShare.
	maxOutboxBytes   = 256 << 10
	minOutboxes      = 256
	allOutboxesShare = 16
)

// shareOutboxBytes follows each change in the number of watchers.
func (d *Dispatcher) shareOutboxBytes() {
	d.outboxShare.Store(min(maxOutboxBytes, d.Tracker.Limit()/max(minOutboxes, allOutboxesShare*int64(d.quota.Taken()))))
}

// outbox is a watcher's channel, with a bound on the bytes that its events keep alive. Those lie outside
// the budget once history has dropped the events, and a client may never read them.
//
// An event that is larger than the bound is oversized. It goes only into an empty channel, and nothing
// follows it there. Until it has been read it does not count as sent: the watcher keeps its position,
// like one that lags, and if history passes that, the event is taken back. No gap can come of this.
type outbox struct {
	events chan watch.Event
	share  *atomic.Int64 // the limit for a channel that is empty now
	// emptied is a hint from the objects of the events, since a channel does not tell when it is read.
	emptied worker.Signal
	relay   *encoded.Relay // of the request

	// These belong to the sender, and count from when the channel was last seen empty.
	limit, bytes, heaviest int64
}

// held returns an upper bound on the bytes in the channel.
func (o *outbox) held() int64 {
	queued := int64(len(o.events))
	if queued == 0 {
		o.limit, o.heaviest = o.share.Load(), 0
	}
	o.bytes = min(o.bytes, queued*o.heaviest)
	return o.bytes
}

// oversized reports whether the channel holds such an event, and so nothing else.
func (o *outbox) oversized() bool { return o.held() > o.limit }

func (o *outbox) fits(bytes int64) bool { return o.held()+bytes <= o.limit || o.heaviest == 0 }

// note counts each event as a byte at least, so that heaviest is 0 only for an empty channel.
func (o *outbox) note(bytes int64) { o.bytes, o.heaviest = o.bytes+bytes, max(o.heaviest, bytes, 1) }

// offer sends the event if there is room.
func (o *outbox) offer(event watch.Event, bytes int64) bool {
	if !o.fits(bytes) {
		return false
	}
	select {
	case o.events <- event:
		o.note(bytes)
		return true
	default:
		return false
	}
}

// send waits for room.
func (o *outbox) send(ctx context.Context, event watch.Event, bytes int64) error {
	if err := o.awaitRoom(ctx, bytes); err != nil {
		return err
	}
	select {
	case o.events <- event:
		o.note(bytes)
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// awaitRoom for 0 bytes returns once any oversized event has been read. It polls for the consumers
// that give no hint.
func (o *outbox) awaitRoom(ctx context.Context, bytes int64) error {
	for poll := time.Millisecond; !o.fits(bytes); poll = min(2*poll, 250*time.Millisecond) {
		select {
		case <-o.emptied:
		case <-time.After(poll):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

// signalIfEmpty is called by a consumer that has taken an event. A nil outbox ignores it.
func (o *outbox) signalIfEmpty() {
	if o != nil && len(o.events) == 0 {
		o.emptied.Send()
	}
}

// takeBack removes an oversized event, unless the client gets it first.
func (o *outbox) takeBack() {
	if o.oversized() {
		select {
		case <-o.events:
		default:
		}
	}
}
