package subscriber

import (
	"context"
	"strconv"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/cacher"
)

// recallTimeout bounds the wait for an old state, as the handler can do with a placeholder.
const recallTimeout = 5 * time.Second

// past reads back states that a handler was told of. Its reads go one at a time, at the
// handler's pace, and end with the first that fails: the others would ask for the same revision.
type past[T Object] struct {
	resource *cacher.Resource
	// revision is one at which all that was reported before it was still current.
	revision int64
	lost     bool
}

// recall returns the object as it was reported, or else a placeholder.
func (p *past[T]) recall(ctx context.Context, key string, v reported) T {
	name, _ := cache.ParseObjectName(key) // It was made from one.
	if !p.lost {
		items, err := p.read(ctx, name, max(p.revision, v.revision))
		if err != nil {
			p.lost = true
			klog.FromContext(ctx).V(2).Info("A subscriber gets placeholders for old states", "cause", err)
		}
		// After a restore of etcd or a change of definition, the revision may show something else.
		if len(items) == 1 {
			if _, found := identify(items[0]); found == v.version && shows[T](items[0], v) {
				return own[T](items[0])
			}
		}
	}
	return p.placeholder(key, v.version)
}

func (p *past[T]) placeholder(key string, v version) T {
	name, _ := cache.ParseObjectName(key) // It was made from one.
	placeholder := p.resource.New().(T)
	placeholder.SetNamespace(name.Namespace)
	placeholder.SetName(name.Name)
	placeholder.SetUID(v.uid)
	placeholder.SetResourceVersion(strconv.FormatInt(v.revision, 10))
	placeholder.SetGeneration(placeholderGeneration)
	return placeholder
}

func (p *past[T]) read(ctx context.Context, name cache.ObjectName, revision int64) ([]T, error) {
	key, err := objectKey(p.resource, name.Namespace, name.Name)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, recallTimeout)
	defer cancel()
	items, _, err := list[T](ctx, p.resource, key, storage.ListOptions{
		ResourceVersion:      strconv.FormatInt(revision, 10),
		ResourceVersionMatch: metav1.ResourceVersionMatchExact,
		Predicate:            storage.Everything,
	})
	return items, err
}
