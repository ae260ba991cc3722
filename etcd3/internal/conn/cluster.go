// Package conn holds the connections to etcd, and all that the stores on one cluster have in common.
//
// A cluster has two clients: one for requests, and one for the streams that would otherwise queue in
// front of them. Where etcd limits the streams on a connection, each client opens as many connections as
// it takes (streams.go). No wait for etcd outlasts the pool's timeout (errors.go). What differs between
// releases of etcd and kine is one value, the [Dialect].
package conn

import (
	"cmp"
	"context"
	"sync"
	"time"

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
	c, limit := &Cluster{Timeout: cmp.Or(p.Timeout, settings.DefaultStoreTimeout), dialect: newDialectState()}, &streamLimit{}
	if c.Requests, err = dial(transport, c.Timeout, limit, c.dialect); err != nil {
		return nil, err
	}
	if c.Streams, err = dial(transport, c.Timeout, limit, c.dialect); err != nil {
		c.Requests.close()
		return nil, err
	}
	if p.OnConnect != nil {
		p.OnConnect(c.Requests.Client)
		p.OnConnect(c.Streams.Client)
	}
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
