package robustness

import (
	"context"
	"net/http/httptest"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apiserver/pkg/apis/example"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/endpoints/openapi"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/registry/generic/registry"
	apirest "k8s.io/apiserver/pkg/registry/rest"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/util/compatibility"
	clientrest "k8s.io/client-go/rest"
	"k8s.io/kube-openapi/pkg/common"
	"k8s.io/kube-openapi/pkg/validation/spec"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

// TestRobustnessOverHTTP has one replica answer its lists and watches from shared bytes, through an API server.
func TestRobustnessOverHTTP(t *testing.T) {
	t.Parallel()
	s, exercised := startSystem(t, modest, roomy), tally{}
	cache, _ := s.replicas[0].serveOverHTTP(t)
	s.runRound(max(*seedFlag, 1), exercised)
	exercised.expectEnough(t, s)

	// A list that is answered now leaves shared bytes, whatever the last fault did to them.
	s.replicas[0].process.Load().MustList(t, testenv.Query{})
	if status := cache.Status(); status.Memory.Shared == 0 || status.Resources[0].SharingStopped {
		t.Errorf("the replica does not share bytes: %+v", status)
	}
}

// serveOverHTTP replaces the replica's process for good.
func (r *replica) serveOverHTTP(t *testing.T) (*cacher.Cacher, *httptest.Server) {
	old := r.process.Load()
	old.Destroy()
	scheme := httpScheme()
	codecs := serializer.NewCodecFactory(scheme)
	config := genericapiserver.NewConfig(codecs)
	config.ExternalAddress, config.LoopbackClientConfig = "127.0.0.1:443", &clientrest.Config{} // neither is dialled
	config.EffectiveVersion = compatibility.DefaultBuildEffectiveVersion()
	config.SkipOpenAPIInstallation = true
	config.OpenAPIV3Config = genericapiserver.DefaultOpenAPIV3Config(func(common.ReferenceCallback) map[string]common.OpenAPIDefinition {
		return map[string]common.OpenAPIDefinition{examplev1.Pod{}.OpenAPIModelName(): {Schema: *new(spec.Schema).Typed("object", "")}}
	}, openapi.NewDefinitionNamer(scheme))
	config.RESTOptionsGetter = generic.RESTOptions{Decorator: registry.StorageWithCacher()}
	cache, err := cacher.Install(config, r.profile.apply, func(s *settings.Settings) { s.CheckSharedEvery = 20 })
	expect.NoError(t, err)

	options, err := config.RESTOptionsGetter.GetRESTOptions(old.Resource.Config.GroupResource, testenv.NewPod())
	expect.NoError(t, err)
	store, err := old.Resource.Open(t, options.Decorator)
	expect.NoError(t, err)
	api, err := config.Complete(nil).New(r.name, genericapiserver.NewEmptyDelegate())
	expect.NoError(t, err)
	group := genericapiserver.NewDefaultAPIGroupInfo(example.GroupName, scheme, metav1.ParameterCodec, codecs)
	group.VersionedResourcesStorageMap["v1"] = map[string]apirest.Storage{"pods": readOnlyRegistry(store)}
	expect.NoError(t, api.InstallAPIGroup(&group))
	server := httptest.NewServer(api.Handler)
	t.Cleanup(server.Close)

	// Faults open other resources on a replica, and ask it for its status.
	replica := crowsnest.NewReplica(t, r.profile.apply)
	replica.Cacher = cache
	overHTTP := *store.WaitReady(t)
	overHTTP.Interface = newHTTPStore(t, store.Interface, server, codecs)
	r.pinned = true
	r.process.Store(&process{Store: &overHTTP, name: r.name + " over HTTP", cacher: replica})
	return cache, server
}

func httpScheme() *runtime.Scheme {
	scheme := runtime.NewScheme()
	utilruntime.Must(example.AddToScheme(scheme))
	utilruntime.Must(examplev1.AddToScheme(scheme))
	scheme.AddKnownTypes(example.SchemeGroupVersion, &example.PodList{})
	scheme.AddKnownTypes(examplev1.SchemeGroupVersion, &examplev1.PodList{})
	utilruntime.Must(scheme.AddFieldLabelConversionFunc(examplev1.SchemeGroupVersion.WithKind("Pod"), func(label, value string) (string, string, error) {
		return label, value, nil
	}))
	metav1.AddToGroupVersion(scheme, schema.GroupVersion{Version: "v1"})
	return scheme
}

// podRegistry has no strategies, since writes do not go through it.
type podRegistry struct{ *registry.Store }

func (podRegistry) NamespaceScoped() bool { return true }

func readOnlyRegistry(store *testenv.Store) podRegistry {
	return podRegistry{&registry.Store{
		NewFunc:                   testenv.NewPod,
		NewListFunc:               testenv.NewPodList,
		DefaultQualifiedResource:  example.Resource("pods"),
		SingularQualifiedResource: example.Resource("pod"),
		TableConvertor:            apirest.NewDefaultTableConvertor(example.Resource("pods")),
		Storage:                   registry.DryRunnableStorage{Storage: store.Interface},
		KeyRootFunc:               func(ctx context.Context) string { return store.Key(request.NamespaceValue(ctx)) },
		KeyFunc: func(ctx context.Context, name string) (string, error) {
			return store.Key(request.NamespaceValue(ctx) + "/" + name), nil
		},
		PredicateFunc: func(l labels.Selector, f fields.Selector) storage.SelectionPredicate {
			return storage.SelectionPredicate{Label: l, Field: f, GetAttrs: testenv.PodAttrs}
		},
	}}
}
