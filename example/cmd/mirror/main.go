// Command mirror serves the ConfigMaps of another API server, read-only, from a cache. It needs no etcd,
// and leaves authentication and authorization to that server.
//
//	mirror --kubeconfig FILE --secure-port 8444
package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apiserver/pkg/endpoints/openapi"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/registry/generic/registry"
	"k8s.io/apiserver/pkg/registry/rest"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/options"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/util/compatibility"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/kube-openapi/pkg/common"

	"github.com/crowsnest/crowsnest/cacher"
)

func main() {
	serving := options.NewSecureServingOptions().WithLoopback()
	serving.BindAddress, serving.BindPort, serving.ServerCert.CertDirectory = net.IPv4(127, 0, 0, 1), 8444, ""
	serving.AddFlags(pflag.CommandLine)
	kubeconfig := pflag.String("kubeconfig", "", "The server to mirror, and a user who may read its ConfigMaps and has the role system:auth-delegator.")
	pflag.Parse()
	ctx, restoreSignals := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, restoreSignals) // so that a second Ctrl-C kills the process
	if err := run(ctx, serving, *kubeconfig); err != nil {
		fmt.Fprintln(os.Stderr, "mirror:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, serving *options.SecureServingOptionsWithLoopback, kubeconfig string) error {
	if kubeconfig == "" {
		return errors.New("--kubeconfig must name the server to mirror")
	}
	remote, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err != nil {
		return err
	}
	remote.QPS = -1 // Consistent reads go to that server, whose own limits apply.
	client, err := corev1client.NewForConfig(remote)
	if err != nil {
		return err
	}

	scheme := runtime.NewScheme()
	scheme.AddKnownTypes(schema.GroupVersion{Version: runtime.APIVersionInternal}, &corev1.ConfigMap{}, &corev1.ConfigMapList{})
	if err := corev1.AddToScheme(scheme); err != nil {
		return err
	}
	codecs := serializer.NewCodecFactory(scheme)
	config := genericapiserver.NewConfig(codecs)
	config.EffectiveVersion, config.SkipOpenAPIInstallation = compatibility.DefaultBuildEffectiveVersion(), true
	// Nothing is written, so no schema is needed.
	config.OpenAPIV3Config = genericapiserver.DefaultOpenAPIV3Config(func(common.ReferenceCallback) map[string]common.OpenAPIDefinition { return nil }, openapi.NewDefinitionNamer(scheme))
	config.OpenAPIV3Config.IgnorePrefixes = []string{genericapiserver.DefaultLegacyAPIPrefix}
	config.ShutdownWatchTerminationGracePeriod = 2 * time.Second
	authn, authz := options.NewDelegatingAuthenticationOptions(), options.NewDelegatingAuthorizationOptions()
	authn.RemoteKubeConfigFile, authz.RemoteKubeConfigFile = kubeconfig, kubeconfig
	err = serving.MaybeDefaultWithSelfSignedCerts("localhost", nil, nil)
	if err == nil {
		err = serving.ApplyTo(&config.SecureServing, &config.LoopbackClientConfig)
	}
	if err == nil {
		err = errors.Join(authn.ApplyTo(&config.Authentication, config.SecureServing, nil), authz.ApplyTo(&config.Authorization))
	}
	if err != nil {
		return err
	}

	// These two statements are all that concerns the cache.
	config.RESTOptionsGetter = generic.RESTOptions{StorageConfig: &storagebackend.ConfigForResource{GroupResource: configMaps}, ResourcePrefix: prefix}
	if _, err := cacher.Install(config, cacher.WithBackend(remoteStore{client}.open)); err != nil {
		return err
	}

	server, err := config.Complete(nil).New("mirror", genericapiserver.NewEmptyDelegate())
	if err != nil {
		return err
	}
	store := &registry.Store{
		NewFunc:                   func() runtime.Object { return &corev1.ConfigMap{} },
		NewListFunc:               func() runtime.Object { return &corev1.ConfigMapList{} },
		DefaultQualifiedResource:  configMaps,
		SingularQualifiedResource: corev1.Resource("configmap"),
		UpdateStrategy:            namespaced{},
		DeleteStrategy:            scheme,
		TableConvertor:            rest.NewDefaultTableConvertor(configMaps),
	}
	if err := store.CompleteWithOptions(&generic.StoreOptions{RESTOptions: config.RESTOptionsGetter}); err != nil {
		return err
	}
	group := genericapiserver.NewDefaultAPIGroupInfo("", scheme, metav1.ParameterCodec, codecs)
	group.VersionedResourcesStorageMap["v1"] = map[string]rest.Storage{configMaps.Resource: struct{ readOnly }{store}}
	if err := server.InstallLegacyAPIGroup(genericapiserver.DefaultLegacyAPIPrefix, &group); err != nil {
		return err
	}
	return server.PrepareRun().RunWithContext(ctx)
}

// readOnly is the part of a registry that is served. Embedding it leaves lists their shared bytes.
type readOnly interface {
	rest.Storage
	rest.Scoper
	rest.SingularNameProvider
	rest.Getter
	rest.Lister
	rest.Watcher
}

// namespaced is all that a registry without writes asks of its strategy.
type namespaced struct{ rest.RESTUpdateStrategy }

func (namespaced) NamespaceScoped() bool { return true }
