package reflector

import (
	"context"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crowsnest/crowsnest/cacher"
)

// Source is a resource through all the storage that it comes to have. It is safe for concurrent use.
type Source struct {
	Cacher *cacher.Cacher
	// Resource may lack a version, which then stands for whichever has the newest storage.
	Resource schema.GroupVersionResource
	// Check may refuse a storage.
	Check func(*cacher.Resource) error

	binding atomic.Pointer[Binding]
}

// Bind is called for each use, as a custom resource's storage is replaced when its definition changes.
func (s *Source) Bind(ctx context.Context) (*Binding, error) {
	for {
		old := s.binding.Load()
		r, err := s.find(ctx, old)
		if err != nil {
			return nil, err
		}
		if old != nil && old.Storage == r.Storage {
			return old, nil
		}
		if err := s.Check(r); err != nil {
			return nil, err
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

func (s *Source) find(ctx context.Context, old *Binding) (*cacher.Resource, error) {
	if s.Resource.Version != "" {
		return s.Cacher.OpenResource(ctx, s.Resource)
	}
	name := s.Resource.GroupResource()
	r, err := s.Cacher.Resource(name)
	if err == nil || old == nil {
		return r, err
	}
	// Only a custom resource's empty object has a version. The server opens all of its versions at once.
	if version := old.New().GetObjectKind().GroupVersionKind().Version; version != "" {
		_, _ = s.Cacher.OpenResource(ctx, name.WithVersion(version))
	}
	return s.Cacher.Resource(name)
}
