package etcd3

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
	upstream "k8s.io/apiserver/pkg/storage/etcd3"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/pause"
)

// compactKey is where every API server on a cluster announces the revision that it is about
// to compact. It has no prefix.
const compactKey = "compact_rev_key"

// compactor takes part in the compaction protocol of Kubernetes, through upstream's step.
// Upstream's own loop is not used because it cannot follow a restore, after which the
// announced revision is lower or gone.
type compactor struct {
	cluster   *cluster
	announced atomic.Int64
	interval  atomic.Int64 // the shortest that any store asked for; 0 means never
	changed   chan struct{}
	// readDenial and writeDenial are etcd's refusals of compactKey, for as long as they last.
	readDenial, writeDenial atomic.Pointer[error]
}

func newCompactor(c *cluster) *compactor {
	return &compactor{cluster: c, changed: make(chan struct{}, 1)}
}

// request makes compaction happen at least once per interval.
func (c *compactor) request(interval time.Duration) {
	for interval > 0 {
		current := c.interval.Load()
		if current != 0 && current <= int64(interval) {
			return
		}
		if c.interval.CompareAndSwap(current, int64(interval)) {
			signal(c.changed)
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
	var turn compactTurn
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.changed:
		case <-time.After(time.Duration(c.interval.Load())):
			err := c.take(ctx, &turn)
			if noteDenial(&c.writeDenial, err); err != nil && ctx.Err() == nil {
				klog.FromContext(ctx).Error(err, "Could not compact etcd")
			}
		}
	}
}

// compactTurn is what one turn leaves for the next.
type compactTurn struct {
	line              *timeline
	version, revision int64
}

func (c *compactor) take(ctx context.Context, turn *compactTurn) (err error) {
	client := c.cluster.requests.Client.Client
	if _, err := c.cluster.revisions.current(ctx, compactKey); err != nil {
		return err
	}
	if line := c.cluster.revisions.timeline(); line != turn.line {
		*turn = compactTurn{line: line}
	}
	defer func() {
		// Upstream's step panics when the key that it saw last time has vanished.
		if p := recover(); p != nil {
			*turn, err = compactTurn{}, fmt.Errorf("starting over, as %s is gone: %v", compactKey, p)
		}
	}()
	turn.version, turn.revision, _, err = upstream.Compact(ctx, client, turn.version, turn.revision)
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
		case errors.Is(err, ErrRestored), errors.Is(err, ErrCompacted), time.Since(started) > 2*c.cluster.timeout:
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
	line := c.cluster.revisions.timeline()
	resp, err := c.cluster.streams.KV.Get(ctx, compactKey)
	if err != nil {
		return err
	}
	noteDenial(&c.readDenial, nil)
	var announced int64
	for _, kv := range resp.Kvs {
		announced = announcement(kv)
	}
	c.announced.Store(announced)
	w := &rangeWatch{cluster: c.cluster, line: line, keys: singleKey(compactKey)}
	return w.run(ctx, resp.Header.Revision, func(events []*mvccpb.Event, _ int64) error {
		for _, event := range events {
			// A server's first turn announces 0, which undoes nothing.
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

// WhyNoCompaction returns etcd's refusal to let the store's user take part in compaction, or nil.
func (s *Store) WhyNoCompaction() error {
	if err := cmp.Or(s.cluster.compactor.readDenial.Load(), s.cluster.compactor.writeDenial.Load()); err != nil {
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

// signal leaves one token in a channel of capacity 1.
func signal(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}
