package etcd3

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
)

// ErrRestored ends the feeds and watches that began before etcd was restored or replaced.
var ErrRestored = errors.New("etcd was restored or replaced")

// timeline is one unbroken history of one cluster. Whoever holds revisions also holds the
// timeline that they came from, and stops trusting them when its context ends.
type timeline struct {
	ctx       context.Context
	end       context.CancelCauseFunc
	clusterID atomic.Uint64
	highest   atomic.Int64
}

func newTimeline() *timeline {
	t := &timeline{}
	t.ctx, t.end = context.WithCancelCause(context.Background())
	return t
}

// err is nil for as long as the timeline is etcd's.
func (t *timeline) err() error {
	if t.ctx.Err() == nil {
		return nil
	}
	return context.Cause(t.ctx)
}

// bind returns a context that also ends with the timeline, and with its cause.
func (t *timeline) bind(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	unbind := context.AfterFunc(t.ctx, func() { cancel(t.err()) })
	return ctx, func() {
		unbind()
		cancel(nil)
	}
}

// saw notes that etcd has committed the revision.
func (t *timeline) saw(revision int64) {
	for highest := t.highest.Load(); revision > highest; highest = t.highest.Load() {
		if t.highest.CompareAndSwap(highest, revision) {
			return
		}
	}
}

// checkCluster ends the timeline if the header is another cluster's.
func (t *timeline) checkCluster(header *etcdserverpb.ResponseHeader) {
	id := header.GetClusterId()
	if id == 0 || t.clusterID.CompareAndSwap(0, id) {
		return
	}
	if known := t.clusterID.Load(); known != id {
		t.end(fmt.Errorf("%w: the cluster ID changed from %x to %x", ErrRestored, known, id))
	}
}

// checkRead ends the timeline if a linearizable read, sent after floor had been seen, is behind it.
func (t *timeline) checkRead(header *etcdserverpb.ResponseHeader, floor int64) {
	t.checkCluster(header)
	if header.GetRevision() < floor {
		t.end(fmt.Errorf("%w: the revision went back from %d to %d", ErrRestored, floor, header.GetRevision()))
	}
	t.saw(header.GetRevision())
}
