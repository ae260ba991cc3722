// Package apilist fills a typed list object, in the same way for etcd and for the cache.
package apilist

import (
	"fmt"
	"reflect"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/conversion"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"
)

// Items is the item slice of one list.
type Items struct {
	list  runtime.Object
	slice reflect.Value
}

// Of empties the list's items. They are not nil afterwards, so that they encode as [].
func Of(list runtime.Object) (Items, error) {
	pointer, err := meta.GetItemsPtr(list)
	if err != nil {
		return Items{}, err
	}
	slice, err := conversion.EnforcePtr(pointer)
	if err != nil {
		return Items{}, err
	}
	if slice.Kind() != reflect.Slice {
		return Items{}, fmt.Errorf("the items of %T are not a slice", list)
	}
	items := Items{list: list, slice: slice}
	items.Reserve(0)
	return items, nil
}

// Len is the number of items.
func (i Items) Len() int { return i.slice.Len() }

// Reserve empties the items and makes room for n.
func (i Items) Reserve(n int) { i.slice.Set(reflect.MakeSlice(i.slice.Type(), 0, n)) }

// Append adds a shallow copy of obj.
func (i Items) Append(obj runtime.Object) error {
	item := reflect.Indirect(reflect.ValueOf(obj))
	if item.Type() != i.slice.Type().Elem() {
		return fmt.Errorf("%T cannot hold an item of type %T", i.list, obj)
	}
	n := i.slice.Len()
	i.slice.Grow(1)
	i.slice.SetLen(n + 1)
	i.slice.Index(n).Set(item)
	return nil
}

// Set replaces the items with shallow copies of the objects.
func (i Items) Set(objects []runtime.Object) error {
	i.Reserve(len(objects))
	for _, obj := range objects {
		if err := i.Append(obj); err != nil {
			return err
		}
	}
	return nil
}

// End describes where a page of a list stopped.
type End struct {
	Revision int64
	// Prefix is the listed range, and LastKey the key that the next page starts after.
	Prefix, LastKey string
	More            bool
	// Total counts this page and all later ones. It matters only without a selector.
	Total int64
}

// Finish sets the list's metadata.
func (i Items) Finish(opts storage.ListOptions, end End) error {
	token, remaining, err := storage.PrepareContinueToken(end.LastKey, end.Prefix, end.Revision, end.Total, end.More, opts)
	if err != nil {
		return err
	}
	if err := (storage.APIObjectVersioner{}).UpdateList(i.list, uint64(end.Revision), token, remaining); err != nil {
		return err
	}
	opts.Predicate.SetShardInfoOnList(i.list)
	return nil
}
