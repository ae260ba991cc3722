//go:build kube

package kube

import (
	"math/rand/v2"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// TestRollUnderLoad replaces stock with Crowsnest and that with stock, as a rolling update does: the
// new server takes requests beside the old one, which then stops. Clients are at work throughout.
func TestRollUnderLoad(t *testing.T) {
	t.Parallel()
	etcd := testenv.StartEtcd(t)
	start := func(storage storage) *server {
		s := newServer(t, storage, etcd).start(t)
		expect.NoError(t, s.Define(patience(t), beacon))
		return s
	}
	old := start(stock)
	servers := &balancer{}
	servers.set(old)
	client := dynamic.NewForConfigOrDie(&rest.Config{Host: old.URL, Transport: servers, QPS: -1})
	loads := []*load{startLoad(t, client, corev1.SchemeGroupVersion.WithKind("ConfigMap")), startLoad(t, client, beacon)}
	work := func() {
		for _, l := range loads {
			l.awaitProgress(t)
		}
	}

	work()
	for _, storage := range []storage{crowsnest, stock} {
		next := start(storage)
		servers.set(old, next)
		work()
		servers.set(next)
		old.stop(t)
		work()
		old = next
	}
	for _, l := range loads {
		l.finish(t)
	}
}

// balancer sends each request to any of the servers.
type balancer struct{ servers atomic.Pointer[[]*server] }

func (b *balancer) set(servers ...*server) { b.servers.Store(&servers) }

func (b *balancer) RoundTrip(request *http.Request) (*http.Response, error) {
	servers := *b.servers.Load()
	s := servers[rand.IntN(len(servers))]
	request = request.Clone(request.Context())
	request.URL.Host, request.Host = strings.TrimPrefix(s.URL, "https://"), ""
	return s.Client.Transport.RoundTrip(request)
}
