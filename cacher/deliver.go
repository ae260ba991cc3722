package cacher

import (
	"context"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/internal/apilist"
	"github.com/crowsnest/crowsnest/internal/share"
	"github.com/crowsnest/crowsnest/internal/upstream"
	"github.com/crowsnest/crowsnest/watchcache"
)

// minHeldLoan is the size from which a list's objects are worth sharing for as long as it is being sent.
const minHeldLoan = 64

// selection is the content of one list, from a cache or from the store.
type selection struct {
	entries []*watchcache.Entry
	end     apilist.End
	// cache is nil if none of the entries is a cache's. mixed is set if some are not.
	cache *watchcache.Cache
	mixed bool
}

// deliver hands a selection to the filter, or else decodes it into the list once there is room for that.
func (l *lister) deliver(ctx context.Context, s selection, opts storage.ListOptions, list runtime.Object) error {
	items, err := apilist.Of(list)
	if err != nil {
		return err
	}
	end := s.end // The entries are not to last as long as this.
	offer := share.Selection{
		Objects: watchcache.Objects(s.entries), Filtered: s.mixed || !opts.Predicate.Empty(),
		Finish: func(items apilist.Items) error { return items.Finish(opts, end) },
	}
	if s.cache != nil {
		offer.Store = s.cache.Encoded()
	}
	if !opts.Recursive || len(s.entries) == 0 || !l.shared.TakeList(ctx, offer) {
		var weight int64
		for _, e := range s.entries {
			weight += int64(e.Weight())
		}
		if err := l.shared.HoldDecoded(ctx, weight); err != nil {
			return err
		}
		if err := items.Set(s.objects(ctx, list)); err != nil {
			return err
		}
	}
	return offer.Finish(items)
}

func (s selection) objects(ctx context.Context, list runtime.Object) []runtime.Object {
	_, custom := list.(*unstructured.UnstructuredList)
	switch {
	case s.cache == nil || s.mixed:
		return each(s.entries, (*watchcache.Entry).View)
	case custom && !share.Filtered(ctx) && upstream.NeedsOnlyNames():
		return each(s.entries, namesOf)
	}
	objects, giveBack := s.cache.Borrow(s.entries)
	if len(s.entries) >= minHeldLoan && upstream.EndsWithResponse(ctx) {
		context.AfterFunc(ctx, giveBack)
	} else {
		giveBack()
	}
	return objects
}

func each(entries []*watchcache.Entry, objectOf func(*watchcache.Entry) runtime.Object) []runtime.Object {
	objects := make([]runtime.Object, len(entries))
	for i, e := range entries {
		objects[i] = objectOf(e)
	}
	return objects
}

func namesOf(e *watchcache.Entry) runtime.Object {
	namespace, name, _ := e.Names()
	obj := &unstructured.Unstructured{}
	obj.SetNamespace(namespace)
	obj.SetName(name)
	return obj
}
