//go:build e2e

package e2e

import (
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/program"
	"github.com/crowsnest/crowsnest/internal/expect"
)

const manifests = "../../example/deploy"

// cluster is a kube-apiserver with the example installed behind it. There is no
// kubelet, so the test runs the Deployment's replicas itself.
type cluster struct {
	t        *testing.T // owns the processes, which outlive the subtest that restarts them
	binary   string
	etcd     string
	address  string // of the kube-apiserver
	ca       certificate
	serving  certificate // of the replicas
	balancer *balancer
	replicas [2]*replica

	// admin is in system:masters, sailor starts with no rights, and
	// serviceAccount has only what the manifests grant.
	admin, sailor, serviceAccount *program.User
}

type replica struct {
	*program.Process
	address string
}

func startCluster(t *testing.T) *cluster {
	c := &cluster{
		t:        t,
		binary:   build(t, "crowsnest-example"),
		etcd:     testenv.StartEtcd(t).Endpoints()[0],
		address:  testenv.ReserveAddress(t),
		ca:       newCertificate(t, "kubernetes"),
		serving:  newCertificate(t, "crowsnest-example.crowsnest-example.svc"),
		balancer: startBalancer(t),
	}
	c.admin, c.sailor = c.newUser(rand.Text()), c.newUser(rand.Text())
	c.startKubeAPIServer()

	c.admin.Run(t, "apply", "-f", filepath.Join(manifests, "0-namespace.yaml"), "-f", filepath.Join(manifests, "1-rbac.yaml"))
	c.serviceAccount = c.newUser(c.admin.Run(t, "create", "token", "crowsnest-example", "--namespace=crowsnest-example"))
	// A replica exits if it may not read this, and the kube-apiserver learns of bindings through a watch.
	testenv.Eventually(t, func() error {
		return wantStatus(c.serviceAccount.Config(), "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication", http.StatusOK)
	})
	for i := range c.replicas {
		c.replicas[i] = c.startReplica(t)
	}
	c.register()
	return c
}

func (c *cluster) newUser(token string) *program.User {
	return program.NewUser(c.t, "https://"+c.address, c.ca.pem, token)
}

func (c *cluster) startKubeAPIServer() *program.Process {
	t := c.t
	proxy, signer := newCertificate(t, "front-proxy"), newCertificate(t, "service-accounts")
	tokens := fmt.Sprintf("%s,admin,1,system:masters\n%s,sailor,2\n", c.admin.Token, c.sailor.Token)
	server := program.Spawn(t, exec.Command("kube-apiserver",
		"--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--secure-port="+portOf(t, c.address),
		"--endpoint-reconciler-type=none", "--shutdown-watch-termination-grace-period=2s", "--service-cluster-ip-range=10.0.0.0/24",
		"--etcd-servers="+c.etcd,
		"--tls-cert-file="+c.ca.certFile, "--tls-private-key-file="+c.ca.keyFile,
		"--client-ca-file="+newCertificate(t, "clients").certFile,
		"--token-auth-file="+program.WriteFile(t, tokens), "--authorization-mode=RBAC",
		"--service-account-issuer=https://"+c.address,
		"--service-account-key-file="+signer.certFile, "--service-account-signing-key-file="+signer.keyFile,
		"--proxy-client-cert-file="+proxy.certFile, "--proxy-client-key-file="+proxy.keyFile,
		"--requestheader-client-ca-file="+proxy.certFile, "--requestheader-allowed-names=front-proxy",
		"--requestheader-username-headers=X-Remote-User", "--requestheader-group-headers=X-Remote-Group",
		"--requestheader-extra-headers-prefix=X-Remote-Extra-",
	))
	// The namespace, and the ConfigMap that the replicas need, may be created after /readyz passes.
	for _, path := range []string{"/readyz", "/api/v1/namespaces/default", "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication"} {
		server.Until(t, func() error { return wantStatus(c.admin.Config(), path, http.StatusOK) })
	}
	return server
}

