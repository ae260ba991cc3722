package session

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	stock "k8s.io/apiserver/pkg/storage/cacher/metrics"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/crowsnest/crowsnest/internal/apiwatch"
	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/pause"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/watchcache"
)

const (
	minRebuildDelay = 100 * time.Millisecond
	// stableSession is how long a session must last for the next rebuild to start without delay.
	stableSession = time.Minute
	maxRetryAfter = 30
)

var (
	errFilling   = errors.New("it is being filled from the store")
	errDestroyed = errors.New("its storage was destroyed")
)

// Runner keeps a session going for one resource, on a goroutine that is the one writer of its cache.
type Runner struct {
	Config
	state atomic.Pointer[state]
	stop  context.CancelCauseFunc
	wg    sync.WaitGroup
}

// state says what serves a resource. Only the runner's goroutine replaces it.
type state struct {
	session *Session // nil while there is none
	cause   error    // why there is none
	// filling is the session whose fill is under way, if any.
	filling *Session
	since   time.Time
	// sessions counts those that were filled.
	sessions   int64
	superseded chan struct{}
}

// why says why there is no session.
func (st *state) why() error {
	if st.filling != nil {
		if err := st.filling.feed.Outage(); err != nil {
			return fmt.Errorf("%s has not confirmed its watch: %w", st.filling.feed.Store, err)
		}
		if err := st.filling.decoder.stuck(); err != nil {
			return fmt.Errorf("%w, and %w", errFilling, err)
		}
	}
	return st.cause
}

// NewRunner adds the cache's series to its metrics.
func NewRunner(config Config) *Runner {
	r := &Runner{Config: config}
	r.state.Store(&state{cause: errFilling, since: time.Now(), superseded: make(chan struct{})})
	config.Cache.Metrics.Cached(r.gauges)
	return r
}

// Start starts the first session.
func (r *Runner) Start() {
	logger := ptr.Deref(r.Settings.Logger, klog.Background()).WithName("crowsnest").WithValues("resource", r.Cache.Resource.String())
	ctx, stop := context.WithCancelCause(klog.NewContext(context.Background(), logger))
	r.stop = stop
	r.wg.Go(func() { r.run(ctx) })
}

// Stop ends the session. Its watches end cleanly, unless cause is an apiwatch.IfBookmarked.
func (r *Runner) Stop(cause error) {
	r.stop(cause)
	r.wg.Wait()
}

func (r *Runner) run(ctx context.Context) {
	metrics, logger := r.Cache.Metrics, klog.FromContext(ctx)
	defer r.setState(state{cause: errDestroyed})
	for retry := (pause.Backoff{Min: minRebuildDelay, Max: r.Settings.MaxRebuildDelay}); ; {
		started := time.Now()
		switch filled, err := r.serve(ctx); {
		case ctx.Err() != nil:
		case filled:
			metrics.Rebuilt(rebuildCause(err))
			logger.Error(err, "Ended all watches; rebuilding the cache", "cause", rebuildCause(err))
			if time.Since(started) > stableSession {
				retry.Reset()
			}
		default:
			stock.WatchCacheInitializationErrors.WithLabelValues(metrics.Group, metrics.Resource).Inc()
			logger.Error(err, "Could not fill the cache; retrying")
		}
		if !retry.Wait(ctx) {
			return
		}
	}
}

// serve runs one session from start to end.
func (r *Runner) serve(ctx context.Context) (filled bool, err error) {
	started, before, metrics := time.Now(), r.state.Load(), r.Cache.Metrics
	session := newSession(ctx, r.Config)
	r.setState(state{cause: before.cause, filling: session})
	// A fill can also hang in a KMS or a webhook, which no timeout of the store's would show.
	slow := time.AfterFunc(r.Settings.StoreTimeout, func() {
		klog.FromContext(ctx).Info("The cache is still being filled", "duration", time.Since(started), "cause", r.state.Load().why())
	})
	err = session.fill()
	slow.Stop()
	if filled = err == nil; filled {
		// After a rebuild, revisions from before may belong to another history, or hide a lost event.
		session.begin(before.sessions == 0)
		r.setState(state{session: session})
		stock.WatchCacheInitializations.WithLabelValues(metrics.Group, metrics.Resource).Inc()
		stock.WatchCacheInitializationDuration.WithLabelValues(metrics.Group, metrics.Resource).Observe(time.Since(started).Seconds())
		klog.FromContext(ctx).V(2).Info("Filled the cache", "revision", session.Revision(), "duration", time.Since(started))
		err = session.follow()
	}

	var toWatchers error
	if ctx.Err() == nil {
		r.setState(state{cause: err})
		toWatchers = apierrors.NewResourceExpired(fmt.Sprintf("the cache of %s is being rebuilt: %v", r.Cache.Resource, err))
	} else {
		r.setState(state{cause: errDestroyed})
		if cause, told := context.Cause(ctx).(apiwatch.IfBookmarked); told {
			toWatchers = cause
		}
	}
	session.close(toWatchers)
	return filled, err
}

func rebuildCause(err error) telemetry.RebuildCause {
	switch {
	case errors.Is(err, feed.ErrRestored):
		return telemetry.Restored
	case errors.Is(err, feed.ErrCompacted):
		return telemetry.Compacted
	case errors.Is(err, feed.ErrOutOfOrder):
		return telemetry.OutOfOrder
	case errors.Is(err, watchcache.ErrDiverged):
		return telemetry.Diverged
	default:
		return telemetry.OtherCause
	}
}

// setState fills in what follows from the state before.
func (r *Runner) setState(next state) {
	old := r.state.Load()
	next.since, next.sessions, next.superseded = old.since, old.sessions, make(chan struct{})
	if next.session != old.session {
		next.since = time.Now()
	}
	if next.session != nil {
		next.sessions++
	}
	r.state.Store(&next)
	close(old.superseded)
}

// serving returns the state's session, unless it is known to hold what a restore has undone.
func (st *state) serving() *Session {
	if st.session == nil || st.session.feed.Restored() != nil {
		return nil
	}
	return st.session
}

// Current returns the session that serves requests, or nil.
func (r *Runner) Current() *Session { return r.state.Load().serving() }

// Await gives a fill until timeout after it became necessary, and then returns 429.
func (r *Runner) Await(ctx context.Context, timeout time.Duration) (*Session, error) {
	for {
		st := r.state.Load()
		if session := st.serving(); session != nil {
			return session, nil
		}
		cause, waited := st.why(), time.Since(st.since)
		if st.session != nil {
			cause, waited = st.session.feed.Restored(), 0
		}
		if waited >= timeout || errors.Is(cause, errDestroyed) {
			r.Cache.Metrics.Refused("not_ready")
			message := fmt.Sprintf("the cache of %s is not ready: %v", r.Cache.Resource, cause)
			return nil, apierrors.NewTooManyRequests(message, min(1+int(waited.Seconds())/4, maxRetryAfter))
		}
		select {
		case <-st.superseded:
		case <-time.After(timeout - waited):
			timeout = 0
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// WhyStarting returns nil once the cache has been filled, and has retried for a while what it could not decode.
func (r *Runner) WhyStarting() error {
	switch st := r.state.Load(); {
	case st.sessions == 0:
		return st.why()
	case st.session != nil && st.session.mayYetHeal():
		return errors.New("it is retrying values that cannot be decrypted or decoded")
	}
	return nil
}
