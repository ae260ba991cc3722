package cacher

import (
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	stock "k8s.io/apiserver/pkg/storage/cacher/metrics"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/internal/apiwatch"
	"github.com/crowsnest/crowsnest/internal/pause"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/watchcache"
)

const (
	minRebuildDelay = 100 * time.Millisecond
	maxRebuildDelay = 20 * time.Second
	// stableSession is how long a session must last for the next rebuild to start without delay.
	stableSession = time.Minute
	maxRetryAfter = 30
)

var (
	errFilling   = errors.New("it is being filled from etcd")
	errDestroyed = errors.New("its storage was destroyed")
)

// state says what serves a store. Only the store's goroutine replaces it.
type state struct {
	session *session // nil while there is none
	cause   error    // why there is none
	// filling is the session whose fill is under way, if any.
	filling *session
	since   time.Time
	// filledOnce is set from the first session on.
	filledOnce bool
	superseded chan struct{}
}

// why says why there is no session.
func (st *state) why() error {
	if st.filling != nil {
		if err := st.filling.feed.Outage(); err != nil {
			return fmt.Errorf("etcd has not confirmed its watch: %w", err)
		}
		if err := st.filling.decoder.stuck(); err != nil {
			return fmt.Errorf("%w, and %w", errFilling, err)
		}
	}
	return st.cause
}

// run keeps a session going until ctx ends.
func (s *store) run(ctx context.Context) {
	retry := pause.Backoff{Min: minRebuildDelay, Max: maxRebuildDelay}
	for {
		started := time.Now()
		filled, err := s.serve(ctx)
		if ctx.Err() != nil {
			return
		}
		if filled {
			s.rebuilds.Add(1)
			s.metrics.Rebuilt(rebuildCause(err))
			klog.FromContext(ctx).Error(err, "Ended all watches; rebuilding the cache", "cause", rebuildCause(err))
		} else {
			stock.WatchCacheInitializationErrors.WithLabelValues(s.metrics.Group, s.metrics.Resource).Inc()
			klog.FromContext(ctx).Error(err, "Could not fill the cache; retrying")
		}
		if filled && time.Since(started) > stableSession {
			retry.Reset()
		}
		if !retry.Wait(ctx) {
			s.setState(state{cause: errDestroyed})
			return
		}
	}
}

// serve runs one session from start to end.
func (s *store) serve(ctx context.Context) (filled bool, err error) {
	started, before := time.Now(), s.state.Load()
	session := newSession(ctx, s.etcd, s.cacheConfig, s.cacher.settings, s.metrics)
	s.setState(state{cause: before.cause, filling: session})
	// A fill can also hang in a KMS or a webhook, which no timeout of etcd's would show.
	slow := time.AfterFunc(s.cacher.settings.EtcdTimeout, func() {
		klog.FromContext(ctx).Info("The cache is still being filled", "duration", time.Since(started), "cause", s.state.Load().why())
	})
	err = session.fill()
	slow.Stop()
	if err == nil {
		filled = true
		// After a rebuild, revisions from before may belong to another history, or hide a lost event.
		session.begin(s.etcd, s.cacher.settings, s.metrics, !before.filledOnce && !s.custom)
		s.setState(state{session: session})
		stock.WatchCacheInitializations.WithLabelValues(s.metrics.Group, s.metrics.Resource).Inc()
		stock.WatchCacheInitializationDuration.WithLabelValues(s.metrics.Group, s.metrics.Resource).Observe(time.Since(started).Seconds())
		klog.FromContext(ctx).V(2).Info("Filled the cache", "revision", session.revision(), "duration", time.Since(started))
		err = session.follow()
	}
	var toWatchers error
	if ctx.Err() == nil {
		s.setState(state{cause: err})
		toWatchers = apierrors.NewResourceExpired(fmt.Sprintf("the cache of %s is being rebuilt: %v", s.cacheConfig.Resource, err))
	} else if s.setState(state{cause: errDestroyed}); s.replaced.Load() {
		toWatchers = apiwatch.IfBookmarked{
			Err: apierrors.NewResourceExpired(fmt.Sprintf("the storage of %s was replaced, and its objects may read differently now", s.cacheConfig.Resource)),
		}
	}
	session.close(toWatchers)
	return filled, err
}

func rebuildCause(err error) telemetry.RebuildCause {
	switch {
	case errors.Is(err, etcd3.ErrRestored):
		return telemetry.Restored
	case errors.Is(err, etcd3.ErrCompacted):
		return telemetry.Compacted
	case errors.Is(err, etcd3.ErrOutOfOrder):
		return telemetry.OutOfOrder
	case errors.Is(err, watchcache.ErrDiverged):
		return telemetry.Diverged
	default:
		return telemetry.OtherCause
	}
}

// setState fills in what follows from the state before.
func (s *store) setState(next state) {
	old := s.state.Load()
	next.since, next.filledOnce, next.superseded = old.since, old.filledOnce || next.session != nil, make(chan struct{})
	if next.session != old.session {
		next.since = time.Now()
	}
	s.state.Store(&next)
	close(old.superseded)
}

// serving returns the state's session, unless it is known to hold what a restore has undone.
func (st *state) serving() *session {
	if st.session == nil || st.session.feed.Restored() != nil {
		return nil
	}
	return st.session
}

// session returns the session that serves requests, or nil.
func (s *store) session() *session { return s.state.Load().serving() }

// await gives a fill until patience after it became necessary, and then returns 429.
func (s *store) await(ctx context.Context, patience time.Duration) (*session, error) {
	for {
		st := s.state.Load()
		if session := st.serving(); session != nil {
			return session, nil
		}
		cause, waited := st.why(), time.Since(st.since)
		if st.session != nil {
			cause, waited = st.session.feed.Restored(), 0
		}
		if waited >= patience || errors.Is(cause, errDestroyed) {
			s.metrics.Refused("not_ready")
			message := fmt.Sprintf("the cache of %s is not ready: %v", s.cacheConfig.Resource, cause)
			return nil, apierrors.NewTooManyRequests(message, min(1+int(waited.Seconds())/4, maxRetryAfter))
		}
		select {
		case <-st.superseded:
		case <-time.After(patience - waited):
			patience = 0
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}
