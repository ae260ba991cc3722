package etcd3

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage/etcd3/metrics"

	"github.com/crowsnest/crowsnest/etcd3/internal/conn"
	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/internal/schedule"
)

var _ feed.Source = (*Store)(nil)

// Follow implements feed.Source.
func (s *Store) Follow(ctx context.Context, account *memory.Account) *feed.Feed {
	d := &driver{store: s, account: account, timeline: s.cluster.Timeline()}
	d.watch = d.newWatch()
	return feed.Start(ctx, d, feed.Config{Store: "etcd", Prefix: s.resourcePrefix, Timeline: d.timeline.Timeline, Account: account, LogInterval: s.cluster.Timeout})
}

// Decode implements feed.Source.
func (s *Store) Decode(ctx context.Context, r feed.Record) (runtime.Object, error) {
	return s.values.load(ctx, s.backendPrefix+r.Key, r.Value, r.Revision, s.newFunc())
}

// Scheduler implements feed.Source. There is one for each cluster.
func (s *Store) Scheduler() *schedule.Scheduler { return s.cluster.Scheduler }

// WhyNoCompaction implements feed.Source.
func (s *Store) WhyNoCompaction() error { return s.cluster.WhyNoCompaction() }

// driver is a feed.Driver and a feed.Archive.
type driver struct {
	store    *Store
	account  *memory.Account
	timeline *conn.Timeline
	watch    *conn.Watch
}

var _ feed.Archive = (*driver)(nil)

func (d *driver) newWatch() *conn.Watch {
	return &conn.Watch{Cluster: d.store.cluster, Timeline: d.timeline, Keys: d.store.allKeys(), WholeResponse: conn.WholeResponseFor(d.account.Budget().Limit())}
}

func (d *driver) CurrentRevision(ctx context.Context) (int64, error) {
	return d.store.currentRevision(ctx)
}
func (d *driver) WhyNoProgress() error { return d.store.cluster.Dialect().WhyNoProgress() }
func (d *driver) RequestProgress()     { d.watch.RequestProgress() }

func (d *driver) Scan(ctx context.Context, key string, recursive bool, visit func([]feed.Record) error) (int64, error) {
	etcdKey, err := d.store.etcdKey(key, recursive)
	if err != nil {
		return 0, err
	}
	// With the revision pinned, a broken range stream can be finished in pages.
	revision, err := d.CurrentRevision(ctx)
	if err != nil {
		return 0, err
	}
	return revision, d.read(ctx, &conn.Cursor{Keys: conn.RangeOf(etcdKey, recursive), Revision: revision}, visit)
}

// Keys needs pageKeys because before 3.7, etcd loads the values all the same.
func (d *driver) Keys(ctx context.Context, revision int64, pageKeys func(string, int64, int64) int64, visit func([]feed.Record) error) error {
	err := d.read(ctx, &conn.Cursor{Keys: d.store.allKeys(), Revision: revision, KeysOnly: true, PageKeys: func(from string) int64 {
		return pageKeys(from[len(d.store.backendPrefix):], conn.PageBytes, conn.MaxPageKeys)
	}}, visit)
	return cmp.Or(d.timeline.Err(), err)
}

func (d *driver) read(ctx context.Context, c *conn.Cursor, visit func([]feed.Record) error) error {
	s := d.store
	c.Resource = s.resource
	err := s.cluster.Read(ctx, s.cluster.Streams, c, 0, func(kvs []*mvccpb.KeyValue) error {
		records := make([]feed.Record, len(kvs))
		for i, kv := range kvs {
			records[i] = s.record(kv)
		}
		return visit(records)
	})
	if errors.Is(err, rpctypes.ErrCompacted) {
		return fmt.Errorf("%w: %w", feed.ErrCompacted, err)
	}
	return err
}

func (d *driver) Watch(ctx context.Context, after int64, to feed.Writer) error {
	s := d.store
	select {
	case <-s.cluster.VersionKnown():
	case <-ctx.Done():
	}
	d.watch.OnOpen = to.Opened
	d.watch.OnBreak = func(cause error, _ time.Duration) error {
		to.Broke(cause)
		return nil
	}
	return d.watch.Run(ctx, after, func(events []*mvccpb.Event, revision int64) error {
		records := make([]feed.Record, len(events))
		for i, event := range events {
			records[i], events[i] = s.change(event), nil
			metrics.RecordEtcdEvent(s.resource)
		}
		if len(events) == 0 {
			metrics.RecordEtcdBookmark(s.resource)
		}
		return to.Changes(records, revision)
	})
}

func (s *Store) record(kv *mvccpb.KeyValue) feed.Record {
	return feed.Record{
		Key:      string(kv.Key[len(s.backendPrefix):]),
		Revision: kv.ModRevision,
		Value:    kv.Value,
		Created:  kv.CreateRevision == kv.ModRevision,
	}
}

func (s *Store) change(event *mvccpb.Event) feed.Record {
	r := s.record(event.Kv)
	r.Deleted = event.Type == mvccpb.DELETE
	if event.PrevKv != nil {
		r.Previous = new(s.record(event.PrevKv))
	}
	return r
}
