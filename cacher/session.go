package cacher

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/internal/pause"
	"github.com/crowsnest/crowsnest/watchcache"
)

// session is one feed going into one cache. It ends, for good, at the first sign that the two
// could disagree. Its goroutines end with it.
type session struct {
	store *store
	feed  *etcd3.Feed
	cache *watchcache.Cache

	ctx context.Context
	end context.CancelCauseFunc
	wg  sync.WaitGroup

	// slowDecode is set while decoding mostly waits, as for a KMS or a webhook.
	slowDecode atomic.Bool
	// damaged is signalled when an unreadable entry is made.
	damaged chan struct{}
	// stalledAt is one more than the feed's progress count when a read last timed out.
	stalledAt atomic.Int64
	backfill  backfill
}

func newSession(ctx context.Context, s *store) *session {
	session := &session{store: s, cache: watchcache.New(s.cacheConfig), damaged: make(chan struct{}, 1)}
	session.ctx, session.end = context.WithCancelCause(ctx)
	session.feed = s.etcd.Feed(session.ctx)
	session.slowDecode.Store(true)
	return session
}

func (s *session) fill() error {
	for {
		batch, entries, err := s.next()
		if err != nil {
			return err
		}
		if batch.Kind == etcd3.Filled {
			s.cache.Start(batch.Revision)
			return nil
		}
		s.cache.Load(entries)
	}
}

// follow applies the feed until the session has to end, and returns why.
func (s *session) follow() error {
	for {
		batch, entries, err := s.next()
		if err != nil {
			return err
		}
		if batch.Kind == etcd3.Resumed {
			err = s.confirm()
		} else {
			err = s.cache.Apply(changesOf(batch.Records, entries), batch.Revision)
		}
		if err != nil {
			return err
		}
		s.noteDamage(entries)
	}
}

func (s *session) next() (etcd3.Batch, []*watchcache.Entry, error) {
	batch, err := s.feed.Next()
	if err != nil {
		return batch, nil, err
	}
	entries, err := s.decode(s.ctx, batch.Records)
	return batch, entries, err
}

func changesOf(records []etcd3.Record, entries []*watchcache.Entry) []watchcache.Change {
	changes := make([]watchcache.Change, len(records))
	for i, r := range records {
		changes[i] = watchcache.Change{Key: r.Key, Revision: r.Revision, Created: r.Created, Entry: entries[i]}
	}
	return changes
}

func (s *session) startUpkeep(mayBackfill bool) {
	s.wg.Go(s.heartbeat)
	s.wg.Go(s.heal)
	if s.store.cacher.settings.AuditInterval > 0 {
		s.wg.Go(s.auditPeriodically)
	}
	s.startBackfill(mayBackfill)
}

// heartbeat keeps a quiet cache's revision recent. That is what moves its bookmarks, lets its
// stream resume after a compaction, and notices a restore when no client is reading.
func (s *session) heartbeat() {
	interval := s.store.cacher.settings.Heartbeat
	for pause.For(s.ctx, wait.Jitter(interval, 0.2)) {
		ctx, cancel := context.WithTimeout(s.ctx, max(interval, s.store.cacher.settings.FreshnessTimeout))
		current, err := s.feed.Current(ctx)
		cancel()
		switch {
		case err == nil && s.cache.Snapshot().Revision() >= current && s.feed.Intact():
			s.stalledAt.Store(0)
		case err == nil:
			s.feed.RequestProgress(current)
		case errors.Is(err, etcd3.ErrRestored):
			s.end(err)
		}
	}
}

// close ends the watches with the cause, or cleanly if that is nil.
func (s *session) close(cause error) {
	s.end(nil)
	s.feed.Stop()
	s.wg.Wait()
	s.cache.Close(cause)
}
