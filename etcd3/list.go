package etcd3

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/etcd3/metrics"

	"github.com/crowsnest/crowsnest/etcd3/internal/conn"
	"github.com/crowsnest/crowsnest/internal/apilist"
	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/telemetry"
)

// GetList implements storage.Interface.
func (s *Store) GetList(ctx context.Context, key string, opts storage.ListOptions, list runtime.Object) error {
	return readInto(ctx, list, func(list runtime.Object) error {
		items, err := apilist.Of(list)
		if err != nil {
			return err
		}
		end, err := s.Select(ctx, key, opts, decodedItems{items})
		if err != nil {
			return err
		}
		return items.Finish(opts, end)
	})
}

// decodedItems is a feed.Selection that holds the objects themselves.
type decodedItems struct{ apilist.Items }

func (decodedItems) Recall(feed.Record) bool { return false }
func (d decodedItems) Reset()                { d.Reserve(0) }

func (d decodedItems) Add(_ context.Context, _ feed.Record, obj runtime.Object) error {
	return d.Append(obj)
}

var _ feed.Selector = (*Store)(nil)

// Select implements feed.Selector.
func (s *Store) Select(ctx context.Context, key string, opts storage.ListOptions, items feed.Selection) (none apilist.End, _ error) {
	prefix, err := s.etcdKey(key, opts.Recursive)
	if err != nil {
		return none, err
	}
	ctx, end := telemetry.Trace(ctx, "List etcd3", s.resource, key)
	defer end()
	revision, resumeKey, err := storage.ValidateListOptions(prefix, versioner, opts)
	if err != nil {
		return none, err
	}
	c := &conn.Cursor{Resource: s.resource, Keys: conn.RangeOf(prefix, opts.Recursive), Revision: revision}
	if opts.Predicate.Limit > 0 {
		// The client has chosen the size of a page, and each further call would have etcd count the rest again.
		c.PageKeys = func(string) int64 { return conn.MaxPageKeys }
	}
	if resumeKey != "" {
		c.Keys.Start = resumeKey
	}
	p := &page{store: s, predicate: opts.Predicate, items: items}
	defer func(start time.Time) {
		metrics.RecordStorageListMetrics(s.resource, "", int(c.Passed), p.evaluated, items.Len())
		metrics.RecordListLatency(s.resource, opts.Recursive && s.cluster.Dialect().CanStream(), start)
	}(time.Now())

	start := *c
	// On kine a revision is chosen before the first read, and the client is not to blame if that is compacted.
	ownRevisionCompacted := func(err error) bool { return revision == 0 && c.Passed == 0 && errors.Is(err, rpctypes.ErrCompacted) }
	if !opts.Recursive {
		err = p.fillSingle(ctx, c)
	} else if err = p.fill(ctx, c); errors.Is(err, conn.ErrInterrupted) || ownRevisionCompacted(err) {
		start.Paged = true
		*c, *p = start, page{store: s, predicate: opts.Predicate, items: items}
		items.Reset()
		err = p.fill(ctx, c)
	}
	switch {
	case errors.Is(err, rpctypes.ErrCompacted):
		return none, expiredList(resumeKey, prefix)
	case errors.Is(err, rpctypes.ErrFutureRev):
		current, _ := s.GetCurrentResourceVersion(ctx) // only for the message
		return none, storage.NewTooLargeResourceVersionError(uint64(c.Revision), current, 0)
	case err != nil:
		return none, err
	case len(p.failures) > 0:
		return none, p.failures.err(s.resource)
	}
	return apilist.End{
		Revision: c.Revision,
		Prefix:   prefix,
		LastKey:  p.lastKey,
		More:     p.readPastLimit || c.Remaining > 0,
		Total:    c.Passed + c.Remaining,
	}, checkNotOlder(c.Revision, opts.ResourceVersion)
}

// page collects the items of one list response.
type page struct {
	store     *Store
	predicate storage.SelectionPredicate
	items     feed.Selection

	lastKey       string // the last key looked at
	readPastLimit bool   // keys were read after the page had filled up
	evaluated     int
	failures      readFailures
}

func (p *page) full() bool {
	return p.predicate.Limit > 0 && int64(p.items.Len()) >= p.predicate.Limit
}

// fill reads twice as much each time that a selector leaves the page short.
func (p *page) fill(ctx context.Context, c *conn.Cursor) error {
	for limit := max(p.predicate.Limit, 0); ; limit = max(limit, min(2*limit, conn.MaxPageKeys)) {
		err := p.store.cluster.Read(ctx, p.store.cluster.Requests, c, limit, func(kvs []*mvccpb.KeyValue) error { return p.add(ctx, kvs) })
		if err != nil || p.full() || c.Remaining <= 0 {
			return err
		}
	}
}

func (p *page) fillSingle(ctx context.Context, c *conn.Cursor) error {
	resp, err := p.store.get(ctx, "get", c.Keys.Start, c.Revision)
	if err != nil {
		return err
	}
	if c.Revision == 0 {
		c.Revision = resp.Revision
	}
	if resp.KV == nil {
		return nil
	}
	c.Passed++
	return p.add(ctx, []*mvccpb.KeyValue{resp.KV})
}

func (p *page) add(ctx context.Context, kvs []*mvccpb.KeyValue) error {
	defer func(start time.Time) { request.TrackDecodeLatency(ctx, time.Since(start)) }(time.Now())
	for _, kv := range kvs {
		if p.full() {
			p.readPastLimit = true
			return nil
		}
		p.lastKey = string(kv.Key)
		if ctx.Err() != nil {
			return storage.NewTimeoutError(p.lastKey, "request did not complete within requested timeout")
		}
		record := p.store.record(kv)
		if p.items.Recall(record) {
			p.evaluated++
			continue
		}
		obj, err := p.store.values.load(ctx, p.lastKey, kv.Value, kv.ModRevision, p.store.newFunc())
		if err != nil {
			if err := p.failures.add(p.store.resource, p.lastKey, err); err != nil {
				return err
			}
			continue
		}
		p.evaluated++
		matches, err := p.predicate.Matches(obj)
		if err == nil && matches {
			err = p.items.Add(ctx, record, obj)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
