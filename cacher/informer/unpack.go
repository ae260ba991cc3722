package informer

import (
	"errors"
	"fmt"
	"reflect"
	"sync"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/tools/cache"

	"github.com/crowsnest/crowsnest/cacher/internal/reflector"
	"github.com/crowsnest/crowsnest/watchcache"
)

// item is one state of an object. The zero value is none.
type item struct {
	entry *watchcache.Entry
	// added takes the entry's place for an object that a caller has put into the store, as tests do.
	added *any
}

func (it item) exists() bool { return it != item{} }

func same(a, b item) bool {
	return a.entry != nil && b.entry != nil && reflector.Same(a.entry, b.entry)
}

// unpacker makes items into what callers see.
type unpacker struct {
	config *Config

	// mu guards transform, and keeps its calls apart as client-go does. One that interns strings in a map relies on that.
	mu        sync.Mutex
	transform cache.TransformFunc
}

func (u *unpacker) setTransform(transform cache.TransformFunc) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.transform = transform
}

// unpack returns a new copy. deletedAt, unless it is 0, becomes its resource version.
func (u *unpacker) unpack(it item, deletedAt int64) (any, error) {
	if it.entry == nil {
		return *it.added, nil
	}
	obj, err := u.config.convert(reflector.ObjectOf(it.entry, deletedAt))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", it.entry.Key(), err)
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.transform == nil {
		return obj, nil
	}
	transformed, err := u.transform(obj)
	if err != nil {
		return nil, fmt.Errorf("transforming %s: %w", it.entry.Key(), err)
	}
	return transformed, nil
}

// convert returns the object, which the caller gives up, as a client would decode it.
func (c Config) convert(stored runtime.Object) (obj runtime.Object, err error) {
	obj = stored
	if wanted := reflect.TypeOf(c.Object); wanted != reflect.TypeOf(stored) {
		obj = reflect.New(wanted.Elem()).Interface().(runtime.Object)
		switch custom, isCustom := stored.(runtime.Unstructured); {
		case isCustom:
			err = runtime.DefaultUnstructuredConverter.FromUnstructured(custom.UnstructuredContent(), obj)
		case c.Scheme != nil:
			err = c.Scheme.Convert(stored, obj, c.Resource.GroupVersion())
		default:
			err = errors.New("informer.Config has no Scheme")
		}
		if err != nil {
			return nil, fmt.Errorf("converting %T to %T: %w", stored, obj, err)
		}
	}
	if _, keepsKind := obj.(runtime.Unstructured); !keepsKind {
		obj.GetObjectKind().SetGroupVersionKind(schema.GroupVersionKind{})
	}
	return obj, nil
}
