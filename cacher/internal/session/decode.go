package session

import (
	"context"
	"fmt"
	goruntime "runtime"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/pause"
	"github.com/crowsnest/crowsnest/internal/worker"
	"github.com/crowsnest/crowsnest/watchcache"
)

const (
	// recordsPerWorker is the least computing that is worth another goroutine.
	recordsPerWorker = 4
	// A decode that takes longer than slowDecode is taken to be waiting rather than computing,
	// and slowWorkers of those run at once however many cores there are.
	slowDecode  = 2 * time.Millisecond
	slowWorkers = 16

	// maxRetriedAtOnce is how many failed records are tried at a time, which spares a KMS or webhook that is down.
	maxRetriedAtOnce = 4
	// giveUpCooldown is how long after the last unreadable value no further failure is waited out, unless
	// a value heals. Otherwise a long outage, or one client's writes, would hold up all events again and again.
	giveUpCooldown = 30 * time.Second
	// hangingAfter is how long no decode may return before the decoder says that it is stuck.
	hangingAfter = 500 * time.Millisecond
)

// decoder makes entries of records. It is safe for concurrent use.
type decoder struct {
	// decode may call a KMS or a conversion webhook.
	decode func(context.Context, feed.Record) (runtime.Object, error)
	cache  *watchcache.Cache
	// retryFor is how long a failure is retried.
	retryFor time.Duration
	// holdsUpNoEvents exempts the decoder from giveUpCooldown.
	holdsUpNoEvents bool

	mu sync.Mutex // guards the fields below
	// quick is set while decoding mostly computes rather than waits.
	quick    bool
	gaveUpAt time.Time
	// These serve stuck. activeAt is when a batch began or one of its decodes returned, and zero between
	// batches. retrying is a failure that is being waited out.
	activeAt time.Time
	retrying *watchcache.Entry
}

func (d *decoder) locked(do func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	do()
}

// stuck returns what a decoder with one caller is waiting for, or nil.
func (d *decoder) stuck() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if e := d.retrying; e != nil {
		_, err := e.Unreadable()
		return fmt.Errorf("it is retrying %s, which cannot be decrypted or decoded: %w", e.Key(), err)
	}
	if waited := time.Since(d.activeAt); !d.activeAt.IsZero() && waited > hangingAfter {
		return fmt.Errorf("no value has been decoded for %v, as when a KMS or a conversion webhook hangs", waited.Round(hangingAfter))
	}
	return nil
}

// endCooldown is for when a fault has passed, so that the next is waited out again.
func (d *decoder) endCooldown() { d.locked(func() { d.gaveUpAt = time.Time{} }) }

// entries returns an entry for each record, and nil for a deletion. A failure is retried, and
// in the end gives an unreadable entry. So the only error is the end of ctx, and no entries come with it.
func (d *decoder) entries(ctx context.Context, records []feed.Record) ([]*watchcache.Entry, error) {
	entries, err := d.once(ctx, records)
	var failed []int
	for i, e := range entries {
		if e != nil && !e.Readable() {
			failed = append(failed, i)
		}
	}
	if err != nil || len(failed) == 0 {
		return entries, err
	}
	retryFor := d.retryFor
	d.locked(func() {
		if d.retrying = entries[failed[0]]; time.Since(d.gaveUpAt) < giveUpCooldown {
			retryFor = 0
		}
	})
	defer d.locked(func() { d.retrying = nil })
	passed := pause.RetryTransient(ctx, retryFor, func() bool {
		failed = d.retry(ctx, records, entries, failed)
		return len(failed) == 0
	})
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}
	if !passed && !d.holdsUpNoEvents {
		d.locked(func() { d.gaveUpAt = time.Now() })
	}
	return entries, nil
}

