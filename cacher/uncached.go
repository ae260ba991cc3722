package cacher

import (
	"context"
	"sync"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/internal/clients"
	"github.com/crowsnest/crowsnest/internal/quota"
	"github.com/crowsnest/crowsnest/internal/telemetry"
)

// uncached is a resource without a cache. Its watches are limited like a cache's, as each is a
// stream on etcd, and where etcd limits those, a part of a connection.
type uncached struct {
	*etcd3.Store
	refusals *clients.RefusalLog
	metrics  *telemetry.Resource

	mu     sync.Mutex // guards places
	places *quota.Quota
}

func newUncached(c *Cacher, name schema.GroupResource, etcd *etcd3.Store) *uncached {
	return &uncached{
		Store: etcd, refusals: c.refusals, metrics: telemetry.AcquireUncached(name),
		places: quota.New(c.settings.MaxWatchers, name.String(), "watchers"),
	}
}

func (u *uncached) close() {
	u.Close()
	u.metrics.Release()
}

// Watch implements storage.Interface.
func (u *uncached) Watch(ctx context.Context, key string, opts storage.ListOptions) (watch.Interface, error) {
	client := quota.ClientOf(ctx)
	u.mu.Lock()
	err := u.places.Take(client)
	u.mu.Unlock()
	if err != nil {
		u.metrics.Refused("watchers")
		u.refusals.Note(ctx, u.metrics.String(), err)
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	context.AfterFunc(ctx, func() {
		u.mu.Lock()
		defer u.mu.Unlock()
		u.places.Return(client)
	})
	w, err := u.Store.Watch(ctx, key, opts)
	if err != nil {
		cancel()
		return nil, err
	}
	return cancelOnStop{Interface: w, cancel: cancel}, nil
}

type cancelOnStop struct {
	watch.Interface
	cancel context.CancelFunc
}

func (w cancelOnStop) Stop() { w.cancel() }
