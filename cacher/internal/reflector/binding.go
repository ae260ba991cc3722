package reflector

import (
	"context"
	"errors"
	"math"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/cacher"
)

// Resource versions for a read: whatever the cache holds, and what the store holds now.
const (
	fromCache  = "0"
	consistent = ""
)

var (
	errRebound = errors.New("the resource has newer storage")
	errBehind  = errors.New("the cache is behind what a handler has been told")
)

// Binding is the one store that a Source's reads and subscriptions all use. That is what keeps a
// read from being behind a handler, or in another version.
//
// A custom resource has a store for each version, and new ones after its definition changes.
// Whoever first finds that there is a newer store ends the binding, and then publishes another.
// Subscriptions report nothing that arrives after the end, and start over on the new store. Reads
// are consistent until its cache has reached a revision that the store had after the end.
type Binding struct {
	*cacher.Resource
	// lifetime ends with errRebound.
	lifetime context.Context
	end      context.CancelCauseFunc
	caughtUp atomic.Bool
}

func newBinding(r *cacher.Resource) *Binding {
	b := &Binding{Resource: r}
	b.lifetime, b.end = context.WithCancelCause(context.Background())
	return b
}

// ReadVersion returns the resource version at which a read shows all that handlers have been told.
func (b *Binding) ReadVersion(ctx context.Context) string {
	// Whatever fails catchUp will fail the read too, or send it to the store.
	if !b.caughtUp.Load() {
		if b.catchUp(ctx, math.MaxInt64) != nil {
			return consistent
		}
		b.caughtUp.Store(true)
	}
	return fromCache
}

// catchUp lets the cache catch up with the store. It fails unless the cache gets at least to the revision,
// or to the store's if that is lower, as after a restore.
func (b *Binding) catchUp(ctx context.Context, revision int64) error {
	current, err := b.revision(ctx, consistent)
	if err != nil {
		return err
	}
	cached, err := b.revision(ctx, fromCache)
	if err == nil && cached < min(revision, current) {
		return errBehind
	}
	return err
}

// revision returns the revision of a read of one arbitrary key.
func (b *Binding) revision(ctx context.Context, resourceVersion string) (int64, error) {
	// While the cache fills, the store would answer in its place.
	if err := b.Storage.ReadinessCheck(); err != nil {
		return 0, err
	}
	key, err := ObjectKey(b.Resource, "", "-")
	if err != nil {
		return 0, err
	}
	result := b.NewList()
	if err := b.Storage.GetList(ctx, key, storage.ListOptions{ResourceVersion: resourceVersion, Predicate: storage.Everything}, result); err != nil {
		return 0, err
	}
	header, err := meta.ListAccessor(result)
	if err != nil {
		return 0, err
	}
	return revisionOf(header.GetResourceVersion()), nil
}
