package cacher

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	stock "k8s.io/apiserver/pkg/storage/cacher/metrics"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/internal/pause"
	"github.com/crowsnest/crowsnest/watchcache"
)

const auditTimeout = 2 * time.Minute

// auditPeriodically takes turns with the other resources, so that etcd sees one audit at a time.
func (s *session) auditPeriodically() {
	c := s.store.cacher
	for pause.For(s.ctx, wait.Jitter(c.settings.AuditInterval, 0.2)) {
		select {
		case c.audits <- struct{}{}:
		case <-s.ctx.Done():
			return
		}
		err := s.audit()
		<-c.audits
		if errors.Is(err, watchcache.ErrDiverged) {
			s.end(err)
		}
	}
}

// confirm audits a cache whose stream has resumed, before any later change is applied to it.
func (s *session) confirm() error {
	retry := pause.Backoff{Min: minRebuildDelay, Max: time.Second}
	for {
		err := s.audit()
		switch {
		// If the revision is compacted, the resumed stream reports that too, unless it had passed it.
		case err == nil || errors.Is(err, etcd3.ErrCompacted):
			return nil
		case errors.Is(err, watchcache.ErrDiverged):
			return err
		case s.feed.Restored() != nil:
			return s.feed.Restored()
		case !retry.Wait(s.ctx):
			return context.Cause(s.ctx)
		}
	}
}

// audit checks the latest snapshot. An error other than ErrDiverged means that it could not tell.
func (s *session) audit() error {
	ctx, cancel := context.WithTimeout(s.ctx, auditTimeout)
	defer cancel()
	err := s.compare(ctx, s.cache.Snapshot())
	status := "success"
	if errors.Is(err, watchcache.ErrDiverged) {
		status = "failure"
	} else if err != nil {
		status = "error"
		klog.FromContext(ctx).V(2).Info("Could not audit the cache", "err", err)
	}
	stock.StorageConsistencyCheckTotal.WithLabelValues(s.store.metrics.Group, s.store.metrics.Resource, status).Inc()
	return err
}

// compare walks the snapshot's keys and revisions beside etcd's at that revision, and names the first that differs.
func (s *session) compare(ctx context.Context, snapshot *watchcache.Snapshot) error {
	nextCached, stop := iter.Pull(snapshot.Covered(s.cache.Everything()))
	defer stop()
	surplus := func(e *watchcache.Entry) error {
		return fmt.Errorf("%w: it has %s at revision %d, and etcd does not", watchcache.ErrDiverged, e.Key(), snapshot.Revision())
	}
	scan := etcd3.Scan{Key: s.store.cacheConfig.Prefix, Recursive: true, Revision: snapshot.Revision(), KeysOnly: true}
	err := s.store.etcd.Scan(ctx, scan, func(records []etcd3.Record) error {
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
