// Package cluster plays the kubelets, proxies and controllers of a running cluster to a kube-apiserver.
// They are client-go's clients with its defaults, and every event that they get is checked.
package cluster

import (
	"context"
	"fmt"
	"net"
	"strings"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/runtime"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/crowsnest/crowsnest/bench/internal/dataset"
	"github.com/crowsnest/crowsnest/integration/localkube"
)

const (
	// Each node watches configMapsPerNode of the configMaps. Each Service has one EndpointSlice.
	configMaps, configMapsPerNode = 200, 10
	services                      = 20
	controllers                   = 8

	// namespace holds all but the Pods and Leases.
	namespace      = "shared"
	inNamespace    = "/api/v1/namespaces/" + namespace
	slicesPath     = "/apis/discovery.k8s.io/v1/endpointslices"
	ownSlicesPath  = "/apis/discovery.k8s.io/v1/namespaces/" + namespace + "/endpointslices"
	leasesPath     = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
	nodesPath      = "/api/v1/nodes"
	podsPath       = "/api/v1/pods"
	proxyUser      = "system:kube-proxy"
	nodeUserPrefix = "system:node:"
)

// Flags are those that the server needs.
var Flags = []string{"--authorization-mode=Node,RBAC", "--enable-admission-plugins=NodeRestriction"}

// Nodes returns how many the Pods run on.
func Nodes(pods int) int { return dataset.Node(pods-1) + 1 }

// Users returns those that the server must know, with their groups.
func Users(pods int) map[string][]string {
	users := map[string][]string{proxyUser: nil}
	for node := range Nodes(pods) {
		users[nodeUserPrefix+dataset.NodeName(node)] = []string{"system:nodes"}
	}
	return users
}

// Cluster is the clients of one server. Close it.
type Cluster struct {
	server *localkube.Server
	// pods has the URL path of each Pod, by its index in the dataset.
	pods     []string
	admin    rest.Interface
	kubelets []rest.Interface
	watches  watches
}

// New returns clients that have not connected yet.
func New(server *localkube.Server, pods []string) (c *Cluster, err error) {
	c = &Cluster{server: server, pods: pods, kubelets: make([]rest.Interface, Nodes(len(pods)))}
	c.admin, err = c.connect(server.Token)
	for node := 0; err == nil && node < len(c.kubelets); node++ {
		c.kubelets[node], err = c.connect(server.TokenOf(nodeUserPrefix + dataset.NodeName(node)))
	}
	return c, err
}

// connect returns a client with a connection of its own.
func (c *Cluster) connect(token string) (rest.Interface, error) {
	config := c.server.RESTConfig()
	config.BearerToken, config.ContentType, config.WarningHandler = token, runtime.ContentTypeProtobuf, rest.NoWarnings{}
	config.Dial = new(net.Dialer).DialContext // Without it, equal configurations share a transport.
	client, err := corev1client.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	return client.RESTClient(), nil
}

// Close ends the watches.
func (c *Cluster) Close() { c.watches.close() }

func (c *Cluster) namespaceOf(pod int) string { return strings.Split(c.pods[pod], "/")[4] }

func configMapName(i int) string { return fmt.Sprint("settings-", i%configMaps) }
func serviceName(i int) string   { return fmt.Sprint("service-", i%services) }

// each calls f(0) to f(n-1), many at a time, since stock keeps each watch-list waiting for 100 ms.
func each(ctx context.Context, n int, f func(ctx context.Context, i int) error) error {
	var group errgroup.Group
	group.SetLimit(48)
	for i := range n {
		group.Go(func() error { return f(ctx, i) })
	}
	return group.Wait()
}
