package cacher

import (
	"context"
	"runtime"
	"time"

	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/internal/parallel"
	"github.com/crowsnest/crowsnest/watchcache"
)

const (
	// recordsPerWorker is the least computing that is worth another goroutine.
	recordsPerWorker = 4
	// A decode that takes longer than slowDecode is taken to be waiting rather than computing,
	// and slowWorkers of those run at once however many cores there are.
	slowDecode  = 2 * time.Millisecond
	slowWorkers = 16
)

// decode returns an entry for each record, and nil for a deletion. A value that cannot be decoded
// gives an unreadable entry, so the only error is the end of ctx.
func (s *session) decode(ctx context.Context, records []etcd3.Record) ([]*watchcache.Entry, error) {
	entries := make([]*watchcache.Entry, len(records))
	if len(records) == 0 {
		return entries, context.Cause(ctx)
	}
	workers := max(1, min(runtime.GOMAXPROCS(0), len(records)/recordsPerWorker))
	if s.slowDecode.Load() {
		workers = max(workers, min(slowWorkers, len(records)))
	}
	started := time.Now()
	parallel.For(len(records), workers, func(i int) {
		if !records[i].Deleted && ctx.Err() == nil {
			entries[i] = s.entry(ctx, records[i])
		}
	})
	// Workers beyond the cores' number slow each other down, which is no sign of waiting.
	busy := min(workers, runtime.GOMAXPROCS(0))
	s.slowDecode.Store(time.Since(started)*time.Duration(busy) > slowDecode*time.Duration(len(records)))
	return entries, context.Cause(ctx)
}

func (s *session) entry(ctx context.Context, r etcd3.Record) *watchcache.Entry {
	var entry *watchcache.Entry
	obj, err := s.store.etcd.Decode(ctx, r)
	if err == nil {
		entry, err = s.cache.NewEntry(r.Key, r.Revision, len(r.Value), obj)
	}
	if err != nil {
		return s.cache.NewUnreadable(r.Key, r.Revision, r.Value, err)
	}
	return entry
}

// decodeMissing is decode for records of which the cache may hold entries already.
func (s *session) decodeMissing(ctx context.Context, records []etcd3.Record) ([]*watchcache.Entry, error) {
	snapshot := s.cache.Snapshot()
	entries := make([]*watchcache.Entry, len(records))
	var missing []etcd3.Record
	var places []int
	for i, r := range records {
		if e := snapshot.Get(r.Key); e != nil && e.Revision() == r.Revision && readable(e) && s.feed.Intact() {
			entries[i] = e
		} else {
			missing, places = append(missing, r), append(places, i)
		}
	}
	decoded, err := s.decode(ctx, missing)
	for i, e := range decoded {
		entries[places[i]] = e
	}
	return entries, err
}

func readable(e *watchcache.Entry) bool {
	_, err := e.Unreadable()
	return err == nil
}
