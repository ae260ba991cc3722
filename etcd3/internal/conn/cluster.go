// Package conn holds the connections to etcd, and all that the stores on one cluster have in common.
//
// A cluster has two clients: one for requests, and one for the streams that would otherwise queue in
// front of them. Where etcd limits the streams on a connection, each client opens as many connections as
// it takes (lanes.go). No wait for etcd outlasts the pool's timeout (errors.go). What differs between
// releases of etcd and kine is one value, the [Dialect].
package conn

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"
	"unsafe"

	"go.etcd.io/etcd/client/v3/kubernetes"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/schedule"
	"github.com/crowsnest/crowsnest/internal/settings"
	"github.com/crowsnest/crowsnest/internal/worker"
)

// Cluster is what the stores on one etcd cluster have in common. It owns all background work on it.
type Cluster struct {
	// Fills and watches have a client of their own, so that requests do not queue behind them.
	Requests, Streams Client
	Scheduler         *schedule.Scheduler
	Timeout           time.Duration

	revisions *revisionReader
	dialect   *dialectState
	compactor *compactor

	stop context.CancelFunc
	wg   sync.WaitGroup
}

func (p *Pool) connect(transport storagebackend.TransportConfig) (_ *Cluster, err error) {
	c, limit := &Cluster{Timeout: cmp.Or(p.Timeout, settings.DefaultStoreTimeout)}, &streamLimit{}
	if c.Requests, err = dial(transport, c.Timeout, limit); err != nil {
		return nil, err
	}
	if c.Streams, err = dial(transport, c.Timeout, limit); err != nil {
		c.Requests.close()
		return nil, err
	}
	if p.OnConnect != nil {
		p.OnConnect(c.Requests.Client)
		p.OnConnect(c.Streams.Client)
	}
	c.dialect = newDialectState()
	c.revisions = newRevisionReader(c.Requests.KV, c.dialect)
	c.compactor = &compactor{cluster: c, changed: worker.NewSignal()}
	c.Scheduler = schedule.New("etcd", cmp.Or(p.Heartbeat, settings.DefaultHeartbeat), c.CompactRevision)

	logger := klog.Background().WithName("crowsnest").WithValues("etcd", transport.ServerList)
	ctx, stop := context.WithCancel(klog.NewContext(context.Background(), logger))
	c.stop = stop
	c.wg.Go(func() { c.dialect.checkVersions(ctx, c.Requests.Endpoints(), c.Requests.Status) })
	c.wg.Go(func() { c.compactor.run(ctx) })
	c.wg.Go(func() { c.Scheduler.Run(ctx) })
	return c, nil
}

func (c *Cluster) close() {
	c.stop()
	c.wg.Wait()
	c.Streams.close()
	c.Requests.close()
}

// Dialect returns what is known by now.
func (c *Cluster) Dialect() Dialect { return c.dialect.get() }

// VersionKnown is closed once the dialect says whether progress can be requested.
func (c *Cluster) VersionKnown() <-chan struct{} { return c.dialect.versionKnown }

// Timeline returns the one that revisions read from now on belong to.
func (c *Cluster) Timeline() *Timeline { return c.revisions.timeline() }

// CurrentRevision returns a revision that etcd had at some moment during the call. Any key that the
// caller may read does for asking.
func (c *Cluster) CurrentRevision(ctx context.Context, key string) (int64, error) {
	return c.revisions.current(ctx, key)
}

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
