package cacher

import (
	"context"
	goruntime "runtime"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/internal/parallel"
	"github.com/crowsnest/crowsnest/internal/pause"
	"github.com/crowsnest/crowsnest/watchcache"
)

const (
	// recordsPerWorker is the least computing that is worth another goroutine.
	recordsPerWorker = 4
	// A decode that takes longer than slowDecode is taken to be waiting rather than computing,
	// and slowWorkers of those run at once however many cores there are.
	slowDecode  = 2 * time.Millisecond
	slowWorkers = 16

	// probes is how many failed records are tried at a time, which spares a KMS or webhook that is down.
	probes = 4
	// lastingFault is how long after a wait in vain no further failure is waited out. Otherwise one
	// client's undecodable writes could hold up the events of all, again and again.
	lastingFault = 30 * time.Second
)

// decoder makes entries of records. It is safe for concurrent use.
type decoder struct {
	// decode may call a KMS or a conversion webhook.
	decode func(context.Context, etcd3.Record) (runtime.Object, error)
	cache  *watchcache.Cache

	// quick is set while decoding mostly computes rather than waits.
	quick    atomic.Bool
	gaveUpAt atomic.Pointer[time.Time]
}

// entries returns an entry for each record, and nil for a deletion. A failure is retried for a
// moment, and then gives an unreadable entry. So the only error is the end of ctx.
func (d *decoder) entries(ctx context.Context, records []etcd3.Record) ([]*watchcache.Entry, error) {
	entries, err := d.once(ctx, records)
	var failed []int
	for i, e := range entries {
		if e != nil && !readable(e) {
			failed = append(failed, i)
		}
	}
	if err != nil || len(failed) == 0 {
		return entries, err
	}
	patience := pause.PassingFault
	if at := d.gaveUpAt.Load(); at != nil && time.Since(*at) < lastingFault {
		patience = 0
	}
	passed := pause.WhilePassing(ctx, patience, func() bool {
		failed = d.retry(ctx, records, entries, failed)
		return len(failed) == 0
	})
	if !passed && patience > 0 && ctx.Err() == nil {
		d.gaveUpAt.Store(new(time.Now()))
	}
	return entries, context.Cause(ctx)
}

// retry tries a few of the failed records, and all the others if one of those succeeds. It returns
// the indexes that still fail, the untried first.
func (d *decoder) retry(ctx context.Context, records []etcd3.Record, entries []*watchcache.Entry, failed []int) []int {
	try := func(indexes []int) (still []int) {
		again := make([]etcd3.Record, len(indexes))
		for place, i := range indexes {
			again[place] = records[i]
		}
		decoded, _ := d.once(ctx, again)
		for place, i := range indexes {
			if e := decoded[place]; e != nil && readable(e) {
				entries[i] = e
			} else {
				still = append(still, i)
			}
		}
		return still
	}
	n := min(probes, len(failed))
	still, others := try(failed[:n]), failed[n:]
	if len(still) < n {
		others = try(others)
	}
	return slices.Concat(others, still)
}

// once is entries without the retries.
func (d *decoder) once(ctx context.Context, records []etcd3.Record) ([]*watchcache.Entry, error) {
	entries := make([]*watchcache.Entry, len(records))
	if len(records) == 0 {
		return entries, context.Cause(ctx)
	}
	cores := goruntime.GOMAXPROCS(0)
	workers := max(1, min(cores, len(records)/recordsPerWorker))
	if !d.quick.Load() {
		workers = max(workers, min(slowWorkers, len(records)))
	}
	started := time.Now()
	parallel.For(len(records), workers, func(i int) {
		if !records[i].Deleted && ctx.Err() == nil {
			entries[i] = d.entry(ctx, records[i])
		}
	})
	// Workers beyond the cores' number slow each other down, which is no sign of waiting.
	d.quick.Store(time.Since(started)*time.Duration(min(workers, cores)) <= slowDecode*time.Duration(len(records)))
	return entries, context.Cause(ctx)
}

func (d *decoder) entry(ctx context.Context, r etcd3.Record) *watchcache.Entry {
	var entry *watchcache.Entry
	obj, err := d.decode(ctx, r)
	if err == nil {
		entry, err = d.cache.NewEntry(r.Key, r.Revision, len(r.Value), obj)
	}
	if err != nil {
		return d.cache.NewUnreadable(r.Key, r.Revision, r.Value, err)
	}
	return entry
}

// reusing is entries for records of which the cache may hold some already. It takes those from
// there if the cache is trusted: after a restore, a key and revision can name another value.
func (d *decoder) reusing(ctx context.Context, records []etcd3.Record, trusted bool) ([]*watchcache.Entry, error) {
	snapshot := d.cache.Snapshot()
	entries := make([]*watchcache.Entry, len(records))
	var missing []etcd3.Record
	var places []int
	for i, r := range records {
		if e := snapshot.Get(r.Key); trusted && e != nil && e.Revision() == r.Revision && readable(e) {
			entries[i] = e
		} else {
			missing, places = append(missing, r), append(places, i)
		}
	}
	decoded, err := d.entries(ctx, missing)
	for i, e := range decoded {
		entries[places[i]] = e
	}
	return entries, err
}

func readable(e *watchcache.Entry) bool {
	_, err := e.Unreadable()
	return err == nil
}

func changesOf(records []etcd3.Record, entries []*watchcache.Entry) []watchcache.Change {
	changes := make([]watchcache.Change, len(records))
	for i, r := range records {
		changes[i] = watchcache.Change{Key: r.Key, Revision: r.Revision, Created: r.Created, Entry: entries[i]}
	}
	return changes
}
