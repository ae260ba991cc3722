package testenv

import (
	"fmt"
	"path"
	"sync"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apiserver/pkg/apis/example"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/registry/generic/registry"
	"k8s.io/apiserver/pkg/storage"
	cachertesting "k8s.io/apiserver/pkg/storage/cacher/testing"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	storagetesting "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/client-go/tools/cache"

	"github.com/crowsnest/crowsnest/internal/expect"
)

var (
	// Scheme knows the internal and v1 versions of example.Pod.
	Scheme = newScheme()
	// Codecs are the serializers of Scheme.
	Codecs = serializer.NewCodecFactory(Scheme)
	// ProtobufCodec and JSONCodec store internal Pods as v1.
	ProtobufCodec = Codecs.CodecForVersions(protobuf.NewSerializer(Scheme, Scheme), Codecs.UniversalDeserializer(),
		examplev1.SchemeGroupVersion, runtime.InternalGroupVersioner)
	JSONCodec = Codecs.LegacyCodec(examplev1.SchemeGroupVersion)
)

func newScheme() *runtime.Scheme {
	scheme := runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, metav1.SchemeGroupVersion)
	utilruntime.Must(example.AddToScheme(scheme))
	utilruntime.Must(examplev1.AddToScheme(scheme))
	return scheme
}

// NewPod returns an empty internal example.Pod.
func NewPod() runtime.Object { return &example.Pod{} }

// NewPodList returns an empty internal example.PodList.
func NewPodList() runtime.Object { return &example.PodList{} }

// PodAttrs offers a Pod's labels, and its name, namespace, spec.nodeName and a few more fields.
var PodAttrs storage.AttrFunc = cachertesting.GetPodAttrs

// Resource describes a collection of example Pods. Change its fields before opening it.
type Resource struct {
	Config storagebackend.ConfigForResource
	// Prefix starts the keys that a store is given. etcd's keys have Config.Prefix before it.
	Prefix        string
	ClusterScoped bool
	// EmptyNamespaces keeps the two slashes around an empty namespace in a key, as some of upstream's tests do.
	EmptyNamespaces bool
	// Indexers are the indexes that the registry declares, if any.
	Indexers *cache.Indexers
}

// Pods returns the namespaced resource "pods", stored as protobuf under /registry/pods/,
// with no transformer and no compactor.
func Pods(transport storagebackend.TransportConfig) *Resource { return NewResource("pods", transport) }

// NewResource is Pods under another name and prefix.
func NewResource(name string, transport storagebackend.TransportConfig) *Resource {
	config := storagebackend.NewDefaultConfig("/registry", ProtobufCodec)
	config.Transport = transport
	config.CompactionInterval = 0
	return &Resource{Config: *config.ForResource(schema.GroupResource{Resource: name}), Prefix: "/" + name + "/"}
}

// Key returns the key under which a store keeps obj.
func (r *Resource) Key(obj runtime.Object) (string, error) {
	pod, err := meta.Accessor(obj)
	if err != nil {
		return "", err
	}
	if r.ClusterScoped {
		return path.Join(r.Prefix, pod.GetName()), nil
	}
	if r.EmptyNamespaces {
		return r.Prefix + pod.GetNamespace() + "/" + pod.GetName(), nil
	}
	return path.Join(r.Prefix, pod.GetNamespace(), pod.GetName()), nil
}

// ReverseKeyFunc returns the inverse of Key.
func (r *Resource) ReverseKeyFunc() storage.ReverseKeyFunc {
	return storagetesting.PodReverseKeyFunc(r.Prefix, !r.ClusterScoped)
}

// Store is an open Resource.
type Store struct {
	storage.Interface
	Resource *Resource
	// Destroy closes the store before the test ends. It may be called more than once.
	Destroy func()
}

// Open builds a store the way the generic registry does, and does not wait for it to be ready.
func (r *Resource) Open(t testing.TB, decorator generic.StorageDecorator) (*Store, error) {
	config := r.Config
	store, destroy, err := decorator(&config, r.Prefix, r.Key, r.ReverseKeyFunc(), NewPod, NewPodList, PodAttrs, nil, r.Indexers)
	if err != nil {
		return nil, fmt.Errorf("opening %s: %w", r.Config.GroupResource, err)
	}
	once := sync.OnceFunc(destroy)
	t.Cleanup(once)
	return &Store{Interface: store, Resource: r, Destroy: once}, nil
}

// WaitReady waits until the store's cache, if it has one, is filled.
func (s *Store) WaitReady(t testing.TB) *Store {
	t.Helper()
	Eventually(t, s.ReadinessCheck)
	return s
}

// OpenStock returns the stock cacher on the stock etcd3 store, ready.
func OpenStock(t testing.TB, r *Resource) *Store {
	t.Helper()
	store, err := r.Open(t, registry.StorageWithCacher())
	expect.NoError(t, err)
	return store.WaitReady(t)
}

// OpenStockUncached returns the stock etcd3 store.
func OpenStockUncached(t testing.TB, r *Resource) *Store {
	t.Helper()
	store, err := r.Open(t, generic.UndecoratedStorage)
	expect.NoError(t, err)
	return store
}
