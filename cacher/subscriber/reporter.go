package subscriber

import (
	"context"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/crowsnest/crowsnest/cacher"
)

// reporter turns snapshots and events into calls of a handler. It belongs to the subscription's goroutine.
type reporter[T Object] struct {
	handler callbacks[T]
	guard   *guard
	// known is what the handler has been told exists. Each of those states was still current at
	// position, or was made later.
	known    map[string]version
	position int64
	synced   chan struct{}
}

func (r *reporter[T]) reportSnapshot(ctx context.Context, resource *cacher.Resource, s *snapshot) {
	past := &past[T]{resource: resource, position: r.position}
	for _, key := range slices.Sorted(maps.Keys(s.gone)) {
		r.remove(ctx, key, true, func() T { return past.recall(ctx, key, s.gone[key]) })
	}
	for i, obj := range s.changed {
		r.put(ctx, obj, func(key string, before version) T { return past.recall(ctx, key, before) })
		s.changed[i] = nil
	}
	r.position = s.revision
	if isClosed(r.synced) || ctx.Err() != nil {
		return
	}
	if r.handler.synced != nil {
		r.guard.run(ctx, call{function: "OnSynced"}, r.handler.synced)
	}
	close(r.synced)
}

func (r *reporter[T]) reportEvent(ctx context.Context, resource *cacher.Resource, kind watch.EventType, obj Object) {
	revision := revisionOf(obj.GetResourceVersion())
	if kind == watch.Bookmark {
		r.position = revision
		return
	}
	// More events of this revision may follow.
	r.position = revision - 1
	if kind == watch.Deleted {
		key, _ := identify(obj)
		r.remove(ctx, key, false, func() T { return own[T](obj) })
		return
	}
	r.put(ctx, obj, func(key string, before version) T {
		if cached, ok := obj.(cacher.EventObject); ok {
			if previous, ok := cached.Previous().(T); ok {
				return previous
			}
		}
		return (&past[T]{resource: resource, position: r.position}).recall(ctx, key, before)
	})
}

// put reports an object as added or updated, depending on what the handler knows.
func (r *reporter[T]) put(ctx context.Context, obj Object, old func(key string, before version) T) {
	key, now := identify(obj)
	before, exists := r.known[key]
	r.known[key] = now
	switch {
	case ctx.Err() != nil:
	case !exists && r.handler.add != nil:
		added := own[T](obj)
		r.guard.run(ctx, call{"OnAdd", key}, func() { r.handler.add(added, !isClosed(r.synced)) })
	case exists && r.handler.update != nil:
		oldObj, newObj := old(key, before), own[T](obj)
		r.guard.run(ctx, call{"OnUpdate", key}, func() { r.handler.update(oldObj, newObj) })
	}
}

func (r *reporter[T]) remove(ctx context.Context, key string, missed bool, last func() T) {
	delete(r.known, key)
	if ctx.Err() == nil && r.handler.remove != nil {
		obj := last()
		r.guard.run(ctx, call{"OnDelete", key}, func() { r.handler.remove(obj, missed) })
	}
}
