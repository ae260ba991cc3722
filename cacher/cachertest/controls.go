package cachertest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crowsnest/crowsnest/cacher"
)

// Sync returns once the caches have every write that returned before the call. Reads at resource version "0", and
// a subscriber's Get and List, then show them. None of the resources may be lagging.
func (f *Fixture) Sync(t testing.TB, resources ...schema.GroupResource) {
	t.Helper()
	f.control(t, "Sync", resources, f.sync)
}

// Lag does as Sync does, and then keeps etcd's events from the caches until release is called. Meanwhile
// writes succeed, watches are silent, and reads at resource version "0" are stale. A read that needs a later
// state, such as a consistent one, waits for the cache in vain and is answered by etcd.
//
// release returns once the caches have caught up, and no event is lost. Calling it again is harmless, and
// the end of t calls it too.
func (f *Fixture) Lag(t testing.TB, resources ...schema.GroupResource) (release func()) {
	t.Helper()
	held := map[string]func(){} // by keys
	f.control(t, "Lag", resources, func(ctx context.Context, stores []*store) error {
		if err := f.sync(ctx, stores); err != nil {
			return err
		}
		for _, s := range stores {
			if !f.lagging[s.keys] {
				f.lagging[s.keys], held[s.keys] = true, f.watches.hold(s.keys)
			}
		}
		return nil
	})
	release = func() {
		t.Helper()
		f.run(t, "the release of Lag", func(ctx context.Context) error {
			stores := slices.DeleteFunc(slices.Clone(f.stores), func(s *store) bool { return held[s.keys] == nil })
			for keys, release := range held {
				release()
				delete(f.lagging, keys)
			}
			clear(held)
			return f.awaitCurrent(ctx, stores)
		})
	}
	t.Cleanup(release)
	return release
}

// Rebuild tells the caches that etcd no longer has the events that they need, as after a long outage. Their open
// watches end with 410, perhaps before they have sent every earlier event. It returns once the new caches
// are ready, with every write so far.
//
// A new cache has no history, so a watch from an older revision than etcd's present one gets 410. Exact
// lists and continue tokens still work, as etcd answers them.
//
// During a Lag, the events that were held are never sent: informers and subscribers find the changes only by
// resynchronizing. Later writes are held until the release.
func (f *Fixture) Rebuild(t testing.TB, resources ...schema.GroupResource) {
	t.Helper()
	f.control(t, "Rebuild", resources, func(ctx context.Context, stores []*store) error {
		if err := f.awaitReady(ctx, stores); err != nil {
			return err
		}
		before := f.statuses(stores)
		f.watches.expire(stores, f.etcd.revision())
		return f.awaitRebuilt(ctx, stores, before)
	})
}

// Compact compacts etcd as an API server does, past every revision so far, and returns once the caches know. An
// exact list at such a revision then gets 410, and so does a continue token. No resource may be lagging.
//
// Watches are not affected, as the cache serves them from a history of its own: open ones go on, and a new
// one from a compacted revision gets every event since. For that watch to get 410, call Rebuild afterwards.
func (f *Fixture) Compact(t testing.TB) {
	t.Helper()
	f.control(t, "Compact", nil, func(ctx context.Context, stores []*store) error {
		// A cache that the compaction overtook would be rebuilt.
		if err := f.sync(ctx, stores); err != nil {
			return err
		}
		oldest, err := f.etcd.compact(ctx)
		if err != nil {
			return err
		}
		if err := awaitCompacted(ctx, stores, oldest); err != nil {
			return err
		}
		// A cache that stayed behind would hand out continue tokens that have expired already.
		return f.awaitCurrent(ctx, stores)
	})
}

func (f *Fixture) sync(ctx context.Context, stores []*store) error {
	for _, s := range stores {
		if f.lagging[s.keys] {
			return fmt.Errorf("%s is lagging: call the function that Lag returned first", s.name)
		}
	}
	return f.awaitCurrent(ctx, stores)
}

// control runs act on the stores of the resources, or on all if none is named.
func (f *Fixture) control(t testing.TB, name string, resources []schema.GroupResource, act func(context.Context, []*store) error) {
	t.Helper()
	f.run(t, name, func(ctx context.Context) error {
		stores, err := f.storesOf(resources)
		if err != nil {
			return err
		}
		return act(ctx, stores)
	})
}

// run does without the test's context, which has ended by the time that a cleanup function runs.
func (f *Fixture) run(t testing.TB, name string, act func(context.Context) error) {
	t.Helper()
	f.mu.Lock()
	defer f.mu.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if err := act(ctx); err != nil {
		t.Fatalf("cachertest: %s: %v", name, err)
	}
}

// storesOf includes the stores that share their keys with a named one, as etcd cannot tell their watches apart.
func (f *Fixture) storesOf(resources []schema.GroupResource) ([]*store, error) {
	if f.ended {
		return nil, errEnded
	}
	var open []schema.GroupResource
	for _, s := range f.stores {
		open = append(open, s.name)
	}
	for _, status := range f.cacher.Status().Resources {
		if name := nameOf(status); !slices.Contains(open, name) {
			return nil, fmt.Errorf("%s was opened through Cacher.Wrap or Cacher.Install, which the controls cannot follow: use the fixture itself as the RESTOptionsGetter", name)
		}
	}
	if len(open) == 0 {
		return nil, errors.New("no store is open: set up a registry with the fixture as its RESTOptionsGetter first")
	}
	for _, name := range resources {
		if !slices.Contains(open, name) {
			return nil, fmt.Errorf("%q has no store: those open are %v", name, open)
		}
	}
	chosen := map[string]bool{} // by keys
	for _, s := range f.stores {
		if len(resources) == 0 || slices.Contains(resources, s.name) {
			chosen[s.keys] = true
		}
	}
	return slices.DeleteFunc(slices.Clone(f.stores), func(s *store) bool { return !chosen[s.keys] }), nil
}

func nameOf(status cacher.ResourceStatus) schema.GroupResource {
	return schema.GroupResource{Group: status.Group, Resource: status.Resource}
}
