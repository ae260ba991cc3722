package subscriber

import (
	"context"
	"errors"
	"fmt"
	"reflect"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/storage"
	storageerrors "k8s.io/apiserver/pkg/storage/errors"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/cacher/internal/reflector"
)

// Object is a pointer to an API type, such as *v1.Pod or *unstructured.Unstructured.
type Object interface {
	runtime.Object
	metav1.Object
}

// Selection is a part of a resource. The zero value is all of it.
type Selection struct {
	// Namespace, unless empty, is the only one.
	Namespace string
	// Labels and Fields may be nil. Fields are named as the registry's GetAttrs names them.
	Labels labels.Selector
	Fields fields.Selector
}

// Source is the typed view of one resource. It is safe for concurrent use and has nothing to close.
type Source[T Object] struct {
	name   schema.GroupResource
	source *reflector.Source
}

// For returns the source of a resource whose registry has been set up. T is the type that the
// registry holds in memory, which is the internal version if there is one.
func For[T Object](c *cacher.Cacher, resource schema.GroupResource) (*Source[T], error) {
	if c == nil {
		return nil, errors.New("subscriber.For was given a nil Cacher: get one from cacher.Install or cacher.Of")
	}
	s := &Source[T]{name: resource, source: &reflector.Source{Cacher: c, Resource: resource.WithVersion(""), Check: func(r *cacher.Resource) error {
		if _, ok := r.New().(T); !ok {
			return fmt.Errorf("resource %q holds objects of type %T, not %s", resource, r.New(), reflect.TypeFor[T]())
		}
		return nil
	}}}
	if _, err := s.source.Bind(context.Background()); err != nil {
		return nil, err
	}
	return s, nil
}

// Get returns a copy of an object, or an API error such as NotFound. The namespace of a
// cluster-scoped object is "".
//
// Like a lister it reads the cache, which is at least as recent as anything that a handler of
// this Source has been told, but may not show a write that has only just returned.
func (s *Source[T]) Get(ctx context.Context, namespace, name string) (T, error) {
	var none T
	b, err := s.source.Bind(ctx)
	if err != nil {
		return none, err
	}
	key, err := reflector.ObjectKey(b.Resource, namespace, name)
	if err != nil {
		return none, err
	}
	obj := b.New()
	if err := b.Storage.Get(ctx, key, storage.GetOptions{ResourceVersion: b.ReadVersion(ctx)}, obj); err != nil {
		return none, storageerrors.InterpretGetError(err, s.name, name)
	}
	return obj.(T), nil
}

// List returns copies of the selected objects at one revision, which is as recent as Get's.
func (s *Source[T]) List(ctx context.Context, selection Selection) ([]T, error) {
	b, err := s.source.Bind(ctx)
	if err != nil {
		return nil, err
	}
	key, opts, err := reflector.Selection(selection).Request(b.Resource)
	if err != nil {
		return nil, err
	}
	opts.ResourceVersion = b.ReadVersion(ctx)
	list := b.NewList()
	if err := b.Storage.GetList(ctx, key, opts, list); err != nil {
		return nil, storageerrors.InterpretListError(err, s.name)
	}
	items := make([]T, 0, meta.LenList(list))
	err = meta.EachListItem(list, func(shared runtime.Object) error {
		item, ok := shared.DeepCopyObject().(T)
		if !ok {
			return fmt.Errorf("%T has an item of type %T, not %s", list, shared, reflect.TypeFor[T]())
		}
		items = append(items, item)
		return nil
	})
	return items, err
}