// startReplica runs the Deployment's command line, except for its addresses and
// files, and puts the replica behind the balancer when its readiness probe passes.
func (c *cluster) startReplica(t *testing.T) *replica {
	t.Helper()
	content, err := os.ReadFile(filepath.Join(manifests, "2-deployment.yaml"))
	expect.NoError(t, err)
	var deployment appsv1.Deployment
	expect.NoError(t, yaml.UnmarshalStrict(content, &deployment))
	container := deployment.Spec.Template.Spec.Containers[0]

	r := &replica{address: testenv.ReserveAddress(c.t)}
	args := slices.DeleteFunc(container.Args, func(arg string) bool {
		return strings.HasPrefix(arg, "--etcd-") || strings.HasPrefix(arg, "--bind-address")
	})
	kubeconfig := c.serviceAccount.Kubeconfig
	r.Process = program.Spawn(c.t, exec.Command(c.binary, append(args,
		"--bind-address=127.0.0.1", "--secure-port="+portOf(t, r.address), "--etcd-servers="+c.etcd,
		"--crowsnest-backfill-revisions=65536", // Every replica is the same binary.
		"--tls-cert-file="+c.serving.certFile, "--tls-private-key-file="+c.serving.keyFile,
		"--kubeconfig="+kubeconfig, "--authentication-kubeconfig="+kubeconfig, "--authorization-kubeconfig="+kubeconfig,
	)...))
	for _, path := range []string{container.ReadinessProbe.HTTPGet.Path, container.LivenessProbe.HTTPGet.Path} {
		r.Until(t, func() error { return wantStatus(c.direct(r, ""), path, http.StatusOK) })
	}
	c.balancer.add(r.address)
	return r
}

// rollingRestart replaces the replicas as the Deployment would: one new one first, then one old one.
func (c *cluster) rollingRestart(t *testing.T) {
	t.Helper()
	for i, old := range c.replicas {
		c.replicas[i] = c.startReplica(t)
		c.balancer.remove(old.address)
		old.Stop(t, syscall.SIGTERM)
	}
}

// register applies the shipped APIService. An ExternalName Service for the
// balancer replaces the shipped Service, whose cluster IP leads nowhere here.
func (c *cluster) register() {
	t := c.t
	c.admin.Run(t, "create", "service", "externalname", "crowsnest-example", "--namespace=crowsnest-example", "--external-name=127.0.0.1")
	patch := fmt.Sprintf(`{"spec":{"caBundle":%q,"service":{"port":%d}}}`, base64.StdEncoding.EncodeToString(c.serving.pem), c.balancer.port())
	apiService := c.admin.Run(t, "patch", "--local", "-f", filepath.Join(manifests, "4-apiservice.yaml"), "--type=merge", "-p", patch, "-o", "yaml")
	c.admin.Run(t, "apply", "-f", program.WriteFile(t, apiService))
	c.admin.Run(t, "wait", "--for=condition=Available", "apiservice/v1alpha1.fleet.example.com", "--timeout=1m")

	// The kube-apiserver fetches discovery and OpenAPI in the background, and after a failure waits for a minute.
	program.Eventually(t, func() error {
		return wantStatus(c.admin.Config(), "/openapi/v3/apis/fleet.example.com/v1alpha1", http.StatusOK)
	})
	testenv.Eventually(t, func() error {
		_, err := c.admin.Try("get", "ships")
		return err
	})
}

// direct configures a client that bypasses the kube-apiserver. With no token it is anonymous.
func (c *cluster) direct(r *replica, token string) *rest.Config {
	return &rest.Config{Host: "https://" + r.address, BearerToken: token, TLSClientConfig: rest.TLSClientConfig{CAData: c.serving.pem}}
}

func wantStatus(config *rest.Config, path string, want int) error {
	response, body, err := get(config, path)
	if err == nil && response.StatusCode != want {
		err = fmt.Errorf("GET %s: got %d, want %d: %s", path, response.StatusCode, want, body)
	}
	return err
}

func get(config *rest.Config, path string) (*http.Response, string, error) {
	config.Timeout = testenv.Timeout
	client, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, "", err
	}
	response, err := client.Get(config.Host + path)
	if err != nil {
		return nil, "", err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	return response, string(body), err
}

func portOf(t *testing.T, address string) string {
	t.Helper()
	_, port, err := net.SplitHostPort(address)
	expect.NoError(t, err)
	return port
}
