package subscriber

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/storage"
	storageerrors "k8s.io/apiserver/pkg/storage/errors"

	"github.com/crowsnest/crowsnest/cacher"
)

// Object is a pointer to an API type, such as *v1.Pod or *unstructured.Unstructured.
type Object interface {
	runtime.Object
	metav1.Object
}

// Source is the typed view of one resource. It is safe for concurrent use and has nothing to close.
type Source[T Object] struct {
	cacher  *cacher.Cacher
	name    schema.GroupResource
	binding atomic.Pointer[binding]
}

// For returns the source of a resource whose registry has been set up. T is the type that the
// registry holds in memory, which is the internal version if there is one.
func For[T Object](c *cacher.Cacher, resource schema.GroupResource) (*Source[T], error) {
	if c == nil {
		return nil, errors.New("subscriber.For was given a nil Cacher: get one from cacher.Install or cacher.Of")
	}
	s := &Source[T]{cacher: c, name: resource}
	if _, err := s.resolve(); err != nil {
		return nil, err
	}
	return s, nil
}

// resolve is called for each use, as a custom resource's storage is replaced when its definition changes.
func (s *Source[T]) resolve() (*binding, error) {
	for {
		old := s.binding.Load()
		r, err := s.cacher.Resource(s.name)
		if err != nil {
			return nil, err
		}
		if old != nil && old.Storage == r.Storage {
			return old, nil
		}
		if _, ok := r.New().(T); !ok {
			return nil, fmt.Errorf("resource %q holds objects of type %T, not %s", s.name, r.New(), reflect.TypeFor[T]())
		}
		b := newBinding(r)
		if old == nil {
			b.caughtUp.Store(true)
		} else {
			old.end(errRebound)
		}
		if s.binding.CompareAndSwap(old, b) {
			return b, nil
		}
	}
}

// Get returns a copy of an object, or an API error such as NotFound. The namespace of a
// cluster-scoped object is "".
//
// Like a lister it reads the cache, which is at least as recent as anything that a handler of
// this Source has been told, but may not show a write that has only just returned.
func (s *Source[T]) Get(ctx context.Context, namespace, name string) (T, error) {
	var none T
	b, err := s.resolve()
	if err != nil {
		return none, err
	}
	key, err := objectKey(b.Resource, namespace, name)
	if err != nil {
		return none, err
	}
	obj := b.New()
	if err := b.Storage.Get(ctx, key, storage.GetOptions{ResourceVersion: b.readVersion(ctx)}, obj); err != nil {
		return none, storageerrors.InterpretGetError(err, s.name, name)
	}
	return obj.(T), nil
}

// List returns copies of the selected objects at one revision, which is as recent as Get's.
func (s *Source[T]) List(ctx context.Context, selection Selection) ([]T, error) {
	b, err := s.resolve()
	if err != nil {
		return nil, err
	}
	key, opts, err := selection.request(b.Resource)
	if err != nil {
		return nil, err
	}
	opts.ResourceVersion = b.readVersion(ctx)
	shared, _, err := list[T](ctx, b.Resource, key, opts)
	if err != nil {
		return nil, storageerrors.InterpretListError(err, s.name)
	}
	for i, obj := range shared {
		shared[i] = own[T](obj)
	}
	return shared, nil
}

// list returns items that share memory with the cache, and the list's resource version.
func list[T Object](ctx context.Context, r *cacher.Resource, key string, opts storage.ListOptions) ([]T, string, error) {
	result := r.NewList()
	if err := r.Storage.GetList(ctx, key, opts, result); err != nil {
		return nil, "", err
	}
	header, err := meta.ListAccessor(result)
	if err != nil {
		return nil, "", err
	}
	items := make([]T, 0, meta.LenList(result))
	err = meta.EachListItem(result, func(obj runtime.Object) error {
		item, ok := obj.(T)
		if !ok {
			return fmt.Errorf("%T has an item of type %T, not %s", result, obj, reflect.TypeFor[T]())
		}
		items = append(items, item)
		return nil
	})
	return items, header.GetResourceVersion(), err
}

// own returns a private, typed copy of a list's item or an event's object.
func own[T Object](obj Object) T {
	if cached, ok := obj.(cacher.EventObject); ok {
		return cached.GetObject().(T)
	}
	return obj.DeepCopyObject().(T)
}
