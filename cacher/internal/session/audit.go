package session

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"time"

	stock "k8s.io/apiserver/pkg/storage/cacher/metrics"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/pause"
	"github.com/crowsnest/crowsnest/internal/schedule"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/watchcache"
)

// confirmAttempts is how often in a row a confirmation may fail on a store that is up. By then its
// client has retried whatever passes, and a new fill is the only way left to be sure.
const confirmAttempts = 5

// limitFunc runs a scan that no client has asked for, once the cluster has room for it.
type limitFunc func(context.Context, schedule.Urgency, func() error) error

// auditor compares a cache's keys and revisions with the store's.
type auditor struct {
	cache   *watchcache.Cache
	archive feed.Archive
	limit   limitFunc
	// outage returns why the cache has no stream from the store, or nil.
	outage  func() error
	metrics *telemetry.Resource
}

// periodic returns only ErrDiverged. An audit that cannot tell is logged, and the next tries again.
func (a *auditor) periodic(ctx context.Context) error {
	if a.outage() != nil {
		return nil // It is confirmed when the stream resumes.
	}
	err := a.audit(ctx, schedule.Deferrable)
	if errors.Is(err, watchcache.ErrDiverged) {
		return err
	}
	if err != nil && ctx.Err() == nil && !errors.Is(err, feed.ErrCompacted) {
		klog.FromContext(ctx).Error(err, "Could not audit the cache")
	}
	return nil
}

// confirm audits a cache whose stream has resumed, before any later change is applied to it.
func (a *auditor) confirm(ctx context.Context) error {
	retry := pause.Backoff{Min: minRebuildDelay, Max: time.Second}
	for failures := 0; ; {
		err := a.audit(ctx, schedule.Urgent)
		switch {
		// If the revision is compacted, the resumed stream reports that too, unless it had passed it.
		case err == nil || errors.Is(err, feed.ErrCompacted):
			return nil
		case errors.Is(err, watchcache.ErrDiverged), errors.Is(err, feed.ErrRestored):
			return err
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case a.outage() != nil:
			failures = 0 // The feed tells of that, and a fill would fare no better.
		default:
			if failures++; failures == confirmAttempts {
				return fmt.Errorf("comparing the cache with the store after a broken stream: %w", err)
			} else if failures == 1 {
				klog.FromContext(ctx).Error(err, "Could not compare the cache with the store after a broken stream; retrying")
			}
		}
		if !retry.Wait(ctx) {
			return context.Cause(ctx)
		}
	}
}

// audit checks the latest snapshot. An error other than ErrDiverged means that it could not tell.
func (a *auditor) audit(ctx context.Context, urgency schedule.Urgency) error {
	err := a.limit(ctx, urgency, func() error { return a.compare(ctx, a.cache.Snapshot()) })
	status := "success"
	if errors.Is(err, watchcache.ErrDiverged) {
		status = "failure"
	} else if err != nil {
		status = "error"
	}
	stock.StorageConsistencyCheckTotal.WithLabelValues(a.metrics.Group, a.metrics.Resource, status).Inc()
	return err
}

// compare walks the snapshot's keys and revisions beside the store's at that revision, and names the first that differs.
func (a *auditor) compare(ctx context.Context, snapshot *watchcache.Snapshot) error {
	nextCached, stop := iter.Pull(snapshot.All())
	defer stop()
	surplus := func(e *watchcache.Entry) error {
		return fmt.Errorf("%w: it has %s at revision %d, and the store does not", watchcache.ErrDiverged, e.Key(), snapshot.Revision())
	}
	err := a.archive.Keys(ctx, snapshot.Revision(), snapshot.KeysWithin, func(records []feed.Record) error {
		for _, r := range records {
			switch e, ok := nextCached(); {
			case ok && e.Key() < r.Key:
				return surplus(e)
			case !ok || e.Key() != r.Key || e.Revision() != r.Revision:
				return fmt.Errorf("%w: it lacks %s at revision %d", watchcache.ErrDiverged, r.Key, r.Revision)
			}
		}
		return nil
	})
	if e, ok := nextCached(); err == nil && ok {
		return surplus(e)
	}
	return err
}
