package controllerruntime

import (
	"context"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	apiextensionsv1 "k8s.io/apiextensions-api/pkg/apis/apiextensions/v1"
	"k8s.io/apiextensions-apiserver/pkg/cmd/server/options"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/client-go/rest"

	"github.com/crowsnest/crowsnest/cacher"
	fleet "github.com/crowsnest/crowsnest/example/api/v1alpha1"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// startServer runs a server of custom resources on Crowsnest, until the test ends.
func startServer(t *testing.T) (loopback *rest.Config, caches *cacher.Cacher) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	// The options insist on a kubeconfig, which nothing uses.
	kubeconfig := filepath.Join(t.TempDir(), "kubeconfig")
	expect.NoError(t, os.WriteFile(kubeconfig, []byte(`{"clusters": [{"name": "own", "cluster": {"server": "https://`+listener.Addr().String()+`"}}],
		"contexts": [{"name": "own", "context": {"cluster": "own"}}], "current-context": "own"}`), 0o600))

	o := options.NewCustomResourceDefinitionsServerOptions(io.Discard, io.Discard)
	r := o.RecommendedOptions
	r.SecureServing.Listener, r.SecureServing.BindAddress, r.SecureServing.ServerCert.CertDirectory = listener, net.IPv4(127, 0, 0, 1), ""
	r.Etcd.StorageConfig.Transport, r.CoreAPI.CoreAPIKubeconfigPath = testenv.StartEtcd(t).Transport(), kubeconfig
	r.Authentication, r.Authorization, r.Features.EnablePriorityAndFairness, r.Admission.DisablePlugins = nil, nil, false, r.Admission.RecommendedPluginOrder
	expect.NoError(t, o.Complete())
	config, err := o.Config()
	expect.NoError(t, err)
	config.GenericConfig.SharedInformerFactory, config.GenericConfig.ShutdownWatchTerminationGracePeriod = nil, testenv.Timeout
	caches, err = cacher.Install(&config.GenericConfig.Config)
	expect.NoError(t, err)
	config.ExtraConfig.CRDRESTOptionsGetter = caches.Wrap(config.ExtraConfig.CRDRESTOptionsGetter)
	server, err := config.Complete().New(genericapiserver.NewEmptyDelegate())
	expect.NoError(t, err)
	runUntilCleanup(t, server.GenericAPIServer.PrepareRun().RunWithContext)
	return server.GenericAPIServer.LoopbackClientConfig, caches
}

func runUntilCleanup(t *testing.T, run func(context.Context) error) {
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error, 1)
	go func() { ended <- run(ctx) }()
	t.Cleanup(func() {
		cancel()
		expect.NoError(t, <-ended)
	})
}

func definition(kind string, scope apiextensionsv1.ResourceScope) *apiextensionsv1.CustomResourceDefinition {
	plural := strings.ToLower(kind) + "s"
	return &apiextensionsv1.CustomResourceDefinition{
		ObjectMeta: metav1.ObjectMeta{Name: plural + "." + fleet.GroupVersion.Group},
		Spec: apiextensionsv1.CustomResourceDefinitionSpec{
			Group: fleet.GroupVersion.Group, Scope: scope, Names: apiextensionsv1.CustomResourceDefinitionNames{Kind: kind, Plural: plural},
			Versions: []apiextensionsv1.CustomResourceDefinitionVersion{{
				Name: fleet.GroupVersion.Version, Served: true, Storage: true,
				Schema: &apiextensionsv1.CustomResourceValidation{OpenAPIV3Schema: &apiextensionsv1.JSONSchemaProps{Type: "object", XPreserveUnknownFields: new(true)}},
			}},
		},
	}
}
