package dropin

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metatable "k8s.io/apimachinery/pkg/api/meta/table"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/apiserver/pkg/apis/example"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/authorization/authorizerfactory"
	"k8s.io/apiserver/pkg/endpoints/openapi"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/registry/generic/registry"
	"k8s.io/apiserver/pkg/registry/rest"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/options"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/feature"
	"k8s.io/apiserver/pkg/storage/names"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/util/compatibility"
	"k8s.io/kube-openapi/pkg/common"
	"k8s.io/kube-openapi/pkg/validation/spec"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

const (
	podAPI  = "/apis/" + example.GroupName + "/v1"
	allPods = podAPI + "/pods"
	// podKeys starts the Pods' keys in etcd.
	podKeys = "/registry/" + example.GroupName + "/pods/"
)

func podsIn(namespace string) string        { return podAPI + "/namespaces/" + namespace + "/pods" }
func podPath(namespace, name string) string { return podsIn(namespace) + "/" + name }

// backend is what stores and caches a server's objects.
type backend string

const (
	stock     backend = "stock"
	crowsnest backend = "crowsnest"
	// wrapOnly is Crowsnest's storage without the rest of Install.
	wrapOnly backend = "wrap"
)

// podSetup is the part of a Pod server that tests vary.
type podSetup struct {
	etcd   *options.EtcdOptions
	config *genericapiserver.Config
	cache  []cacher.Option
	// scheme converts for clients. Storage has its own.
	scheme *runtime.Scheme
	// serializer, if set, replaces the usual one.
	serializer runtime.NegotiatedSerializer
	// registry makes what is served of the store.
	registry func(*registry.Store) rest.Storage
	// installed may change the configuration after Crowsnest has.
	installed func(*genericapiserver.Config)
}

// podServer serves upstream's example Pod, which unlike most test types has a protobuf form.
type podServer struct {
	*server
	cache *cacher.Cacher // with the backend crowsnest
	// age is what the Age cell of every table shows.
	age atomic.Int64
}

// startPods does not wait for the cache to be filled.
func startPods(t *testing.T, b backend, etcd storagebackend.TransportConfig, changes ...func(*podSetup)) *podServer {
	t.Helper()
	scheme := podScheme()
	codecs := serializer.NewCodecFactory(scheme)
	setup := podSetup{
		etcd:      options.NewEtcdOptions(storagebackend.NewDefaultConfig("/registry", repeatable{testenv.ProtobufCodec})),
		config:    genericapiserver.NewConfig(codecs),
		scheme:    scheme,
		registry:  func(store *registry.Store) rest.Storage { return store },
		installed: func(*genericapiserver.Config) {},
	}
	config := setup.config
	setup.etcd.StorageConfig.Transport = etcd
	setup.etcd.StorageConfig.CompactionInterval = time.Hour
	// The health checks' own etcd clients would show up in the metrics.
	setup.etcd.SkipHealthEndpoints = true
	config.EffectiveVersion = compatibility.DefaultBuildEffectiveVersion()
	config.OpenAPIV3Config = genericapiserver.DefaultOpenAPIV3Config(podDefinitions, openapi.NewDefinitionNamer(scheme))
	config.Authorization.Authorizer = authorizerfactory.NewAlwaysAllowAuthorizer()
	config.SkipOpenAPIInstallation = true
	for _, change := range changes {
		change(&setup)
	}
	serving := options.NewSecureServingOptions().WithLoopback()
	listenOnLoopback(t, serving)
	expect.NoError(t, serving.ApplyToConfig(config))
	expect.NoError(t, setup.etcd.ApplyTo(config))
	s, strategy := &podServer{}, podStrategy{scheme, names.SimpleNameGenerator}
	switch b {
	case crowsnest:
		var err error
		s.cache, err = cacher.Install(config, setup.cache...)
		expect.NoError(t, err)
	case wrapOnly:
		config.RESTOptionsGetter = cacher.Wrap(config.RESTOptionsGetter, setup.cache...)
	}
	setup.installed(config)
	apiServer, err := config.Complete(nil).New("pods", genericapiserver.NewEmptyDelegate())
	expect.NoError(t, err)

	store := &registry.Store{
		NewFunc:                   testenv.NewPod,
		NewListFunc:               testenv.NewPodList,
		DefaultQualifiedResource:  example.Resource("pods"),
		SingularQualifiedResource: example.Resource("pod"),
		CreateStrategy:            strategy,
		UpdateStrategy:            strategy,
		DeleteStrategy:            strategy,
		ReturnDeletedObject:       true,
		TableConvertor:            s,
		PredicateFunc: func(l labels.Selector, f fields.Selector) storage.SelectionPredicate {
			return storage.SelectionPredicate{Label: l, Field: f, GetAttrs: testenv.PodAttrs}
		},
	}
	expect.NoError(t, store.CompleteWithOptions(&generic.StoreOptions{RESTOptions: config.RESTOptionsGetter, AttrFunc: testenv.PodAttrs}))
	group := genericapiserver.NewDefaultAPIGroupInfo(example.GroupName, scheme, metav1.ParameterCodec, codecs)
	if setup.serializer != nil {
		group.NegotiatedSerializer = setup.serializer
	}
	group.VersionedResourcesStorageMap["v1"] = map[string]rest.Storage{"pods": setup.registry(store)}
	expect.NoError(t, apiServer.InstallAPIGroup(&group))
	s.server = run(t, apiServer)
	return s
}

// filled waits until the cache serves, and for etcd's version.
func (s *podServer) filled(t *testing.T) *podServer {
	t.Helper()
	s.await(t, allPods+"?resourceVersion=0")
	awaitVersion(t)
	return s
}

