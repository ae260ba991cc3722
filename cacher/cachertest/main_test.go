package cachertest_test

import (
	"context"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/registry/generic/registry"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/apiserver/pkg/storage/names"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/crowsnest/crowsnest/cacher/cachertest"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var (
	codec = testenv.Pods(storagebackend.TransportConfig{}).Config.Codec
	// Both resources hold Pods.
	podsName  = schema.GroupResource{Resource: "pods"}
	otherName = schema.GroupResource{Group: "example.com", Resource: "others"}
	// anyState is a read that the cache answers at once.
	anyState = testenv.Query{RV: "0"}
)

// runningTest lends Example a test.
var runningTest *testing.T

func TestExample(t *testing.T) {
	runningTest = t
	Example()
}

// start returns a fixture that has a store of pods.
func start(t testing.TB) (*cachertest.Fixture, *testenv.Store) {
	t.Helper()
	f := cachertest.New(t, codec)
	return f, mustOpen(t, f, podsName)
}

func mustOpen(t testing.TB, getter generic.RESTOptionsGetter, name schema.GroupResource) *testenv.Store {
	t.Helper()
	store, err := open(t, getter, name)
	expect.NoError(t, err)
	return store
}

// open does not wait for the store's cache.
func open(t testing.TB, getter generic.RESTOptionsGetter, name schema.GroupResource) (*testenv.Store, error) {
	t.Helper()
	options := optionsOf(t, getter, name)
	resource := testenv.NewResource(name.Resource, options.StorageConfig.Transport)
	resource.Config, resource.Prefix = *options.StorageConfig, options.ResourcePrefix
	return resource.Open(t, options.Decorator)
}

func optionsOf(t testing.TB, getter generic.RESTOptionsGetter, name schema.GroupResource) generic.RESTOptions {
	t.Helper()
	options, err := getter.GetRESTOptions(name, nil)
	expect.NoError(t, err)
	return options
}

// cached returns how many objects the store's cache has.
func cached(t testing.TB, store *testenv.Store) int {
	t.Helper()
	return len(store.MustList(t, anyState).Items)
}

func newPodREST(getter generic.RESTOptionsGetter) (*registry.Store, error) {
	strategy := podStrategy{testenv.Scheme, names.SimpleNameGenerator}
	store := &registry.Store{
		NewFunc: testenv.NewPod, NewListFunc: testenv.NewPodList,
		DefaultQualifiedResource: podsName, SingularQualifiedResource: schema.GroupResource{Resource: "pod"},
		CreateStrategy: strategy, DeleteStrategy: strategy, TableConvertor: rest.NewDefaultTableConvertor(podsName),
	}
	return store, store.CompleteWithOptions(&generic.StoreOptions{RESTOptions: getter})
}

// podStrategy accepts any Pod.
type podStrategy struct {
	runtime.ObjectTyper
	names.NameGenerator
}

func (podStrategy) NamespaceScoped() bool                                     { return true }
func (podStrategy) PrepareForCreate(context.Context, runtime.Object)          {}
func (podStrategy) Validate(context.Context, runtime.Object) field.ErrorList  { return nil }
func (podStrategy) WarningsOnCreate(context.Context, runtime.Object) []string { return nil }
func (podStrategy) Canonicalize(runtime.Object)                               {}
