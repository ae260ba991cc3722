package feed

import (
	"context"
	"time"

	"k8s.io/klog/v2"
)

// Writer is how a driver's watch reports to its feed. An error from it ends the watch.
type Writer struct {
	*Feed
	ctx context.Context
}

// Opened is for each time that the store has accepted the watch. Filled waits for the first, so that
// no cache serves before the store has agreed to keep it current.
func (w Writer) Opened(resumed bool) (err error) {
	var first bool
	var received, breaks int64
	w.locked(func() { first, received, breaks, w.filled, w.outage = !w.filled, w.received, w.breaks, true, nil })
	if first {
		err = w.push(w.ctx, Message{Kind: Filled, Revision: received})
	}
	if err == nil && resumed {
		err = w.push(w.ctx, Message{Kind: Resumed, breaks: breaks})
	}
	return err
}

// Broke is for each watch that has ended or could not be opened, and will be tried again.
func (w Writer) Broke(cause error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.breaks, w.outage, w.pace = w.breaks+1, cause, Pace{}
	switch logger, first := klog.FromContext(w.ctx), w.breaks == w.breaksHandled+1; {
	case first && w.filled:
		logger.Info("The stream from "+w.Store+" broke; resuming it", "revision", w.received, "err", cause)
	case first || time.Since(w.loggedAt) >= w.LogInterval:
		logger.Error(cause, "The watch has not been confirmed by "+w.Store+"; retrying", "revision", w.received)
	default:
		return
	}
	w.loggedAt = time.Now()
}

// Changes takes whole revisions, the last of which is revision. With no records, it says that nothing
// has changed up to there.
func (w Writer) Changes(records []Record, revision int64) error {
	w.Timeline.Saw(revision)
	w.locked(func() { w.received = revision })
	return w.push(w.ctx, Message{Kind: Changes, Records: records, Revision: revision})
}