// awaitVersion waits until the process has learnt etcd's version, which it asks for in the background.
// Before that, stock refuses watch-lists, and consistent lists are priced as reads of etcd.
func awaitVersion(t *testing.T) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if !feature.DefaultFeatureSupportChecker.Supports(storage.RequestWatchProgress) {
			return errors.New("etcd's version is not known yet")
		}
		return nil
	})
}

// withLongHistory is for a test that comes back to a revision. On a busy machine that can take longer than the default window.
func withLongHistory(s *podSetup) { s.etcd.StorageConfig.EventsHistoryWindow = time.Hour }

// ConvertToTable implements rest.TableConvertor.
func (s *podServer) ConvertToTable(_ context.Context, obj, tableOptions runtime.Object) (*metav1.Table, error) {
	rows, err := metatable.MetaToTableRow(obj, func(pod runtime.Object, _ metav1.Object, name, _ string) ([]any, error) {
		return []any{name, pod.(*example.Pod).Spec.NodeName, s.age.Load()}, nil
	})
	table := &metav1.Table{Rows: rows}
	if o, _ := tableOptions.(*metav1.TableOptions); o == nil || !o.NoHeaders {
		table.ColumnDefinitions = []metav1.TableColumnDefinition{{Name: "Name"}, {Name: "Node"}, {Name: "Age"}}
	}
	switch obj := obj.(type) {
	case *example.PodList:
		table.ListMeta = obj.ListMeta
	case *example.Pod:
		table.ResourceVersion = obj.ResourceVersion
	}
	return table, err
}

func podScheme() *runtime.Scheme {
	scheme := runtime.NewScheme()
	utilruntime.Must(example.AddToScheme(scheme))
	utilruntime.Must(examplev1.AddToScheme(scheme))
	scheme.AddKnownTypes(example.SchemeGroupVersion, &example.PodList{})
	scheme.AddKnownTypes(examplev1.SchemeGroupVersion, &examplev1.PodList{})
	utilruntime.Must(scheme.AddFieldLabelConversionFunc(examplev1.SchemeGroupVersion.WithKind("Pod"), func(label, value string) (string, string, error) {
		if label == "spec.nodeName" {
			return label, value, nil
		}
		return runtime.DefaultMetaV1FieldSelectorConversion(label, value)
	}))
	metav1.AddToGroupVersion(scheme, schema.GroupVersion{Version: "v1"})
	return scheme
}

func podDefinitions(common.ReferenceCallback) map[string]common.OpenAPIDefinition {
	open := spec.Schema{}
	open.Typed("object", "").AddExtension("x-kubernetes-preserve-unknown-fields", true)
	return map[string]common.OpenAPIDefinition{examplev1.Pod{}.OpenAPIModelName(): {Schema: open}}
}

// repeatable stores constants in the place of random UIDs and the time of day, so that two
// servers' answers can be compared byte for byte.
type repeatable struct{ runtime.Codec }

func (c repeatable) Encode(obj runtime.Object, w io.Writer) error {
	obj = obj.DeepCopyObject()
	pod, err := meta.Accessor(obj)
	if err != nil {
		return err
	}
	noon := metav1.Date(2020, time.January, 1, 12, 0, 0, 0, time.UTC)
	pod.SetUID(types.UID(pod.GetNamespace() + "." + pod.GetName()))
	pod.SetCreationTimestamp(noon)
	if pod.GetDeletionTimestamp() != nil {
		pod.SetDeletionTimestamp(&noon)
	}
	managers := pod.GetManagedFields()
	for i := range managers {
		managers[i].Time = &noon
	}
	// Managers come ordered by time.
	slices.SortFunc(managers, func(a, b metav1.ManagedFieldsEntry) int { return strings.Compare(a.Manager, b.Manager) })
	return c.Codec.Encode(obj, w)
}

// podStrategy accepts everything.
type podStrategy struct {
	runtime.ObjectTyper
	names.NameGenerator
}

func (podStrategy) NamespaceScoped() bool                                            { return true }
func (podStrategy) AllowCreateOnUpdate(context.Context) bool                         { return true }
func (podStrategy) AllowUnconditionalUpdate(context.Context) bool                    { return true }
func (podStrategy) Canonicalize(runtime.Object)                                      {}
func (podStrategy) PrepareForCreate(context.Context, runtime.Object)                 {}
func (podStrategy) PrepareForUpdate(_ context.Context, _, _ runtime.Object)          {}
func (podStrategy) WarningsOnCreate(context.Context, runtime.Object) []string        { return nil }
func (podStrategy) WarningsOnUpdate(_ context.Context, _, _ runtime.Object) []string { return nil }
func (podStrategy) Validate(context.Context, runtime.Object) field.ErrorList         { return nil }
func (podStrategy) ValidateUpdate(_ context.Context, _, _ runtime.Object) field.ErrorList {
	return nil
}

// newPod returns a Pod of a little more than the given size in bytes.
func newPod(namespace, name string, size int) *examplev1.Pod {
	return &examplev1.Pod{
		TypeMeta:   metav1.TypeMeta{APIVersion: examplev1.SchemeGroupVersion.String(), Kind: "Pod"},
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name},
		Status:     examplev1.PodStatus{Message: strings.Repeat("x", size)},
	}
}

// put creates or replaces a Pod.
func put(pod *examplev1.Pod) request {
	body, err := json.Marshal(pod)
	utilruntime.Must(err)
	return request{method: http.MethodPut, path: podPath(pod.Namespace, pod.Name), contentType: runtime.ContentTypeJSON, body: string(body)}
}
