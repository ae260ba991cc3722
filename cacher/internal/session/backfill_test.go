package session

import (
	"context"
	"testing"
	"time"

	"github.com/crowsnest/crowsnest/cacher/internal/route"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/pause"
	"github.com/crowsnest/crowsnest/internal/schedule"
	"github.com/crowsnest/crowsnest/watchcache"
)

func TestHowFarABackfillGoes(t *testing.T) {
	const filledAt = 10_000
	for name, c := range map[string]struct {
		wanted, compacted int64
		late, queued      time.Duration
		failure           error
		rounds            []int64
		floor             int64
		want              error
	}{
		"not needed":              {wanted: filledAt, floor: filledAt},
		"one round":               {wanted: 9_999, rounds: []int64{8_976}, floor: 8_976},
		"growing rounds":          {wanted: 2_000, rounds: []int64{8_976, 5_904, 2_000}, floor: 2_000},
		"beyond the limit":        {wanted: 1_999, floor: filledAt},
		"after the window":        {wanted: 9_999, late: time.Minute, floor: filledAt},
		"up to a compaction":      {wanted: 2_000, compacted: 9_500, rounds: []int64{8_976}, floor: 9_500},
		"a failure":               {wanted: 2_000, failure: errFault, rounds: []int64{8_976}, floor: filledAt},
		"waiting costs no time":   {wanted: 9_999, queued: backfillTimeout + time.Second, rounds: []int64{8_976}, floor: 8_976},
		"the client retries then": {wanted: 9_999, queued: time.Hour, floor: filledAt, want: route.MissBackfilling},
	} {
		withRig(t, name, filledAt, nil, func(t *testing.T, r rig) {
			var rounds []int64
			ctx, stop := context.WithCancel(r.ctx)
			b := newBackfill(ctx, r.cache, historySource{
				archive: archive{past: func(ctx context.Context, after int64) ([]feed.Record, int64, error) {
					if rounds = append(rounds, after); ctx.Err() != nil {
						return nil, 0, ctx.Err()
					}
					return nil, max(after, c.compacted), c.failure
				}},
				limit: func(ctx context.Context, _ schedule.Urgency, scan func() error) error {
					if !pause.For(ctx, c.queued) {
						return ctx.Err()
					}
					return scan()
				},
				decode: func(context.Context, []feed.Record) ([]*watchcache.Entry, error) { return nil, nil },
			}, backfillLimits{revisions: 8_000, budget: 1 << 20, window: time.Minute}, r.metrics)
			time.Sleep(c.late)
			// The second client finds everything settled.
			for range 2 {
				if err := b.awaitHistory(r.ctx, c.wanted); err != c.want {
					t.Errorf("got %v, want %v", err, c.want)
				}
			}
			stop()
			b.waiters.Wait()
			floor, _ := r.cache.HistoryFloor()
			expect.Equal(t, "rounds", rounds, c.rounds)
			expect.Equal(t, "floor", floor, c.floor)
		})
	}
}

func TestABackfillDecodesOnlyWhatTheBudgetHasRoomFor(t *testing.T) {
	const filledAt = 100
	for name, c := range map[string]struct{ incoming, floor int64 }{
		"room":                    {floor: 1},
		"feeds have taken it all": {incoming: 1 << 20, floor: filledAt},
	} {
		withRig(t, name, filledAt, nil, func(t *testing.T, r rig) {
			r.cache.Incoming().Add(c.incoming)
			defer r.cache.Incoming().Add(-c.incoming)
			decoded := false
			ctx, stop := context.WithCancel(r.ctx)
			b := newBackfill(ctx, r.cache, historySource{
				archive: archive{past: func(_ context.Context, after int64) ([]feed.Record, int64, error) {
					records := things(1, filledAt)
					records[0].Value = make([]byte, 1000)
					return records, after, nil
				}},
				limit: unlimited,
				decode: func(_ context.Context, records []feed.Record) ([]*watchcache.Entry, error) {
					decoded = true
					return r.entries(records), nil
				},
			}, backfillLimits{revisions: filledAt, budget: 1 << 20, window: time.Minute}, r.metrics)
			expect.NoError(t, b.awaitHistory(r.ctx, filledAt-1))
			stop()
			b.waiters.Wait()
			floor, _ := r.cache.HistoryFloor()
			expect.Equal(t, "floor", floor, c.floor)
			expect.Equal(t, "decoded", decoded, c.incoming == 0)
		})
	}
}
