package session

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/settings"
	"github.com/crowsnest/crowsnest/watchcache"
)

// faultyDecoder fails the records for which fails is true, and counts all calls.
func faultyDecoder(r rig, fails func(feed.Record) bool) (*decoder, *atomic.Int64) {
	var calls atomic.Int64
	return &decoder{cache: r.cache, retryFor: settings.Default().DecodePatience, decode: func(ctx context.Context, record feed.Record) (runtime.Object, error) {
		if calls.Add(1); fails(record) {
			return nil, errFault
		}
		return decodeThing(ctx, record)
	}}, &calls
}

func TestDecodingWaitsOutAPassingFault(t *testing.T) {
	records := things(100, 2)
	for name, c := range map[string]struct {
		outage     time.Duration
		garbage    int // how many of the first records never decode
		unreadable int
	}{
		"a moment":               {outage: time.Millisecond},
		"as long as stock bears": {outage: 30 * time.Second},
		"behind some garbage":    {outage: time.Millisecond, garbage: 2 * maxRetriedAtOnce, unreadable: 2 * maxRetriedAtOnce},
		"longer than patience":   {outage: time.Minute, unreadable: len(records)},
	} {
		withRig(t, name, 1, nil, func(t *testing.T, r rig) {
			started := time.Now()
			d, calls := faultyDecoder(r, func(record feed.Record) bool {
				return time.Since(started) < c.outage || record.Key < records[c.garbage].Key
			})
			entries, err := d.entries(r.ctx, records)
			expect.NoError(t, err)
			for i, e := range entries {
				expect.Equal(t, "key", e.Key(), records[i].Key)
			}
			expect.Equal(t, "unreadable entries", len(slices.DeleteFunc(entries, (*watchcache.Entry).Readable)), c.unreadable)
			expect.AtMost(t, "calls", calls.Load(), int64(2*len(records)+70*maxRetriedAtOnce))
		})
	}
}

func TestUndecodableWritesDelayOthersOnlyOnce(t *testing.T) {
	withRig(t, "garbage", 1, nil, func(t *testing.T, r rig) {
		d, _ := faultyDecoder(r, func(feed.Record) bool { return true })
		records := things(100, 2)
		waited := func() time.Duration {
			started := time.Now()
			entries, err := d.entries(r.ctx, records[:1])
			expect.NoError(t, err)
			expect.NoError(t, r.cache.Apply(changesOf(records[:1], entries), records[0].Revision))
			records = records[1:]
			return time.Since(started)
		}
		expect.AtMost(t, "patience", d.retryFor, waited())
		for range 10 {
			time.Sleep(giveUpCooldown / 2)
			expect.Equal(t, "a wait in the same outage", waited(), 0)
		}
		time.Sleep(giveUpCooldown)
		expect.AtMost(t, "patience, later", d.retryFor, waited())

		newHealer(r.ctx, r.cache, &decoder{cache: r.cache, decode: decodeThing}, d.endCooldown).round("")
		expect.AtMost(t, "patience, once all has healed", d.retryFor, waited())
	})
}

func TestOneClientsUndecodableValueCostsTheNextNoPatience(t *testing.T) {
	withRig(t, "side", 1, nil, func(t *testing.T, r rig) {
		d, _ := faultyDecoder(r, func(feed.Record) bool { return true })
		d.holdsUpNoEvents = true
		for range 2 {
			started := time.Now()
			_, err := d.entries(r.ctx, things(1, 2))
			expect.NoError(t, err)
			expect.AtMost(t, "patience", d.retryFor, time.Since(started))
		}
	})
}

// Each is gone from the cache by the time that the next comes.
func TestUndecodableWritesThatAreDeletedAgainDelayOthersOnlyOnce(t *testing.T) {
	withRig(t, "garbage", 1, nil, func(t *testing.T, r rig) {
		d, _ := faultyDecoder(r, func(feed.Record) bool { return true })
		started := time.Now()
		for _, created := range things(100, 2) {
			created.Revision *= 2
			records := []feed.Record{created, {Key: created.Key, Revision: created.Revision + 1, Deleted: true}}
			entries, err := d.entries(r.ctx, records)
			expect.NoError(t, err)
			expect.NoError(t, r.cache.Apply(changesOf(records, entries), records[1].Revision))
		}
		expect.AtMost(t, "the delay", time.Since(started), d.retryFor+time.Second)
	})
}

func TestADecodeThatHangsIsNamedAndNotWaitedFor(t *testing.T) {
	withRig(t, "hang", 1, nil, func(t *testing.T, r rig) {
		answer := make(chan struct{})
		d, calls := faultyDecoder(r, func(feed.Record) bool { <-answer; return false })
		expect.NoError(t, d.stuck())
		ctx, cancel := context.WithTimeout(r.ctx, 5*time.Second)
		defer cancel()
		time.AfterFunc(time.Second, func() { expect.Contains(t, "the cause", fmt.Sprint(d.stuck()), "conversion webhook hangs") })
		if _, err := d.entries(ctx, things(slowWorkers*recordsPerWorker, 2)); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v", err)
		}
		close(answer)
		synctest.Wait()
		expect.Equal(t, "calls", calls.Load(), slowWorkers)
	})
}

// healerOf applies the records as the decoder reads them now, and returns a healer that lasts until the test ends.
func (r rig) healerOf(d *decoder, records []feed.Record) (*healer, []*watchcache.Entry) {
	entries, err := d.once(r.ctx, records)
	expect.NoError(r.t, err)
	expect.NoError(r.t, r.cache.Apply(changesOf(records, entries), records[len(records)-1].Revision))
	h := newHealer(r.ctx, r.cache, d, d.endCooldown)
	r.t.Cleanup(h.wait)
	return h, entries
}

func TestRequestsShareTheirRetries(t *testing.T) {
	withRig(t, "retries", 1, nil, func(t *testing.T, r rig) {
		var mended atomic.Bool
		d, calls := faultyDecoder(r, func(feed.Record) bool { return !mended.Load() })
		records := things(3*healStep, 2)
		h, entries := r.healerOf(d, records)

		calls.Store(0)
		var requests sync.WaitGroup
		for range 1000 {
			requests.Go(func() { expect.Equal(t, "tried", h.retry(r.ctx, entries[0], time.Now().Add(retryTimeout)), true) })
			time.Sleep(time.Millisecond)
		}
		requests.Wait()
		expect.AtMost(t, "calls for a second of requests", calls.Load(), int64(time.Second/retrySpacing)+1)
		mended.Store(true)
		h.retry(r.ctx, entries[0], time.Now().Add(retryTimeout))
		expect.Equal(t, "unreadable after the next", r.cache.Stats().Unreadable, 0)
	})
}

func TestHealingGetsPastValuesThatStayBroken(t *testing.T) {
	withRig(t, "heal", 1, nil, func(t *testing.T, r rig) {
		records := things(3*healStep, 2)
		var mended atomic.Bool
		d, _ := faultyDecoder(r, func(record feed.Record) bool { return !mended.Load() || record.Key < records[healStep].Key })
		h, entries := r.healerOf(d, records)
		h.startIfUnreadable(entries)
		time.Sleep(time.Minute)
		expect.Equal(t, "unreadable in the outage", r.cache.Stats().Unreadable, len(records))
		mended.Store(true)
		time.Sleep(time.Minute)
		expect.Equal(t, "unreadable after it", r.cache.Stats().Unreadable, healStep)
	})
}
