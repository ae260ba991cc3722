package subscriber

import (
	"context"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/crowsnest/crowsnest/cacher"
)

// reporter turns diffs and events into calls of a handler. It belongs to the subscription's goroutine.
type reporter[T Object] struct {
	handler callbacks[T]
	guard   *guard
	// known is what the handler has been told exists. Each of those states was still current at
	// revision, or was made later.
	known    map[string]reported
	revision int64
	// latest is the revision of the last diff or event.
	latest int64
	synced chan struct{}
}

func (r *reporter[T]) reportDiff(ctx context.Context, resource *cacher.Resource, d *diff[T]) {
	past := &past[T]{resource: resource, revision: r.revision}
	for _, key := range slices.Sorted(maps.Keys(d.gone)) {
		r.remove(ctx, key, true, func() T { return past.recall(ctx, key, d.gone[key]) })
	}
	for i, obj := range d.changed {
		r.put(ctx, obj, func(key string, before reported) T {
			if before.revision == revisionOf(obj.GetResourceVersion()) {
				// Only its decoding has changed, and nothing decodes the old way any more.
				return past.placeholder(key, before.version)
			}
			return past.recall(ctx, key, before)
		})
		d.changed[i] = nil
	}
	r.revision, r.latest = d.revision, d.revision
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
		r.revision = revision
		return
	}
	// More events of this revision may follow.
	r.revision, r.latest = revision-1, revision
	if kind == watch.Deleted {
		key, _ := identify(obj)
		r.remove(ctx, key, false, func() T { return own[T](obj) })
		return
	}
	r.put(ctx, obj, func(key string, before reported) T {
		if cached, ok := obj.(cacher.EventObject); ok {
			if previous, ok := cached.Previous().(T); ok {
				return previous
			}
		}
		return (&past[T]{resource: resource, revision: r.revision}).recall(ctx, key, before)
	})
}

// put reports an object as added or updated, depending on what the handler knows.
func (r *reporter[T]) put(ctx context.Context, obj Object, old func(key string, before reported) T) {
	key, now := identify(obj)
	before, exists := r.known[key]
	r.known[key] = reported{version: now}
	if ctx.Err() != nil || r.handler.update == nil && (exists || r.handler.add == nil) {
		return
	}
	newObj := own[T](obj)
	if r.handler.update != nil {
		r.known[key] = reported{version: now, content: digestOf(newObj)}
	}
	if exists {
		oldObj := old(key, before)
		r.guard.run(ctx, call{"OnUpdate", key}, func() { r.handler.update(oldObj, newObj) })
	} else if r.handler.add != nil {
		r.guard.run(ctx, call{"OnAdd", key}, func() { r.handler.add(newObj, !isClosed(r.synced)) })
	}
}

func (r *reporter[T]) remove(ctx context.Context, key string, missed bool, last func() T) {
	delete(r.known, key)
	if ctx.Err() == nil && r.handler.remove != nil {
		obj := last()
		r.guard.run(ctx, call{"OnDelete", key}, func() { r.handler.remove(obj, missed) })
	}
}
