package conn

import (
	"fmt"
	"slices"
	"sync"
	"time"
	"unsafe"

	"go.etcd.io/etcd/client/v3/kubernetes"
	"k8s.io/apiserver/pkg/storage/storagebackend"
)

// Pool shares connections between the stores opened from it. The zero value is ready to use.
// A cluster's connections close with its last store.
type Pool struct {
	// OnConnect, if set, sees each client before its first use, so that it can be instrumented.
	OnConnect func(*kubernetes.Client)
	// Timeout is the longest that etcd may owe an answer. Zero means a minute, which is also how
	// long an API server gives a request.
	Timeout time.Duration
	// Heartbeat is how often a cluster's revision is read on behalf of its caches. Zero means five seconds.
	Heartbeat time.Duration

	mu       sync.Mutex // guards clusters, and the users of each
	clusters map[transportKey]*pooled
}

// pooled counts the stores on one cluster. Dialing happens outside the pool's lock, so an
// unreachable cluster holds up only its own stores.
type pooled struct {
	users   int
	connect func() (*Cluster, error)
}

// Acquire returns the cluster that transport leads to, and the function that gives it back.
func (p *Pool) Acquire(transport storagebackend.TransportConfig) (*Cluster, func(), error) {
	key := keyOf(transport)
	p.mu.Lock()
	s := p.clusters[key]
	if s == nil {
		s = &pooled{connect: sync.OnceValues(func() (*Cluster, error) { return p.connect(transport) })}
		if p.clusters == nil {
			p.clusters = map[transportKey]*pooled{}
		}
		p.clusters[key] = s
	}
	s.users++
	p.mu.Unlock()

	c, err := s.connect()
	release := func() {
		p.mu.Lock()
		s.users--
		last := s.users == 0
		if (last || c == nil) && p.clusters[key] == s {
			delete(p.clusters, key)
		}
		p.mu.Unlock()
		if last && c != nil {
			c.close()
		}
	}
	if err != nil {
		release()
		return nil, nil, err
	}
	return c, release, nil
}

// transportKey is equal for two transports only if they lead to the same cluster in the same way.
type transportKey struct {
	settings string
	// egress is the lookup's closure. Its code pointer would be alike for all receivers of one method.
	egress unsafe.Pointer
}

func keyOf(t storagebackend.TransportConfig) transportKey {
	return transportKey{
		settings: fmt.Sprintf("%q %q %q %q %p", slices.Sorted(slices.Values(t.ServerList)), t.CertFile, t.KeyFile, t.TrustedCAFile, t.TracerProvider),
		egress:   *(*unsafe.Pointer)(unsafe.Pointer(&t.EgressLookup)),
	}
}
