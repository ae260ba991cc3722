package conn

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/storage/etcd3/metrics"
)

const (
	// PageBytes is the size of the values that one request should make etcd read. etcd limits a page in
	// keys, so each page's limit is set from the size of the one before.
	PageBytes     = 4 << 20
	firstPageKeys = 32
	// MaxPageKeys is the most keys that one request asks for.
	MaxPageKeys = 10_000
)

// ErrInterrupted ends a read that cannot go on where it was. It must start over, in pages.
var ErrInterrupted = errors.New("a range stream did not name the revision of its keys")

// Range is the etcd keys from Start up to, but without, End. With no End it is Start alone.
type Range struct{ Start, End string }

// RangeOf returns the key, or if recursive all keys that start with it.
func RangeOf(key string, recursive bool) Range {
	if recursive {
		return Range{key, clientv3.GetPrefixRangeEnd(key)}
	}
	return Range{Start: key}
}

// Cursor is a place in a range at one revision. Reading moves it forward.
type Cursor struct {
	Resource schema.GroupResource // for metrics
	Keys     Range                // what is still unread
	Revision int64                // 0 until the first read, if any revision will do
	KeysOnly bool
	// Paged rules out a range stream. etcd's client repeats a page that meets a passing fault.
	Paged bool
	// PageKeys, if set, says how many keys to ask for from a key on, in place of an estimate.
	PageKeys func(from string) int64

	Passed    int64 // keys passed so far
	Remaining int64 // keys after them, known once a read has returned
}

func (c *Cursor) options(limit int64) []clientv3.OpOption {
	options := []clientv3.OpOption{clientv3.WithRange(c.Keys.End), clientv3.WithRev(c.Revision), clientv3.WithLimit(limit)}
	if c.KeysOnly {
		options = append(options, clientv3.WithKeysOnly())
	}
	return options
}

func (c *Cursor) pass(kvs []*mvccpb.KeyValue, visit func([]*mvccpb.KeyValue) error) error {
	if len(kvs) == 0 {
		return nil
	}
	c.Keys.Start = string(kvs[len(kvs)-1].Key) + "\x00"
	c.Passed += int64(len(kvs))
	return visit(kvs)
}

// Read hands visit the next limit keys, or all for 0, a few megabytes at a time.
func (cl *Cluster) Read(ctx context.Context, client Client, c *Cursor, limit int64, visit func([]*mvccpb.KeyValue) error) error {
	if c.Keys.End == "" {
		return cl.readPages(ctx, client, c, 1, visit)
	}
	if limit > 0 && c.Revision == 0 && cl.Dialect().Kine {
		// Given a limit and no revision, kine names that of a later read than the keys are from.
		var err error
		if c.Revision, err = cl.CurrentRevision(ctx, c.Keys.Start); err != nil {
			return err
		}
	}
	before := c.Passed
	if !c.Paged && cl.Dialect().CanStream() {
		// An error of visit's can carry a gRPC status too, such as a KMS plugin's. It is not etcd's.
		var refused bool
		err := cl.readStream(ctx, client, c, limit, func(kvs []*mvccpb.KeyValue) error {
			err := visit(kvs)
			refused = err != nil
			return err
		})
		if err == nil || refused || ctx.Err() != nil || err == ErrInterrupted || !pagesMayHelp(err) {
			return err
		}
		if codeOf(err) == codes.Unimplemented {
			cl.dialect.update(func(d *Dialect) { d.noRangeStreamUntil = time.Now().Add(recheckInterval) })
		}
		// A stream names its revision and its count last, so it cannot always be picked up midway.
		if c.Passed > before && (c.Revision == 0 || c.Passed-before == limit) {
			return fmt.Errorf("%w: %w", ErrInterrupted, err)
		}
	}
	if limit > 0 {
		limit -= c.Passed - before
	}
	return cl.readPages(ctx, client, c, limit, visit)
}

// pagesMayHelp is false where a range stream failed for what it asked, or has used up the timeout.
// A member that stops or loses its leader ends streams in too many ways to list.
func pagesMayHelp(err error) bool {
	return codeOf(err) != codes.OutOfRange && !denied(err) && !apierrors.IsTimeout(err)
}

func (cl *Cluster) readStream(ctx context.Context, client Client, c *Cursor, limit int64, visit func([]*mvccpb.KeyValue) error) (err error) {
	defer func(start time.Time) {
		if codeOf(err) != codes.Unimplemented {
			metrics.RecordEtcdRequest("listStream", c.Resource, err, start)
		}
	}(time.Now())
	dog := newWatchdog(ctx, cl.Timeout)
	defer dog.stop()
	chunks, err := client.GetStream(dog.ctx, c.Keys.Start, c.options(limit)...)
	if err != nil {
		return dog.explain(err)
	}
	defer func() {
		// The client's goroutine ends only once its last chunk has been taken.
		dog.stop()
		for range chunks {
		}
	}()
	before, complete := c.Passed, false
	for chunk := range chunks {
		if err := chunk.Err(); err != nil {
			return dog.explain(err)
		}
		dog.answered()
		if err := c.pass(chunk.Kvs, visit); err != nil {
			return err
		}
		dog.waiting()
		if chunk.Header != nil && chunk.Header.ClusterId == 0 {
			cl.dialect.update(func(d *Dialect) { d.Kine = true })
			if limit > 0 && c.Revision == 0 {
				return ErrInterrupted // Only now is it known that this is kine.
			}
		}
		if chunk.Header != nil {
			complete, c.Remaining = true, chunk.Count-(c.Passed-before)
			if c.Revision == 0 {
				c.Revision = chunk.Header.Revision
			}
		}
	}
	if !complete {
		return errors.New("etcd ended a range stream before its last chunk")
	}
	return nil
}

func (cl *Cluster) readPages(ctx context.Context, client Client, c *Cursor, limit int64, visit func([]*mvccpb.KeyValue) error) error {
	stop, keys := c.Passed+limit, int64(firstPageKeys)
	for tooLarge := false; limit == 0 || c.Passed < stop; {
		if c.PageKeys != nil && !tooLarge {
			keys = min(max(1, c.PageKeys(c.Keys.Start)), MaxPageKeys)
		}
		if limit > 0 {
			keys = min(keys, stop-c.Passed)
		}
		start := time.Now()
		page, err := client.KV.Get(ctx, c.Keys.Start, c.options(keys)...)
		metrics.RecordEtcdRequest("list", c.Resource, err, start)
		if codeOf(err) == codes.ResourceExhausted && keys > 1 {
			keys, tooLarge = min(keys/2, firstPageKeys), true
			continue
		}
		if err != nil {
			return err
		}
		if c.Revision == 0 {
			c.Revision = page.Header.Revision
			if page.More && page.Header.ClusterId == 0 && !cl.Dialect().confirmedRecent() {
				continue // An old kine's page can be older than it says, unless it was asked for that revision.
			}
		}
		if page.More && len(page.Kvs) == 0 {
			return errors.New("etcd promised more keys after an empty page")
		}
		c.Remaining = page.Count - int64(len(page.Kvs))
		keys = nextPageKeys(page.Kvs)
		if err := c.pass(page.Kvs, visit); err != nil || !page.More {
			return err
		}
	}
	return nil
}

// nextPageKeys aims at PageBytes, but grows fourfold at most, as a few small values prove little.
func nextPageKeys(page []*mvccpb.KeyValue) int64 {
	bytes := int64(1)
	for _, kv := range page {
		bytes += int64(len(kv.Key) + len(kv.Value))
	}
	keys := int64(len(page))
	return max(1, min(keys*PageBytes/bytes, 4*keys, MaxPageKeys))
}