// retry tries a few of the failed records, and all the others if one of those succeeds. It returns
// the indexes that still fail, the untried first.
func (d *decoder) retry(ctx context.Context, records []feed.Record, entries []*watchcache.Entry, failed []int) []int {
	try := func(indexes []int) (still []int) {
		again := make([]feed.Record, len(indexes))
		for place, i := range indexes {
			again[place] = records[i]
		}
		decoded, err := d.once(ctx, again)
		if err != nil {
			return indexes
		}
		for place, i := range indexes {
			if e := decoded[place]; e.Readable() {
				entries[i] = e
			} else {
				still = append(still, i)
			}
		}
		return still
	}
	n := min(maxRetriedAtOnce, len(failed))
	still, others := try(failed[:n]), failed[n:]
	if len(still) < n {
		others = try(others)
	}
	return slices.Concat(others, still)
}

// once is entries without the retries. It returns when ctx ends, even if a decode hangs.
func (d *decoder) once(ctx context.Context, records []feed.Record) ([]*watchcache.Entry, error) {
	if len(records) == 0 {
		return nil, context.Cause(ctx)
	}
	var quick bool
	d.locked(func() { quick, d.activeAt = d.quick, time.Now() })
	defer d.locked(func() { d.activeAt = time.Time{} })
	return pause.Abandon(ctx, func() ([]*watchcache.Entry, error) {
		entries := d.inParallel(ctx, records, quick)
		if err := context.Cause(ctx); err != nil {
			return nil, err // Some records were skipped.
		}
		return entries, nil
	})
}

func (d *decoder) inParallel(ctx context.Context, records []feed.Record, quick bool) []*watchcache.Entry {
	entries := make([]*watchcache.Entry, len(records))
	cores := goruntime.GOMAXPROCS(0)
	workers := max(1, min(cores, len(records)/recordsPerWorker))
	if !quick {
		workers = max(workers, min(slowWorkers, len(records)))
	}
	started := time.Now()
	worker.For(len(records), workers, func(i int) {
		if !records[i].Deleted && ctx.Err() == nil {
			entries[i] = d.entry(ctx, records[i])
			d.locked(func() { d.activeAt = time.Now() })
		}
	})
	// Workers beyond the cores' number slow each other down, which is no sign of waiting.
	quick = time.Since(started)*time.Duration(min(workers, cores)) <= slowDecode*time.Duration(len(records))
	d.locked(func() { d.quick = quick })
	return entries
}

func (d *decoder) entry(ctx context.Context, r feed.Record) *watchcache.Entry {
	var entry *watchcache.Entry
	obj, err := d.decode(ctx, r)
	if err == nil {
		entry, err = d.cache.NewEntry(r.Key, r.Revision, len(r.Value), obj)
	}
	if err != nil {
		return watchcache.NewUnreadable(r.Key, r.Revision, r.Value, err)
	}
	return entry
}

// reusing is entries for records of which the cache may hold some already. It takes those from
// there if the cache is trusted: after a restore, a key and revision can name another value.
func (d *decoder) reusing(ctx context.Context, records []feed.Record, trusted bool) ([]*watchcache.Entry, error) {
	snapshot := d.cache.Snapshot()
	entries := make([]*watchcache.Entry, len(records))
	var missing []feed.Record
	var places []int
	for i, r := range records {
		if e := entryOf(snapshot, r); trusted && e != nil {
			entries[i] = e
		} else {
			missing, places = append(missing, r), append(places, i)
		}
	}
	decoded, err := d.entries(ctx, missing)
	if err != nil {
		return nil, err
	}
	for i, e := range decoded {
		entries[places[i]] = e
	}
	return entries, nil
}

// entryOf returns nil unless the snapshot has the record's key at its revision, and could decode it.
func entryOf(snapshot *watchcache.Snapshot, r feed.Record) *watchcache.Entry {
	if e := snapshot.Get(r.Key); e != nil && e.Revision() == r.Revision && e.Readable() {
		return e
	}
	return nil
}

func changesOf(records []feed.Record, entries []*watchcache.Entry) []watchcache.Change {
	changes := make([]watchcache.Change, len(records))
	for i, r := range records {
		changes[i] = watchcache.Change{Key: r.Key, Revision: r.Revision, Created: r.Created, Entry: entries[i]}
	}
	return changes
}
