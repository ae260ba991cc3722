package main

import (
	"context"
	"errors"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"
)

const prefix = "/configmaps"

var (
	configMaps  = corev1.Resource("configmaps")
	errReadOnly = apierrors.NewMethodNotSupported(configMaps, "write")
)

// remoteStore is a storage.Interface over another API server. docs/backends.md says what one must provide.
type remoteStore struct{ client corev1client.ConfigMapsGetter }

// open is a generic.StorageDecorator.
func (s remoteStore) open(*storagebackend.ConfigForResource, string, generic.CacheKeyFunc, storage.ReverseKeyFunc, func() runtime.Object, func() runtime.Object,
	storage.AttrFunc, storage.IndexerFuncs, *cache.Indexers,
) (storage.Interface, factory.DestroyFunc, error) {
	return s, nil, nil
}

// locate takes a key of the form /configmaps[/NAMESPACE[/NAME]].
func (s remoteStore) locate(key string) (_ corev1client.ConfigMapInterface, name string) {
	namespace, name, _ := strings.Cut(strings.Trim(strings.TrimPrefix(key, prefix), "/"), "/")
	return s.client.ConfigMaps(namespace), name
}

// request has the other server do the selecting and the paging.
func (s remoteStore) request(key string, opts storage.ListOptions) (corev1client.ConfigMapInterface, metav1.ListOptions) {
	client, name := s.locate(key)
	p := opts.Predicate
	if !opts.Recursive {
		p.Field = fields.AndSelectors(fields.OneTermEqualSelector("metadata.name", name), p.Field)
	}
	return client, metav1.ListOptions{
		LabelSelector: p.Label.String(), FieldSelector: strings.Trim(p.Field.String(), ","), Limit: p.Limit, Continue: p.Continue,
		ResourceVersion: opts.ResourceVersion, ResourceVersionMatch: opts.ResourceVersionMatch, AllowWatchBookmarks: p.AllowWatchBookmarks,
	}
}

func (s remoteStore) Get(ctx context.Context, key string, opts storage.GetOptions, out runtime.Object) error {
	client, name := s.locate(key)
	found, err := client.Get(ctx, name, metav1.GetOptions{ResourceVersion: opts.ResourceVersion})
	if err == nil {
		*out.(*corev1.ConfigMap) = *found
	}
	return err
}

func (s remoteStore) GetList(ctx context.Context, key string, opts storage.ListOptions, out runtime.Object) error {
	if opts.Predicate.ShardingEnabled() {
		return apierrors.NewBadRequest("the mirror cannot pass on a shard selector")
	}
	client, options := s.request(key, opts)
	found, err := client.List(ctx, options)
	if err == nil {
		*out.(*corev1.ConfigMapList) = *found
	}
	return err
}

func (s remoteStore) Watch(ctx context.Context, key string, opts storage.ListOptions) (watch.Interface, error) {
	client, options := s.request(key, opts)
	return client.Watch(ctx, options)
}

// An API server sends bookmarks only when it likes, and tells its revision only in a list.

func (remoteStore) RequestWatchProgress(context.Context) error { return errors.ErrUnsupported }
func (remoteStore) GetCurrentResourceVersion(context.Context) (uint64, error) {
	return 0, errors.ErrUnsupported
}
func (remoteStore) CompactRevision() int64 { return 0 }

// The cache has its own answers for these.

func (remoteStore) Versioner() storage.Versioner { return storage.APIObjectVersioner{} }
func (remoteStore) ReadinessCheck() error        { return nil }
func (remoteStore) Stats(context.Context) (storage.Stats, error) {
	return storage.Stats{}, errors.ErrUnsupported
}
func (remoteStore) EnableResourceSizeEstimation(storage.KeysFunc) error { return nil }

// A store that can be written to would do that here.

func (remoteStore) Create(context.Context, string, runtime.Object, runtime.Object, uint64) error {
	return errReadOnly
}

func (remoteStore) GuaranteedUpdate(context.Context, string, runtime.Object, bool, *storage.Preconditions, storage.UpdateFunc, runtime.Object) error {
	return errReadOnly
}

func (remoteStore) UpdateOnce(context.Context, string, *storage.ObjState, runtime.Object, uint64, runtime.Object, bool) (*storage.ObjState, error) {
	return nil, errReadOnly
}

func (remoteStore) Delete(context.Context, string, runtime.Object, *storage.Preconditions, storage.ValidateObjectFunc, runtime.Object, storage.DeleteOptions) error {
	return errReadOnly
}

func (remoteStore) DeleteOnce(context.Context, string, *storage.ObjState, runtime.Object) error {
	return errReadOnly
}
