package etcd3

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"go.etcd.io/etcd/client/v3/kubernetes"
	"k8s.io/apiserver/pkg/storage/storagebackend"
)

// Pool shares connections between the stores opened from it. The zero value is ready to use.
// A cluster's connections close with its last store.
type Pool struct {
	// OnConnect, if set, sees each client before its first use, so that it can be instrumented.
	OnConnect func(*kubernetes.Client)

	mu     sync.Mutex // guards shares, and the users of each
	shares map[string]*share
}

// share counts the stores on one cluster. Dialing happens outside the pool's lock, so an
// unreachable cluster holds up only its own stores.
type share struct {
	users   int
	connect func() (*cluster, error)
}

// acquire returns the cluster that transport leads to, and the function that gives it back.
func (p *Pool) acquire(transport storagebackend.TransportConfig) (*cluster, func(), error) {
	key := transportKey(transport)
	p.mu.Lock()
	s := p.shares[key]
	if s == nil {
		s = &share{connect: sync.OnceValues(func() (*cluster, error) { return connect(transport, p.OnConnect) })}
		if p.shares == nil {
			p.shares = map[string]*share{}
		}
		p.shares[key] = s
	}
	s.users++
	p.mu.Unlock()

	c, err := s.connect()
	release := func() {
		p.mu.Lock()
		s.users--
		last := s.users == 0
		if (last || c == nil) && p.shares[key] == s {
			delete(p.shares, key)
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

func transportKey(t storagebackend.TransportConfig) string {
	return fmt.Sprintf("%q %q %q %q %p %p",
		slices.Sorted(slices.Values(t.ServerList)), t.CertFile, t.KeyFile, t.TrustedCAFile, t.EgressLookup, t.TracerProvider)
}

// cluster is what the stores on one etcd cluster have in common.
type cluster struct {
	requests *kubernetes.Client
	streams  *kubernetes.Client

	revisions *revisionReader
	versions  *versionCheck
	compactor *compactor
	// retryStreamAt is when to try RangeStream again after etcd refused it, in Unix nanoseconds.
	retryStreamAt atomic.Int64

	stop context.CancelFunc
	wg   sync.WaitGroup
}

func connect(transport storagebackend.TransportConfig, onConnect func(*kubernetes.Client)) (*cluster, error) {
	requests, err := dial(transport)
	if err != nil {
		return nil, err
	}
	streams, err := dial(transport)
	if err != nil {
		_ = requests.Close()
		return nil, err
	}
	if onConnect != nil {
		onConnect(requests)
		onConnect(streams)
	}
	ctx, stop := context.WithCancel(context.Background())
	c := &cluster{requests: requests, streams: streams, stop: stop}
	c.revisions = newRevisionReader(requests.KV)
	c.versions = newVersionCheck(requests)
	c.compactor = newCompactor(c)
	c.wg.Go(func() { c.versions.run(ctx) })
	c.wg.Go(func() { c.compactor.observe(ctx) })
	c.wg.Go(func() { c.compactor.compact(ctx) })
	return c, nil
}

func (c *cluster) close() {
	c.stop()
	c.wg.Wait()
	_ = c.streams.Close()
	_ = c.requests.Close()
}
