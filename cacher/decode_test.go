package cacher

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/pause"
)

// faultyDecoder fails the records for which fails is true, and counts all calls.
func faultyDecoder(r rig, fails func(etcd3.Record) bool) (*decoder, *atomic.Int64) {
	var calls atomic.Int64
	return &decoder{cache: r.cache, decode: func(ctx context.Context, record etcd3.Record) (runtime.Object, error) {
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
		"a moment":             {outage: time.Millisecond},
		"a second":             {outage: time.Second},
		"behind some garbage":  {outage: time.Millisecond, garbage: 2 * probes, unreadable: 2 * probes},
		"longer than patience": {outage: time.Minute, unreadable: len(records)},
	} {
		withRig(t, name, 1, nil, func(t *testing.T, r rig) {
			started := time.Now()
			d, calls := faultyDecoder(r, func(record etcd3.Record) bool {
				return time.Since(started) < c.outage || record.Key < records[c.garbage].Key
			})
			entries, err := d.entries(r.ctx, records)
			expect.NoError(t, err)
			for i, e := range entries {
				expect.Equal(t, "key", e.Key(), records[i].Key)
			}
			expect.Equal(t, "unreadable entries", len(slices.DeleteFunc(entries, readable)), c.unreadable)
			expect.AtMost(t, "calls", calls.Load(), int64(2*len(records)+15*probes))
		})
	}
}

func TestUndecodableWritesDelayOthersOnlyOnce(t *testing.T) {
	withRig(t, "garbage", 1, nil, func(t *testing.T, r rig) {
		d, _ := faultyDecoder(r, func(etcd3.Record) bool { return true })
		waited := func() time.Duration {
			started := time.Now()
			_, err := d.entries(r.ctx, things(1, 2))
			expect.NoError(t, err)
			return time.Since(started)
		}
		expect.AtMost(t, "patience", pause.PassingFault, waited())
		expect.Equal(t, "the next wait", waited(), 0)
		time.Sleep(lastingFault)
		expect.AtMost(t, "patience, later", pause.PassingFault, waited())
	})
}

func TestHealingGetsPastValuesThatStayBroken(t *testing.T) {
	withRig(t, "heal", 1, nil, func(t *testing.T, r rig) {
		records := things(3*healBatch, 2)
		var mended atomic.Bool
		d, _ := faultyDecoder(r, func(record etcd3.Record) bool { return !mended.Load() || record.Key < records[healBatch].Key })
		entries, err := d.once(r.ctx, records)
		expect.NoError(t, err)
		expect.NoError(t, r.cache.Apply(changesOf(records, entries), records[len(records)-1].Revision))

		ctx, stop := context.WithCancel(r.ctx)
		h := newHealer(ctx, r.cache, d)
		defer h.wait()
		defer stop()
		h.notice(entries)
		time.Sleep(time.Minute)
		expect.Equal(t, "unreadable in the outage", r.cache.Stats().Unreadable, len(records))
		mended.Store(true)
		time.Sleep(time.Minute)
		expect.Equal(t, "unreadable after it", r.cache.Stats().Unreadable, healBatch)
	})
}
