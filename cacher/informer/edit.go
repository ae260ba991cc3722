package informer

import (
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/client-go/tools/cache"
)

// These are a caller's own changes to the store. As with client-go, no handler is told of them, and they last
// until the object's next event.

func keyOf(obj any) (string, error) {
	key, err := cache.DeletionHandlingMetaNamespaceKeyFunc(obj)
	if err != nil {
		return "", cache.KeyError{Obj: obj, Err: err}
	}
	return key, nil
}

func (s *store) Add(obj any) error    { return s.edit(obj, item{added: &obj}) }
func (s *store) Update(obj any) error { return s.Add(obj) }
func (s *store) Delete(obj any) error { return s.edit(obj, item{}) }
func (s *store) Resync() error        { return nil }

func (s *store) edit(obj any, it item) error {
	key, err := keyOf(obj)
	if err != nil {
		return err
	}
	var resourceVersion string
	if object, err := meta.Accessor(obj); err == nil {
		resourceVersion = object.GetResourceVersion()
	}
	s.writing.Lock()
	defer s.writing.Unlock()
	_, err = s.set(key, it, resourceVersion)
	return err
}

func (s *store) Replace(objects []any, resourceVersion string) error {
	items := make(map[string]item, len(objects))
	for _, obj := range objects {
		key, err := keyOf(obj)
		if err != nil {
			return err
		}
		items[key] = item{added: &obj}
	}
	s.writing.Lock()
	defer s.writing.Unlock()
	_, err := s.replace(items, resourceVersion)
	return err
}
