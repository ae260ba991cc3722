package cacher

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/storage"
	stock "k8s.io/apiserver/pkg/storage/cacher/metrics"

	"github.com/crowsnest/crowsnest/cacher/internal/route"
	"github.com/crowsnest/crowsnest/cacher/internal/session"
	"github.com/crowsnest/crowsnest/internal/telemetry"
)

var spanNames = [...]string{route.Get: "cacher.Get", route.List: "cacher.GetList", route.Watch: "cacher.Watch"}

// attempt is one way to answer a read. From the store, the session may be nil unless it is for a watch.
type attempt func(context.Context, *session.Session) error

// answer takes a read where package route sends it. fromCache may return a route.Miss.
func (s *cached) answer(ctx context.Context, key string, r route.Read, fromCache, fromStore attempt) (err error) {
	defer func() {
		if m, missed := err.(route.Miss); missed {
			err = s.sessions.RetryLater(m)
		}
		if apierrors.IsTooManyRequests(err) {
			s.refusals.Note(ctx, s.metrics.String(), err)
		}
	}()
	tuning, session, m := &s.sessions.Settings, s.sessions.Current(), route.MissOutside
	if s.holds(key) {
		m = route.Foresee(r, s.condition(session, r))
	}
	if route.Decide(r, m) == route.ToWait {
		if session, err = s.sessions.Await(ctx, tuning.ReadyGrace); err != nil {
			return err
		}
		m = route.Foresee(r, s.condition(session, r))
	}
	if m == route.NoMiss {
		if r.Verb == route.List {
			key = strings.TrimSuffix(key, "/") // as the registry gave it
		}
		var end func()
		ctx, end = telemetry.Trace(ctx, spanNames[r.Verb], s.metrics.GroupResource, key)
		defer end()
		defer func() { s.countConsistentRead(r, m, err) }()
		err = fromCache(ctx, session)
		if m, _ = err.(route.Miss); m == route.NoMiss {
			return err
		}
	}

	var patience time.Duration
	switch route.Decide(r, m) {
	case route.ToRetry:
		return m
	case route.ToStoreIfRoom:
	case route.ToStoreIfRoomSoon:
		patience = tuning.FreshnessTimeout
	case route.ToStoreQueued:
		patience = tuning.StoreTimeout
	default:
		return fromStore(ctx, session)
	}
	release, ok := s.fallbacks.take(ctx, s, patience)
	if !ok {
		s.metrics.Refused("lagging")
		message := fmt.Sprintf("the cache of %s is behind the store, which is serving its limit of %d scans in its place", s.metrics.GroupResource, s.fallbacks.limit)
		return cmp.Or[error](ctx.Err(), apierrors.NewTooManyRequests(message, 1))
	}
	defer release()
	s.metrics.FallbackScans.Inc()
	return fromStore(ctx, session)
}

// holds is false for a key such as /pods-old, which passes for one of /pods but is outside the feed.
func (s *cached) holds(key string) bool { return strings.HasPrefix(key, s.sessions.Cache.Prefix) }

func (s *cached) condition(session *session.Session, r route.Read) route.Condition {
	if session == nil {
		return route.Condition{}
	}
	c := route.Condition{Filled: true, Progress: session.HasProgress(), Transformed: s.transformed, Revision: session.Revision()}
	if r.Consistency == route.Exact {
		c.Compacted = s.CompactRevision()
	}
	return c
}

func (s *cached) countConsistentRead(r route.Read, m route.Miss, err error) {
	if r.Consistency == route.Linearizable && r.Verb != route.Watch {
		success := err == nil || storage.IsNotFound(err)
		fellBack := m == route.MissLagging || m == route.MissDecoding || m == route.MissUnconfirmed || m == route.MissInDoubt
		stock.ConsistentReadTotal.WithLabelValues(s.metrics.Group, s.metrics.Resource, strconv.FormatBool(success), strconv.FormatBool(fellBack)).Inc()
	}
}
