package cacher

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"time"

	stock "k8s.io/apiserver/pkg/storage/cacher/metrics"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/internal/pause"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/internal/upkeep"
	"github.com/crowsnest/crowsnest/watchcache"
)

// confirmAttempts is how often in a row a confirmation may fail on an etcd that is up. By then its
// client has retried whatever passes, and a new fill is the only way left to be sure.
const confirmAttempts = 5

// limitFunc runs a scan that no client has asked for, once the cluster has room for it.
type limitFunc func(context.Context, upkeep.Urgency, func() error) error

// auditor compares a cache's keys and revisions with etcd's.
type auditor struct {
	cache *watchcache.Cache
	// keys hands visit the resource's records at a revision, in order and without values.
	keys  func(ctx context.Context, revision int64, pageKeys func(from string) int64, visit func([]etcd3.Record) error) error
	limit limitFunc
	// outage returns why the cache has no stream from etcd, or nil.
	outage  func() error
	metrics *telemetry.Resource
}

// periodic returns only ErrDiverged. An audit that cannot tell is logged, and the next tries again.
func (a *auditor) periodic(ctx context.Context) error {
	if a.outage() != nil {
		return nil // It is confirmed when the stream resumes.
	}
	err := a.audit(ctx, upkeep.Deferrable)
	if errors.Is(err, watchcache.ErrDiverged) {
		return err
	}
	if err != nil && ctx.Err() == nil && !errors.Is(err, etcd3.ErrCompacted) {
		klog.FromContext(ctx).Error(err, "Could not audit the cache")
	}
	return nil
}

// confirm audits a cache whose stream has resumed, before any later change is applied to it.
func (a *auditor) confirm(ctx context.Context) error {
	retry := pause.Backoff{Min: minRebuildDelay, Max: time.Second}
	for failures := 0; ; {
		err := a.audit(ctx, upkeep.Urgent)
		switch {
		// If the revision is compacted, the resumed stream reports that too, unless it had passed it.
		case err == nil || errors.Is(err, etcd3.ErrCompacted):
			return nil
		case errors.Is(err, watchcache.ErrDiverged), errors.Is(err, etcd3.ErrRestored):
			return err
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case a.outage() != nil:
			failures = 0 // The feed tells of that, and a fill would fare no better.
		default:
			if failures++; failures == confirmAttempts {
				return fmt.Errorf("comparing the cache with etcd after a broken stream: %w", err)
			} else if failures == 1 {
				klog.FromContext(ctx).Error(err, "Could not compare the cache with etcd after a broken stream; retrying")
			}
		}
		if !retry.Wait(ctx) {
			return context.Cause(ctx)
		}
	}
}

// audit checks the latest snapshot. An error other than ErrDiverged means that it could not tell.
func (a *auditor) audit(ctx context.Context, urgency upkeep.Urgency) error {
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

// compare walks the snapshot's keys and revisions beside etcd's at that revision, and names the first that differs.
func (a *auditor) compare(ctx context.Context, snapshot *watchcache.Snapshot) error {
	nextCached, stop := iter.Pull(snapshot.Covered(a.cache.Everything()))
	defer stop()
	surplus := func(e *watchcache.Entry) error {
		return fmt.Errorf("%w: it has %s at revision %d, and etcd does not", watchcache.ErrDiverged, e.Key(), snapshot.Revision())
	}
	pageKeys := func(from string) int64 { return snapshot.KeysWithin(from, etcd3.PageBytes, etcd3.MaxPageKeys) }
	err := a.keys(ctx, snapshot.Revision(), pageKeys, func(records []etcd3.Record) error {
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
