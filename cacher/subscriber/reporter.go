package subscriber

import (
	"context"

	"github.com/crowsnest/crowsnest/cacher/internal/reflector"
	"github.com/crowsnest/crowsnest/watchcache"
)

// reporter is the reflector.Store that calls a handler. It belongs to the subscription's goroutine.
type reporter[T Object] struct {
	handler callbacks[T]
	guard   *guard
	// known is what the handler has been told exists.
	known  map[string]*watchcache.Entry
	synced chan struct{}
}

func (r *reporter[T]) Replace(ctx context.Context, entries map[string]*watchcache.Entry, _ int64) error {
	changes := reflector.Diff(r.known, entries, reflector.Same)
	r.known = entries
	for i, c := range changes {
		if c.Old != nil && (c.New == nil || uidOf(c.Old) != uidOf(c.New)) {
			r.reportDeletion(ctx, c.Key, c.Old, 0)
			changes[i].Old = nil
		}
	}
	for _, c := range changes {
		if c.New != nil {
			r.report(ctx, c.Key, c.Old, c.New)
		}
	}
	if isClosed(r.synced) || ctx.Err() != nil {
		return nil
	}
	if r.handler.synced != nil {
		r.guard.run(ctx, call{function: "OnSynced"}, r.handler.synced)
	}
	close(r.synced)
	return nil
}

func uidOf(e *watchcache.Entry) string {
	_, _, uid := e.Names()
	return uid
}

func (r *reporter[T]) Put(ctx context.Context, key string, e *watchcache.Entry) {
	old := r.known[key]
	r.known[key] = e
	r.report(ctx, key, old, e)
}

func (r *reporter[T]) Delete(ctx context.Context, key string, revision int64) {
	if old := r.known[key]; old != nil {
		delete(r.known, key)
		r.reportDeletion(ctx, key, old, revision)
	}
}

func (r *reporter[T]) Bookmark(int64) {}

func (r *reporter[T]) report(ctx context.Context, key string, old, e *watchcache.Entry) {
	switch {
	case old != nil && r.handler.update != nil:
		r.guard.run(ctx, call{"OnUpdate", key}, func() { r.handler.update(old.Object().(T), e.Object().(T)) })
	case old == nil && r.handler.add != nil:
		r.guard.run(ctx, call{"OnAdd", key}, func() { r.handler.add(e.Object().(T), !isClosed(r.synced)) })
	}
}

// reportDeletion takes the revision 0 for one that was missed.
func (r *reporter[T]) reportDeletion(ctx context.Context, key string, old *watchcache.Entry, revision int64) {
	if r.handler.remove != nil {
		r.guard.run(ctx, call{"OnDelete", key}, func() { r.handler.remove(reflector.ObjectOf(old, revision).(T), revision == 0) })
	}
}
