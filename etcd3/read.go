package etcd3

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/storage/etcd3/metrics"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
)

const (
	// PageBytes is the size of the values that one request should make etcd read. etcd limits a page in
	// keys, so each page's limit is set from the size of the one before.
	PageBytes     = 4 << 20
	firstPageKeys = 32
	// MaxPageKeys is the most keys that one request asks for.
	MaxPageKeys = 10_000
)

// errInterrupted ends a read that cannot go on where it was. It must start over, in pages.
var errInterrupted = errors.New("a range stream did not name the revision of its keys")

// keyRange is the etcd keys from start up to, but without, end. With no end it is start alone.
type keyRange struct{ start, end string }

func keysUnder(prefix string) keyRange { return keyRange{prefix, clientv3.GetPrefixRangeEnd(prefix)} }
func singleKey(key string) keyRange    { return keyRange{start: key} }

func rangeOf(key string, recursive bool) keyRange {
	if recursive {
		return keysUnder(key)
	}
	return singleKey(key)
}

// cursor is a place in a range at one revision. Reading moves it forward.
type cursor struct {
	keys     keyRange // what is still unread
	revision int64    // 0 until the first read, if any revision will do
	keysOnly bool
	// paged rules out a range stream. etcd's client repeats a page that meets a passing fault.
	paged bool
	// pageKeys, if set, says how many keys to ask for from a key on, in place of an estimate.
	pageKeys func(from string) int64

	read      int64 // keys passed so far
	remaining int64 // keys after them, known once a read has returned
}

func (c *cursor) options(limit int64) []clientv3.OpOption {
	options := []clientv3.OpOption{clientv3.WithRange(c.keys.end), clientv3.WithRev(c.revision), clientv3.WithLimit(limit)}
	if c.keysOnly {
		options = append(options, clientv3.WithKeysOnly())
	}
	return options
}

func (c *cursor) pass(kvs []*mvccpb.KeyValue, visit func([]*mvccpb.KeyValue) error) error {
	if len(kvs) == 0 {
		return nil
	}
	c.keys.start = string(kvs[len(kvs)-1].Key) + "\x00"
	c.read += int64(len(kvs))
	return visit(kvs)
}

// read hands visit the next limit keys, or all for 0, a few megabytes at a time.
func (s *Store) read(ctx context.Context, client client, c *cursor, limit int64, visit func([]*mvccpb.KeyValue) error) error {
	if c.keys.end == "" {
		return s.readPages(ctx, client, c, 1, visit)
	}
	if limit > 0 && c.revision == 0 && s.cluster.revisions.anonymous.Load() {
		// Given a limit and no revision, kine names that of a later read than the keys are from.
		var err error
		if c.revision, err = s.currentRevision(ctx); err != nil {
			return err
		}
	}
	before := c.read
	if !c.paged && s.canStream() {
		// An error of visit's can carry a gRPC status too, such as a KMS plugin's. It is not etcd's.
		var refused bool
		err := s.readStream(ctx, client, c, limit, func(kvs []*mvccpb.KeyValue) error {
			err := visit(kvs)
			refused = err != nil
			return err
		})
		if err == nil || refused || ctx.Err() != nil || err == errInterrupted || !pagesMayHelp(err) {
			return err
		}
		if codeOf(err) == codes.Unimplemented {
			s.cluster.retryStreamAt.Store(time.Now().Add(recheck).UnixNano())
		}
		// A stream names its revision and its count last, so it cannot always be picked up midway.
		if c.read > before && (c.revision == 0 || c.read-before == limit) {
			return fmt.Errorf("%w: %w", errInterrupted, err)
		}
	}
	if limit > 0 {
		limit -= c.read - before
	}
	return s.readPages(ctx, client, c, limit, visit)
}

// pagesMayHelp is false where a range stream failed for what it asked, or has used up the timeout.
// A member that stops or loses its leader ends streams in too many ways to list.
func pagesMayHelp(err error) bool {
	return codeOf(err) != codes.OutOfRange && !denied(err) && !apierrors.IsTimeout(err)
}

func (s *Store) canStream() bool {
	return utilfeature.DefaultFeatureGate.Enabled(features.EtcdRangeStream) && time.Now().UnixNano() >= s.cluster.retryStreamAt.Load()
}

func (s *Store) readStream(ctx context.Context, client client, c *cursor, limit int64, visit func([]*mvccpb.KeyValue) error) (err error) {
	defer func(start time.Time) {
		if codeOf(err) != codes.Unimplemented {
			metrics.RecordEtcdRequest("listStream", s.resource, err, start)
		}
	}(time.Now())
	dog := newWatchdog(ctx, s.cluster.timeout)
	defer dog.stop()
	chunks, err := client.GetStream(dog.ctx, c.keys.start, c.options(limit)...)
	if err != nil {
		return dog.explain(err)
	}
	defer func() {
		// The client's goroutine ends only once its last chunk has been taken.
		dog.stop()
		for range chunks {
		}
	}()
	before, complete := c.read, false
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
			s.cluster.revisions.anonymous.Store(true)
			if limit > 0 && c.revision == 0 {
				return errInterrupted // Only now is it known that this is kine.
			}
		}
		if chunk.Header != nil {
			complete, c.remaining = true, chunk.Count-(c.read-before)
			if c.revision == 0 {
				c.revision = chunk.Header.Revision
			}
		}
	}
	if !complete {
		return errors.New("etcd ended a range stream before its last chunk")
	}
	return nil
}

func (s *Store) readPages(ctx context.Context, client client, c *cursor, limit int64, visit func([]*mvccpb.KeyValue) error) error {
	stop, keys := c.read+limit, int64(firstPageKeys)
	for tooLarge := false; limit == 0 || c.read < stop; {
		if c.pageKeys != nil && !tooLarge {
			keys = min(max(1, c.pageKeys(c.keys.start)), MaxPageKeys)
		}
		if limit > 0 {
			keys = min(keys, stop-c.read)
		}
		start := time.Now()
		page, err := client.KV.Get(ctx, c.keys.start, c.options(keys)...)
		metrics.RecordEtcdRequest("list", s.resource, err, start)
		if codeOf(err) == codes.ResourceExhausted && keys > 1 {
			keys, tooLarge = min(keys/2, firstPageKeys), true
			continue
		}
		if err != nil {
			return err
		}
		if c.revision == 0 {
			c.revision = page.Header.Revision
			if page.More && page.Header.ClusterId == 0 && !s.cluster.revisions.recent.Load() {
				continue // An old kine's page can be older than it says, unless it was asked for that revision.
			}
		}
		if page.More && len(page.Kvs) == 0 {
			return errors.New("etcd promised more keys after an empty page")
		}
		c.remaining = page.Count - int64(len(page.Kvs))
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
