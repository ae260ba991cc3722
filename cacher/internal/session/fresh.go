package session

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	stock "k8s.io/apiserver/pkg/storage/cacher/metrics"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/cacher/internal/route"
	"github.com/crowsnest/crowsnest/internal/apiwatch"
	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/schedule"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/watchcache"
)

const (
	// stalledTimeout replaces the freshness timeout once a wait for the cache has timed out.
	stalledTimeout = 20 * time.Millisecond
	// largeReadTimeouts is how many freshness timeouts a large read waits for a cache that is on its way. A
	// scan of the store in its place would only take the cores from it.
	largeReadTimeouts = 5
)

// progressSource is what freshness needs of a feed.Feed.
type progressSource interface {
	Current(context.Context) (int64, error)
	RequestProgress(revision int64) (again time.Duration)
	Received() int64
	WhyNoProgress() error
	Intact() bool
}

// freshness keeps a cache up with the store's revision, and knows when it is not.
//
// A cache learns of other resources' revisions only by asking for progress. It asks for a read that
// needs to be current, for a bookmark that is nearly due, and when the scheduler tells it to catch up.
// If a read or the scheduler goes unanswered for too long, the cache is stalled, and reads stop waiting.
type freshness struct {
	ctx     context.Context // ends with the cache
	feed    progressSource
	cache   *watchcache.Cache
	metrics *telemetry.Resource
	store   string // its name
	// stuck returns what the feed's decoder is waiting for, or nil.
	stuck func() error
	// readTimeout is how long a read waits, and progressTimeout how long the scheduler's request may go unanswered.
	readTimeout, progressTimeout time.Duration

	// stalled lasts until the cache has applied progress, or a heartbeat has found it current.
	stalled  atomic.Bool
	lastBeat atomic.Pointer[schedule.Beat]
	goal     goal // belongs to the heartbeat
}

// goal is a revision that the cache should reach.
type goal struct {
	revision int64
	// The cache has stood at from since then.
	from  int64
	since time.Time
}

// snapshot returns one that is as recent as the read demands. For an exact read that is the
// latest, from which the caller goes back.
func (f *freshness) snapshot(ctx context.Context, r route.Read) (_ *watchcache.Snapshot, err error) {
	if r.Consistency == route.Linearizable {
		if r.Revision, err = f.current(ctx); err != nil {
			return nil, err
		}
	}
	snapshot, err := f.awaitRevision(ctx, r)
	if err != route.MissLagging {
		return snapshot, err
	}
	if r.Consistency != route.Linearizable {
		current, err := f.current(ctx)
		if err != nil {
			return nil, err
		}
		if current < r.Revision {
			return nil, apiwatch.TooLarge(r.Version, current, 1)
		}
	}
	if f.stall(); !f.feed.Intact() {
		return nil, route.MissUnconfirmed
	}
	if f.stuck() != nil {
		return nil, route.MissDecoding
	}
	return nil, route.MissLagging
}

// current returns the store's revision.
func (f *freshness) current(ctx context.Context) (int64, error) {
	revision, err := f.feed.Current(ctx)
	if errors.Is(err, feed.ErrRestored) {
		err = route.MissInDoubt
	}
	return revision, err
}

// awaitRevision waits for a snapshot of at least the read's revision. A linearizable one also waits out a
// broken stream, behind which the store may have been restored.
func (f *freshness) awaitRevision(ctx context.Context, r route.Read) (*watchcache.Snapshot, error) {
	revision, confirmed := r.Revision, r.Consistency == route.Linearizable
	enough := func() (*watchcache.Snapshot, bool) {
		snapshot := f.cache.Snapshot()
		return snapshot, snapshot.Revision() >= revision && (!confirmed || f.feed.Intact())
	}
	first, ok := enough()
	if ok {
		return first, nil
	}
	from, started, timeout := first.Revision(), time.Now(), f.readTimeout
	longest := largeReadTimeouts * f.readTimeout
	if deadline, ok := ctx.Deadline(); ok {
		longest = min(longest, time.Until(deadline)/3) // The rest is for the store.
	}
	// arrivesInTime says that the store has the revision, and that at its pace so far the cache would arrive in time.
	arrivesInTime := func(at int64) bool {
		return r.Shape == route.LargeList && (confirmed || revision <= f.feed.Received()) && from < at && at < revision &&
			float64(time.Since(started))*float64(revision-from)/float64(at-from) < float64(longest)
	}
	if f.stalled.Load() {
		timeout = min(timeout, stalledTimeout)
	}
	defer func() {
		stock.WatchCacheReadWait.WithLabelValues(f.metrics.Group, f.metrics.Resource).Observe(time.Since(started).Seconds())
	}()
	retry := time.NewTimer(min(timeout, f.feed.RequestProgress(revision)))
	defer retry.Stop()
	for {
		snapshot, ok := enough()
		switch {
		case ok:
			return snapshot, nil
		case f.ctx.Err() != nil:
			return nil, route.MissInDoubt
		case snapshot.Revision() < revision && f.feed.WhyNoProgress() != nil:
			return nil, route.MissNoProgress
		case time.Since(started) >= timeout && !arrivesInTime(snapshot.Revision()):
			return nil, route.MissLagging
		}
		select {
		case <-snapshot.Superseded():
		case <-retry.C:
			retry.Reset(f.feed.RequestProgress(revision))
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// prepareBookmarks brings the cache to the last heartbeat's revision, at one request a heartbeat at most.
func (f *freshness) prepareBookmarks() {
	if beat := f.lastBeat.Load(); beat != nil && !f.stalled.Load() {
		f.feed.RequestProgress(beat.Revision)
	}
}

// onBeat asks for progress when told to catch up, and repeats the request at each beat until it is met or overdue.
// What the feed has received already falls due in the same way, whether or not the cache was told to catch up.
func (f *freshness) onBeat(beat schedule.Beat) {
	f.lastBeat.Store(&beat)
	if beat.Err != nil {
		return
	}
	at, now, due := f.cache.Snapshot().Revision(), time.Now(), f.feed.Received()
	if (at >= beat.Revision || at >= due && f.feed.WhyNoProgress() != nil) && f.feed.Intact() {
		f.stalled.Store(false)
	}
	if beat.CatchUp && f.feed.WhyNoProgress() == nil {
		due = max(due, beat.Revision)
	}
	switch {
	case at >= f.goal.revision:
		if f.goal = (goal{revision: due, from: at, since: now}); !beat.CatchUp {
			return
		}
	case at > f.goal.from:
		f.goal.from, f.goal.since = at, now
	case now.Sub(f.goal.since) >= f.progressTimeout:
		if f.stall(); !beat.CatchUp {
			return
		}
	}
	f.feed.RequestProgress(beat.Revision)
}

// progressed is called when the cache has applied a progress notification.
func (f *freshness) progressed() { f.stalled.Store(false) }

func (f *freshness) stall() {
	if !f.stalled.Swap(true) && f.ctx.Err() == nil {
		klog.FromContext(f.ctx).Info("The cache is behind "+f.store+"; reads that need it current go there or get 429", "revision", f.cache.Snapshot().Revision())
	}
}

// doubt returns why the cache may be behind the store, or nil.
func (f *freshness) doubt() error {
	if beat := f.lastBeat.Load(); beat != nil && beat.Err != nil {
		return fmt.Errorf("the store's revision cannot be read: %w", beat.Err)
	}
	if f.stalled.Load() {
		return route.MissLagging
	}
	return nil
}
