package cacher

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"strings"

	"k8s.io/apimachinery/pkg/conversion"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/internal/apiwatch"
	"github.com/crowsnest/crowsnest/internal/telemetry"
)

// sessionFor returns the session that should answer the read, or nil if etcd should.
func (s *store) sessionFor(ctx context.Context, key string, r read) (*session, error) {
	if !s.holds(key) {
		return nil, nil
	}
	session := s.session()
	destination := route(r, s.condition(session))
	if destination == toWait {
		var err error
		if session, err = s.await(ctx, s.cacher.settings.ReadyGrace); err != nil {
			return nil, err
		}
		destination = route(r, s.condition(session))
	}
	if destination == toEtcd {
		return nil, nil
	}
	return session, nil
}

// holds is false for a key such as /pods-old, which passes for one of /pods but is outside the feed.
func (s *store) holds(key string) bool { return strings.HasPrefix(key, s.cacheConfig.Prefix) }

func (s *store) condition(session *session) condition {
	if session == nil {
		return condition{}
	}
	return condition{
		ready:       true,
		progress:    session.feed.HasProgress(),
		transformed: s.transformed,
		revision:    session.cache.Snapshot().Revision(),
		compacted:   s.etcd.CompactRevision(),
	}
}

// readOf interprets a resource version that is a lower bound, or absent.
func readOf(ctx context.Context, resourceVersion string) (read, error) {
	if resourceVersion == "" {
		return read{consistency: linearizable}, nil
	}
	revision, err := apiwatch.ParseRevision(ctx, resourceVersion)
	return read{consistency: notOlderThan, revision: revision}, err
}

// Get implements storage.Interface.
func (s *store) Get(ctx context.Context, key string, opts storage.GetOptions, out runtime.Object) (err error) {
	if key, err = storage.PrepareKey(s.resourcePrefix, key, false); err != nil {
		return err
	}
	r, err := readOf(ctx, opts.ResourceVersion)
	if err != nil {
		return err
	}
	r.get = true
	session, err := s.sessionFor(ctx, key, r)
	if err != nil {
		return err
	}
	if session == nil {
		return s.getFromEtcd(ctx, key, opts, out)
	}
	ctx, end := telemetry.Trace(ctx, "cacher.Get", s.cacheConfig.Resource, key)
	defer end()

	snapshot, err := session.snapshot(ctx, r)
	lagging := errors.Is(err, errLagging)
	defer func() { s.countConsistentRead(r, lagging, err) }()
	if lagging {
		return s.getFromEtcd(ctx, key, opts, out)
	}
	if err != nil {
		return err
	}
	switch entry := snapshot.Get(key); {
	case entry == nil && opts.IgnoreNotFound:
		return runtime.SetZeroValue(out)
	case entry == nil:
		return storage.NewKeyNotFoundError(key, snapshot.Revision())
	case !readable(entry):
		// One key costs etcd little, and gives the error that stock would.
		return s.getFromEtcd(ctx, key, opts, out)
	default:
		return assign(out, entry.Object())
	}
}

// getFromEtcd adds the key to a transformer's failure, where the uncached store, like stock's, leaves it out.
func (s *store) getFromEtcd(ctx context.Context, key string, opts storage.GetOptions, out runtime.Object) error {
	err := s.etcd.Get(ctx, key, opts, out)
	if storage.IsInternalError(err) {
		return storage.NewInternalError(fmt.Errorf("reading key %s: %w", key, err))
	}
	return err
}

func assign(out, obj runtime.Object) error {
	target, err := conversion.EnforcePtr(out)
	if err != nil {
		return err
	}
	if reflect.TypeOf(out) != reflect.TypeOf(obj) {
		return fmt.Errorf("cannot read a %T into a %T", obj, out)
	}
	target.Set(reflect.ValueOf(obj).Elem())
	return nil
}
