package cacher

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/storage"
	stock "k8s.io/apiserver/pkg/storage/cacher/metrics"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/watchcache"
)

const (
	// etcd drops a progress request that comes at a bad moment, so it is repeated, ever less often.
	firstProgressRetry = 3 * time.Millisecond
	maxProgressRetry   = 100 * time.Millisecond
	// stalledPatience replaces the freshness timeout once that has been paid in vain.
	stalledPatience = 20 * time.Millisecond
)

// errLagging means that etcd has what the request needs, and the cache does not.
var errLagging = errors.New("the cache is behind etcd")

// snapshot returns one that is as recent as the read demands. For an exact read that is the
// latest, from which the caller goes back.
func (s *session) snapshot(ctx context.Context, r read) (*watchcache.Snapshot, error) {
	if r.consistency == linearizable {
		return s.current(ctx)
	}
	snapshot, err := s.reach(ctx, r.revision, false)
	if !errors.Is(err, errLagging) {
		return snapshot, err
	}
	current, err := s.currentRevision(ctx)
	if err != nil {
		return nil, err
	}
	if current < r.revision {
		return nil, storage.NewTooLargeResourceVersionError(uint64(r.revision), uint64(current), 1)
	}
	return nil, s.stall()
}

// current returns a snapshot with every write that finished before the call.
func (s *session) current(ctx context.Context) (*watchcache.Snapshot, error) {
	revision, err := s.currentRevision(ctx)
	if err != nil {
		return nil, err
	}
	snapshot, err := s.reach(ctx, revision, true)
	if errors.Is(err, errLagging) {
		err = s.stall()
	}
	return snapshot, err
}

func (s *session) currentRevision(ctx context.Context) (int64, error) {
	revision, err := s.feed.Current(ctx)
	if errors.Is(err, etcd3.ErrRestored) {
		err = errLagging
	}
	return revision, err
}

// reach waits for a snapshot of at least the revision. If confirmed is set, it also waits out a
// broken stream, behind which etcd may have been restored.
func (s *session) reach(ctx context.Context, revision int64, confirmed bool) (*watchcache.Snapshot, error) {
	enough := func() (*watchcache.Snapshot, bool) {
		snapshot := s.cache.Snapshot()
		return snapshot, snapshot.Revision() >= revision && (!confirmed || s.feed.Intact())
	}
	if snapshot, ok := enough(); ok {
		return snapshot, nil
	}
	s.feed.RequestProgress(revision)

	started, patience, interval := time.Now(), s.store.cacher.settings.FreshnessTimeout, firstProgressRetry
	if s.stalled() {
		patience = min(patience, stalledPatience)
	}
	defer func() {
		stock.WatchCacheReadWait.WithLabelValues(s.store.metrics.Group, s.store.metrics.Resource).Observe(time.Since(started).Seconds())
	}()
	retry := time.NewTimer(interval)
	defer retry.Stop()
	for {
		snapshot, ok := enough()
		switch {
		case ok:
			return snapshot, nil
		case s.ctx.Err() != nil || time.Since(started) >= patience:
			return nil, errLagging
		}
		select {
		case <-snapshot.Superseded():
		case <-retry.C:
			s.feed.RequestProgress(revision)
			interval = min(2*interval, maxProgressRetry)
			retry.Reset(interval)
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// stalled reports whether a read has timed out, and since then etcd has sent no progress and no
// heartbeat has found the cache current.
func (s *session) stalled() bool { return s.stalledAt.Load() > s.feed.ProgressCount() }

func (s *session) stall() error {
	if at := s.feed.ProgressCount() + 1; s.stalledAt.Swap(at) != at && s.feed.HasProgress() && s.ctx.Err() == nil {
		klog.FromContext(s.ctx).Info("The cache is behind etcd; reads that need it current go to etcd or get 429", "revision", s.cache.Snapshot().Revision())
	}
	return errLagging
}

// fallBack runs a scan of etcd in the place of a lagging cache, unless too many are under way.
// Lag usually means overload, which unlimited scans would turn into an outage.
func (s *store) fallBack(scan func() error) error {
	select {
	case s.cacher.scans <- struct{}{}:
		defer func() { <-s.cacher.scans }()
		s.metrics.FallbackScans.Inc()
		return scan()
	default:
		s.metrics.Refused("lagging")
		return apierrors.NewTooManyRequests(fmt.Sprintf("the cache of %s is behind etcd, and etcd is serving its limit of %d scans in its place",
			s.cacheConfig.Resource, cap(s.cacher.scans)), 1)
	}
}

func (s *store) countConsistentRead(r read, fellBack bool, err error) {
	if r.consistency == linearizable {
		success := strconv.FormatBool(err == nil || storage.IsNotFound(err))
		stock.ConsistentReadTotal.WithLabelValues(s.metrics.Group, s.metrics.Resource, success, strconv.FormatBool(fellBack)).Inc()
	}
}
