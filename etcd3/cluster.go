package etcd3

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/settings"
	"github.com/crowsnest/crowsnest/internal/upkeep"
)

// cluster is what the stores on one etcd cluster have in common. It owns all background work on it.
type cluster struct {
	// Fills and watches have a client of their own, so that requests do not queue behind them.
	requests, streams client
	timeout           time.Duration

	revisions *revisionReader
	versions  *versionCheck
	compactor *compactor
	upkeep    *upkeep.Scheduler
	// retryStreamAt is when to try RangeStream again after etcd refused it, in Unix nanoseconds.
	retryStreamAt atomic.Int64

	stop context.CancelFunc
	wg   sync.WaitGroup
}

func (p *Pool) connect(transport storagebackend.TransportConfig) (_ *cluster, err error) {
	c, limit := &cluster{timeout: cmp.Or(p.Timeout, settings.DefaultEtcdTimeout)}, &streamLimit{}
	if c.requests, err = dial(transport, c.timeout, limit); err != nil {
		return nil, err
	}
	if c.streams, err = dial(transport, c.timeout, limit); err != nil {
		c.requests.close()
		return nil, err
	}
	if p.OnConnect != nil {
		p.OnConnect(c.requests.Client)
		p.OnConnect(c.streams.Client)
	}
	c.revisions = newRevisionReader(c.requests.KV)
	c.versions = newVersionCheck()
	c.compactor = newCompactor(c)
	c.upkeep = upkeep.NewScheduler(cmp.Or(p.Heartbeat, settings.DefaultHeartbeat), c.compactor.announced.Load)

	logger := klog.Background().WithName("crowsnest").WithValues("etcd", transport.ServerList)
	ctx, stop := context.WithCancel(klog.NewContext(context.Background(), logger))
	c.stop = stop
	c.wg.Go(func() { c.versions.run(ctx, c.requests.Endpoints(), c.requests.Status) })
	c.wg.Go(func() { c.compactor.run(ctx) })
	c.wg.Go(func() { c.upkeep.Run(ctx) })
	return c, nil
}

func (c *cluster) close() {
	c.stop()
	c.wg.Wait()
	c.streams.close()
	c.requests.close()
}
