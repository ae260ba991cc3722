package session

import (
	"context"
	"sync"
	"testing"
	"time"

	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/cacher/internal/route"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/schedule"
)

// scriptedFeed is a store at revision 20, which answers progress requests after dropping some.
type scriptedFeed struct {
	rig
	drops      int
	broken     bool
	err        error
	noProgress bool
	received   int64
	requests   int
}

func (f *scriptedFeed) Current(context.Context) (int64, error) { return 20, f.err }
func (f *scriptedFeed) Received() int64                        { return f.received }
func (f *scriptedFeed) WhyNoProgress() error {
	if f.noProgress {
		return errFault
	}
	return nil
}
func (f *scriptedFeed) Intact() bool { return !f.broken }
func (f *scriptedFeed) RequestProgress(revision int64) time.Duration {
	if f.cache.Snapshot().Revision() >= revision || f.noProgress {
		return maxProgressRetry
	}
	if f.requests++; f.requests > f.drops {
		expect.NoError(f.t, f.cache.Apply(nil, 20))
	}
	return maxProgressRetry
}

const (
	never            = 1 << 30
	maxProgressRetry = 100 * time.Millisecond
)

func freshnessOf(r rig, feed *scriptedFeed) *freshness {
	feed.rig = r
	return &freshness{ctx: r.ctx, feed: feed, cache: r.cache, metrics: r.metrics, readTimeout: 3 * time.Second, progressTimeout: time.Minute, stuck: func() error { return nil }}
}

func TestWhatAReadWaitsFor(t *testing.T) {
	for name, c := range map[string]struct {
		read     route.Read
		feed     scriptedFeed
		revision int64
		miss     error
		tooLarge bool
	}{
		"any revision":                  {read: route.Read{Consistency: route.NotOlderThan}, feed: scriptedFeed{drops: never}, revision: 10},
		"consistent":                    {revision: 20},
		"requests are dropped":          {feed: scriptedFeed{drops: 5}, revision: 20},
		"no progress comes":             {feed: scriptedFeed{drops: never}, miss: route.MissLagging},
		"the store has no progress":     {feed: scriptedFeed{noProgress: true}, miss: route.MissNoProgress},
		"the stream is broken":          {feed: scriptedFeed{broken: true}, miss: route.MissUnconfirmed},
		"the store was restored":        {feed: scriptedFeed{err: feed.ErrRestored}, miss: route.MissInDoubt},
		"a revision of the store's":     {read: route.Read{Consistency: route.NotOlderThan, Revision: 15}, revision: 20},
		"which does not arrive":         {read: route.Read{Consistency: route.NotOlderThan, Revision: 15}, feed: scriptedFeed{drops: never}, miss: route.MissLagging},
		"a revision beyond the store's": {read: route.Read{Consistency: route.NotOlderThan, Revision: 21}, tooLarge: true},
	} {
		withRig(t, name, 10, nil, func(t *testing.T, r rig) {
			f := freshnessOf(r, &c.feed)
			snapshot, err := f.snapshot(r.ctx, c.read)
			switch {
			case c.tooLarge && storage.IsTooLargeResourceVersion(err):
			case c.tooLarge || err != c.miss:
				t.Fatalf("got %v", err)
			case err == nil:
				expect.Equal(t, "revision", snapshot.Revision(), c.revision)
			}
			expect.Equal(t, "stalled", f.stalled.Load(), c.miss == route.MissLagging || c.miss == route.MissUnconfirmed)
			if f.stalled.Load() {
				started := time.Now()
				_, _ = f.snapshot(r.ctx, c.read)
				expect.AtMost(t, "the next read's wait", time.Since(started), 2*stalledTimeout+maxProgressRetry)
			}
		})
	}
}

func TestAnUnusedCacheAsksOnlyInItsTurn(t *testing.T) {
	for name, c := range map[string]struct {
		turn     bool
		drops    int
		requests int
		lagging  bool
	}{
		"no turn":        {},
		"a turn":         {turn: true, requests: 1},
		"a lost request": {turn: true, drops: 1, requests: 2},
		"no answer ever": {turn: true, drops: never, requests: 12, lagging: true},
	} {
		withRig(t, name, 10, nil, func(t *testing.T, r rig) {
			feed := &scriptedFeed{drops: c.drops}
			f := freshnessOf(r, feed)
			for beat := range 100 {
				f.onBeat(schedule.Beat{Revision: 20, CatchUp: c.turn && beat == 0})
				time.Sleep(5 * time.Second)
			}
			expect.Equal(t, "requests", feed.requests, c.requests)
			expect.Equal(t, "lagging", f.doubt() != nil, c.lagging)
		})
	}
}

func TestAHeartbeatServesBookmarksAndShowsItsFailure(t *testing.T) {
	withRig(t, "beat", 10, nil, func(t *testing.T, r rig) {
		feed := &scriptedFeed{}
		f := freshnessOf(r, feed)
		f.onBeat(schedule.Beat{Err: errFault})
		expect.Contains(t, "the doubt", f.doubt().Error(), errFault.Error())
		f.onBeat(schedule.Beat{Revision: 20})
		expect.NoError(t, f.doubt())
		f.prepareBookmarks()
		f.prepareBookmarks()
		expect.Equal(t, "revision", r.cache.Snapshot().Revision(), 20)
		expect.Equal(t, "requests", feed.requests, 1)
	})
}

func TestACacheThatAppliesNothingIsLagging(t *testing.T) {
	for name, noProgress := range map[string]bool{"with progress": false, "without": true} {
		withRig(t, name, 10, nil, func(t *testing.T, r rig) {
			f := freshnessOf(r, &scriptedFeed{received: 20, drops: never, noProgress: noProgress})
			for range 20 {
				f.onBeat(schedule.Beat{Revision: 20})
				time.Sleep(5 * time.Second)
			}
			expect.Equal(t, "lagging", f.doubt() != nil, true)
			expect.NoError(t, r.cache.Apply(nil, 20))
			f.onBeat(schedule.Beat{Revision: 20})
			expect.NoError(t, f.doubt())
		})
	}
}

func TestALargeListWaitsForACacheThatIsOnItsWay(t *testing.T) {
	for name, c := range map[string]struct {
		shape route.Shape
		// The cache has ten revisions to go, and takes this long for each of so many.
		pace  time.Duration
		steps int64
		miss  error
		wait  time.Duration
	}{
		"in time":       {route.LargeList, 900 * time.Millisecond, 10, nil, 9 * time.Second},
		"too slow":      {route.LargeList, 2 * time.Second, 10, route.MissLagging, 3 * time.Second},
		"it stops":      {route.LargeList, 900 * time.Millisecond, 4, route.MissLagging, 6 * time.Second},
		"for one value": {route.SingleKey, time.Second, 10, route.MissLagging, 3 * time.Second},
	} {
		withRig(t, name, 10, nil, func(t *testing.T, r rig) {
			var writer sync.WaitGroup
			defer writer.Wait()
			writer.Go(func() {
				for step := range c.steps {
					time.Sleep(c.pace)
					expect.NoError(t, r.cache.Apply(nil, 11+step))
				}
			})
			started := time.Now()
			if _, err := freshnessOf(r, &scriptedFeed{drops: never}).snapshot(r.ctx, route.Read{Shape: c.shape}); err != c.miss {
				t.Errorf("got %v", err)
			}
			expect.Equal(t, "the wait", time.Since(started).Round(time.Second), c.wait)
		})
	}
}
