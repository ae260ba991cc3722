package cacher

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/storage"
	stock "k8s.io/apiserver/pkg/storage/cacher/metrics"

	"github.com/crowsnest/crowsnest/internal/apiwatch"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/watchcache"
)

var spanNames = [...]string{getVerb: "cacher.Get", listVerb: "cacher.GetList", watchVerb: "cacher.Watch"}

// attempt is one way to answer a read. From etcd, the session may be nil unless it is for a watch.
type attempt func(context.Context, *session) error

// answer takes a read where route sends it. fromCache may return a miss.
func (s *store) answer(ctx context.Context, key string, r read, fromCache, fromEtcd attempt) (err error) {
	defer func() { s.logRefusal(ctx, err) }()
	session := s.session()
	m := missOutside
	if s.holds(key) {
		m = foresee(r, s.condition(session))
	}
	if route(r, m) == toWait {
		if session, err = s.await(ctx, s.cacher.settings.ReadyGrace); err != nil {
			return err
		}
		m = foresee(r, s.condition(session))
	}
	if m == noMiss {
		if r.verb == listVerb {
			key = strings.TrimSuffix(key, "/") // as the registry gave it
		}
		var end func()
		ctx, end = telemetry.Trace(ctx, spanNames[r.verb], s.cacheConfig.Resource, key)
		defer end()
		defer func() { s.countConsistentRead(r, m, err) }()
		err = fromCache(ctx, session)
		if m, _ = err.(miss); m == noMiss {
			return err
		}
	}
	switch route(r, m) {
	case toRetry:
		return s.retryLater(m)
	case toEtcdIfRoom:
		return s.fallBack(ctx, 0, func() error { return fromEtcd(ctx, session) })
	case toEtcdIfRoomSoon:
		return s.fallBack(ctx, s.cacher.settings.FreshnessTimeout, func() error { return fromEtcd(ctx, session) })
	case toEtcdInTurn:
		return s.fallBack(ctx, s.cacher.settings.EtcdTimeout, func() error { return fromEtcd(ctx, session) })
	default:
		return fromEtcd(ctx, session)
	}
}

// holds is false for a key such as /pods-old, which passes for one of /pods but is outside the feed.
func (s *store) holds(key string) bool { return strings.HasPrefix(key, s.cacheConfig.Prefix) }

func (s *store) condition(session *session) condition {
	if session == nil {
		return condition{}
	}
	return condition{
		filled:      true,
		progress:    session.feed.HasProgress(),
		transformed: s.transformed,
		revision:    session.revision(),
		compacted:   s.etcd.CompactRevision(),
	}
}

// readOf interprets a resource version that is a lower bound, or absent.
func readOf(verb verb, resourceVersion string) (read, error) {
	if resourceVersion == "" {
		return read{verb: verb, consistency: linearizable}, nil
	}
	revision, err := apiwatch.ParseRevision(resourceVersion)
	return read{verb: verb, consistency: notOlderThan, revision: revision, version: resourceVersion}, err
}

func (s *store) fallBack(ctx context.Context, patience time.Duration, scan func() error) error {
	release, err := s.cacher.fallbacks.take(ctx, s.cacheConfig.Resource, &s.scans, patience)
	if err != nil {
		s.metrics.Refused("lagging")
		return err
	}
	defer release()
	s.metrics.FallbackScans.Inc()
	return scan()
}

func (s *store) retryLater(cause error) error {
	s.metrics.Refused("not_ready")
	return apierrors.NewTooManyRequests(fmt.Sprintf("%s cannot be served just now: %v", s.cacheConfig.Resource, cause), 1)
}

// recheck is for a request that covers unreadable values, and has them tried again. It returns nil
// if they have healed or have just failed for good, and otherwise a 429.
func (s *store) recheck(ctx context.Context, session *session, selector *watchcache.Selector, from string) error {
	for deadline := time.Now().Add(retryPatience); ; {
		first := take(session.cache.Snapshot().Unreadable(selector, from), nil, 1)
		if len(first) == 0 {
			return nil
		}
		tried := session.healer.retry(ctx, first[0], deadline)
		if session.cache.Snapshot().Get(first[0].Key()) != first[0] {
			continue
		}
		if tried && !session.mayYetHeal() {
			return nil
		}
		return s.retryLater(s.etcd.ReadError(watchcache.Failures(slices.Values(first))))
	}
}

// logRefusal names the client, if err is a 429.
func (s *store) logRefusal(ctx context.Context, err error) {
	if err != nil && apierrors.IsTooManyRequests(err) {
		s.cacher.refusals.Note(ctx, s.cacheConfig.Resource.String(), err)
	}
}

func (s *store) countConsistentRead(r read, m miss, err error) {
	if r.consistency == linearizable && r.verb != watchVerb {
		success, fellBack := err == nil || storage.IsNotFound(err), m == missLagging || m == missDecoding || m == missUnconfirmed || m == missInDoubt
		stock.ConsistentReadTotal.WithLabelValues(s.metrics.Group, s.metrics.Resource, strconv.FormatBool(success), strconv.FormatBool(fellBack)).Inc()
	}
}
