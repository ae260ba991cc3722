package dropin

import (
	"context"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/options"
	"k8s.io/client-go/rest"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// server is a running API server.
type server struct {
	config *rest.Config
	client *http.Client
	// handler is its whole chain.
	handler http.Handler
	// stop shuts it down before the test ends. It may be called more than once.
	stop func()
}

// run serves until the test ends, and returns once the server reports ready, caches apart.
func run(t *testing.T, generic *genericapiserver.GenericAPIServer) *server {
	t.Helper()
	config := rest.CopyConfig(generic.LoopbackClientConfig)
	// The token would exempt requests from priority and fairness.
	config.QPS, config.BearerToken = -1, ""
	client, err := rest.HTTPClientFor(config)
	expect.NoError(t, err)

	// A server that stops waits this long for its watches, a minute by default. Then it destroys its storage, which ends them.
	generic.ShutdownTimeout = time.Second
	prepared := generic.PrepareRun()
	ctx, cancel := context.WithCancel(context.Background())
	stopped := make(chan error, 1)
	go func() { stopped <- prepared.RunWithContext(ctx) }()
	s := &server{config: config, client: client, handler: generic.Handler, stop: sync.OnceFunc(func() {
		utilnet.CloseIdleConnectionsFor(client.Transport)
		cancel()
		if err := <-stopped; err != nil {
			t.Errorf("stopping the server: %v", err)
		}
	})}
	t.Cleanup(s.stop)
	s.await(t, "/readyz?exclude=crowsnest-caches")
	return s
}

// await waits until a GET succeeds.
func (s *server) await(t *testing.T, path string) {
	t.Helper()
	testenv.Eventually(t, func() error {
		_, err := s.succeed(t.Context(), get(path))
		return err
	})
}

func listenOnLoopback(t *testing.T, o *options.SecureServingOptionsWithLoopback) {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() }) // a server that ran has closed it
	address := listener.Addr().(*net.TCPAddr)
	o.Listener, o.BindAddress, o.BindPort = listener, address.IP, address.Port
	o.ServerCert.CertDirectory = ""
}

// registerGlobals comes before any other call of NewServerRunOptions. The first two in a process panic if they overlap.
var registerGlobals = sync.OnceValue(options.NewServerRunOptions)

// withoutCluster turns off all that an aggregated server asks of its kube-apiserver.
func withoutCluster(t *testing.T, o *options.RecommendedOptions, etcd string) {
	t.Helper()
	listenOnLoopback(t, o.SecureServing)
	o.Etcd.StorageConfig.Transport.ServerList = []string{etcd}
	o.Authentication, o.Authorization = nil, nil
	o.Features.EnablePriorityAndFairness = false
	o.Admission.DisablePlugins = append(o.Admission.DisablePlugins, o.Admission.RecommendedPluginOrder...)
	// The options insist on a kubeconfig, though nothing is left that would use it.
	o.CoreAPI.CoreAPIKubeconfigPath = writeFile(t, `
apiVersion: v1
kind: Config
clusters: [{name: none, cluster: {server: "https://`+o.SecureServing.Listener.Addr().String()+`"}}]
contexts: [{name: none, context: {cluster: none}}]
current-context: none
`)
}

func writeFile(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "config.yaml")
	expect.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}
