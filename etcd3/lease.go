package etcd3

import (
	"context"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	k8setcd "k8s.io/apiserver/pkg/storage/etcd3"
	"k8s.io/apiserver/pkg/storage/etcd3/metrics"
)

// leases lets objects written at about the same time with about the same TTL share a lease.
// An object never expires early, and late by at most 5% of its TTL or the configured reuse duration.
type leases struct {
	client clientv3.Lease
	config k8setcd.LeaseManagerConfig
	// lost is a lease that etcd no longer knows: it was revoked, or a restore removed it.
	lost atomic.Int64

	lock    chan struct{} // a lock that a context can give up on; guards the fields below
	id      clientv3.LeaseID
	expires time.Time
	objects int64
}

func newLeases(client clientv3.Lease, config k8setcd.LeaseManagerConfig) *leases {
	if config.MaxObjectCount <= 0 {
		config.MaxObjectCount = k8setcd.NewDefaultLeaseManagerConfig().MaxObjectCount
	}
	return &leases{client: client, config: config, lock: make(chan struct{}, 1)}
}

// forTTL returns the lease for an object that should live ttl seconds, or none for 0.
func (l *leases) forTTL(ctx context.Context, ttl uint64) (clientv3.LeaseID, error) {
	if ttl == 0 {
		return clientv3.NoLease, nil
	}
	select {
	case l.lock <- struct{}{}:
		defer func() { <-l.lock }()
	case <-ctx.Done():
		return clientv3.NoLease, ctx.Err()
	}
	now := time.Now()
	longest := int64(ttl) + max(0, min(l.config.ReuseDurationSeconds, int64(ttl)/20))
	left := l.expires.Sub(now).Seconds()
	fits := left >= float64(ttl) && left <= float64(longest)
	if !fits || l.objects >= l.config.MaxObjectCount || int64(l.id) == l.lost.Load() {
		grant, err := l.client.Grant(ctx, longest)
		if err != nil {
			return clientv3.NoLease, err
		}
		if l.objects > 0 {
			metrics.UpdateLeaseObjectCount(l.objects)
		}
		l.id, l.expires, l.objects = grant.ID, now.Add(time.Duration(longest)*time.Second), 0
	}
	l.objects++
	return l.id, nil
}
