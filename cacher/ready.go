package cacher

import (
	"fmt"
	"net/http"
	"sync/atomic"

	"k8s.io/apiserver/pkg/server/healthz"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/component-base/metrics"
)

// ReadinessCheck implements storage.Interface. A cache is ready while it is filled and etcd has
// confirmed its watch.
func (s *store) ReadinessCheck() error {
	if session := s.session(); session == nil || !session.feed.Intact() {
		return storage.ErrStorageNotReady
	}
	return nil
}

// sessionGauge is one session's share of a gauge that counts caches. A heartbeat may set it after close.
type sessionGauge struct {
	gauge metrics.GaugeMetric
	share atomic.Int32 // 0 or 1, and -1 after close
}

func (g *sessionGauge) set(on bool) {
	if on && g.share.CompareAndSwap(0, 1) {
		g.gauge.Add(1)
	} else if !on && g.share.CompareAndSwap(1, 0) {
		g.gauge.Add(-1)
	}
}

func (g *sessionGauge) close() {
	if g.share.Swap(-1) == 1 {
		g.gauge.Add(-1)
	}
}

// ReadyzCheck returns a check for the server's AddReadyzChecks, which fails until every cache has
// been filled, and has retried for 30 seconds what it could not decode. After that it always passes:
// a rebuild or a new custom resource affects all replicas at once, and taking them all out of service
// would help nobody.
// With [Install] it never waits for a custom resource, whose conversion webhook may hang.
func (c *Cacher) ReadyzCheck() healthz.HealthChecker {
	return healthz.NamedCheck("crowsnest-caches", func(*http.Request) error {
		if c.wasReady.Load() {
			return nil
		}
		resources := c.all()
		for _, r := range resources {
			if s, cached := r.Storage.(*store); cached && !r.onDemand {
				if st := s.state.Load(); !st.filledOnce {
					return fmt.Errorf("the cache of %s is not ready: %w", r.name, st.why())
				} else if st.session != nil && st.session.mayYetHeal() {
					return fmt.Errorf("the cache of %s is not ready: it is retrying values that cannot be decrypted or decoded", r.name)
				}
			}
		}
		if len(resources) > 0 {
			c.wasReady.Store(true)
		}
		return nil
	})
}
