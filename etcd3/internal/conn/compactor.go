package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	k8setcd "k8s.io/apiserver/pkg/storage/etcd3"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/pause"
	"github.com/crowsnest/crowsnest/internal/worker"
)

// compactKey is where every API server on a cluster announces the revision that it is about
// to compact. It has no prefix.
const compactKey = "compact_rev_key"

// compactor takes part in the compaction protocol of Kubernetes, through upstream's step.
// Upstream's own loop is not used because it cannot follow a restore, after which the
// announced revision is lower or gone.
type compactor struct {
	cluster *Cluster
	changed worker.Signal
	// interval is the shortest that any store asked for, where 0 means never.
	interval, announced atomic.Int64
	// readDenial and writeDenial are etcd's refusals of compactKey, for as long as they last.
	readDenial, writeDenial atomic.Pointer[error]
}

// CompactRevision is the last that was announced for compaction.
func (c *Cluster) CompactRevision() int64 { return c.compactor.announced.Load() }

// CompactEvery makes compaction happen at least once per interval, unless that is 0.
func (c *Cluster) CompactEvery(interval time.Duration) {
	for shortest := &c.compactor.interval; interval > 0; {
		if current := shortest.Load(); current != 0 && current <= int64(interval) {
			return
		} else if shortest.CompareAndSwap(current, int64(interval)) {
			c.compactor.changed.Send()
		}
	}
}

// run does nothing until a store asks for compaction. Without that, the key is none of our
// business, and etcd's user may have no right to it.
func (c *compactor) run(ctx context.Context) {
	select {
	case <-c.changed:
	case <-ctx.Done():
		return
	}
	var wg sync.WaitGroup
	wg.Go(func() { c.observe(ctx) })
	c.compact(ctx)
	wg.Wait()
}

// compact offers, each interval, to compact up to the revision seen one interval earlier.
func (c *compactor) compact(ctx context.Context) {
	var state compactState
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.changed:
		case <-time.After(time.Duration(c.interval.Load())):
			err := c.attempt(ctx, &state)
			if noteDenial(&c.writeDenial, err); err != nil && ctx.Err() == nil {
				klog.FromContext(ctx).Error(err, "Could not compact etcd")
			}
		}
	}
}

// compactState is what one attempt leaves for the next.
type compactState struct {
	timeline          *Timeline
	version, revision int64
}

func (c *compactor) attempt(ctx context.Context, state *compactState) (err error) {
	client := c.cluster.Requests.Client.Client
	if _, err := c.cluster.revisions.current(ctx, compactKey); err != nil {
		return err
	}
	if timeline := c.cluster.revisions.timeline(); timeline != state.timeline {
		*state = compactState{timeline: timeline}
	}
	defer func() {
		// Upstream's step panics when the key that it saw last time has vanished.
		if p := recover(); p != nil {
			*state, err = compactState{}, fmt.Errorf("starting over, as %s is gone: %v", compactKey, p)
		}
	}()
	state.version, state.revision, _, err = k8setcd.Compact(ctx, client, state.version, state.revision)
	return err
}

// observe keeps announced current, whoever compacts.
func (c *compactor) observe(ctx context.Context) {
	retry := pause.Backoff{Min: time.Second, Max: time.Minute}
	for logged := false; ; {
		started := time.Now()
		err := c.follow(ctx)
		noteDenial(&c.readDenial, err)
		switch {
		case ctx.Err() != nil:
			return
		case errors.Is(err, feed.ErrRestored), errors.Is(err, feed.ErrCompacted), time.Since(started) > 2*c.cluster.Timeout:
			retry.Reset()
			logged = false
		case !logged:
			logged = true
			klog.FromContext(ctx).Info("Cannot follow "+compactKey+", so exact lists are served for as long as history has them", "cause", err)
		}
		if !awaitRetry(ctx, &retry, err) {
			return
		}
	}
}

func (c *compactor) follow(ctx context.Context) error {
	timeline := c.cluster.revisions.timeline()
	resp, err := c.cluster.Streams.KV.Get(ctx, compactKey)
	if err != nil {
		return err
	}
	noteDenial(&c.readDenial, nil)
	var announced int64
	for _, kv := range resp.Kvs {
		announced = announcement(kv)
	}
	c.announced.Store(announced)
	w := &Watch{Cluster: c.cluster, Timeline: timeline, Keys: Range{Start: compactKey}}
	return w.Run(ctx, resp.Header.Revision, func(events []*mvccpb.Event, _ int64) error {
		for _, event := range events {
			// A server's first attempt announces 0, which undoes nothing.
			announced = max(announced, announcement(event.Kv))
		}
		c.announced.Store(announced)
		return nil
	})
}

// noteDenial records the result of a call. Any other failure says nothing about rights.
func noteDenial(denial *atomic.Pointer[error], err error) {
	if err == nil {
		denial.Store(nil)
	} else if denied(err) {
		denial.Store(&err)
	}
}

// WhyNoCompaction returns etcd's refusal to let its user take part in compaction, or nil.
func (c *Cluster) WhyNoCompaction() error {
	if err := cmp.Or(c.compactor.readDenial.Load(), c.compactor.writeDenial.Load()); err != nil {
		return fmt.Errorf("it needs to read and write the key %s: %w", compactKey, *err)
	}
	return nil
}

func announcement(kv *mvccpb.KeyValue) int64 {
	revision, err := strconv.ParseInt(string(kv.Value), 10, 64)
	if err != nil {
		return 0
	}
	return revision
}
