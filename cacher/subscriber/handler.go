package subscriber

import "k8s.io/client-go/tools/cache"

// Handler is told of changes. Any of its functions may be nil. They own their arguments.
type Handler[T Object] struct {
	// OnAdd is for an object that existed at the start, was created, or entered the selection.
	OnAdd func(obj T)
	// OnUpdate gets the state last reported, and the new one.
	OnUpdate func(oldObj, newObj T)
	// OnDelete is for an object that was deleted or left the selection. It gets the state last reported.
	OnDelete func(obj T)
	// OnSynced is called once, after OnAdd has returned for all that existed at the start.
	OnSynced func()
}

// callbacks is what a Handler and client-go's handlers have in common. A nil function spares the
// work of making its arguments.
type callbacks[T Object] struct {
	add    func(obj T, initial bool)
	update func(oldObj, newObj T)
	remove func(obj T, missed bool)
	synced func()
}

func (h Handler[T]) callbacks() callbacks[T] {
	c := callbacks[T]{update: h.OnUpdate, synced: h.OnSynced}
	if h.OnAdd != nil {
		c.add = func(obj T, _ bool) { h.OnAdd(obj) }
	}
	if h.OnDelete != nil {
		c.remove = func(obj T, _ bool) { h.OnDelete(obj) }
	}
	return c
}

func adapt[T Object](h cache.ResourceEventHandler) callbacks[T] {
	return callbacks[T]{
		add:    func(obj T, initial bool) { h.OnAdd(obj, initial) },
		update: func(oldObj, newObj T) { h.OnUpdate(oldObj, newObj) },
		remove: func(obj T, missed bool) {
			if missed {
				h.OnDelete(cache.DeletedFinalStateUnknown{Key: cache.MetaObjectToName(obj).String(), Obj: obj})
			} else {
				h.OnDelete(obj)
			}
		},
	}
}
