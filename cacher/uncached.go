package cacher

import (
	"context"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/internal/clients"
	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/quota"
	"github.com/crowsnest/crowsnest/internal/share"
)

// uncached is a resource without a cache. Its watches are limited like a cache's, as each is a
// stream on etcd, and where etcd limits those, a part of a connection.
type uncached struct {
	feed.Source
	*lister
	refusals *clients.RefusalLog
	places   *quota.Quota
	count    *lastCount
}

// Stats implements storage.Interface.
func (u *uncached) Stats(ctx context.Context) (storage.Stats, error) {
	stats, err := u.Source.Stats(ctx)
	if err == nil {
		u.count.set(stats.ObjectCount)
	}
	return stats, err
}

// countObjects asks the store in the cheapest way that it has.
func (u *uncached) countObjects(ctx context.Context) (int64, error) {
	if store, ok := u.Source.(*etcd3.Store); ok {
		return store.Count(ctx)
	}
	stats, err := u.Source.Stats(ctx)
	return stats.ObjectCount, err
}

// GetList implements storage.Interface.
func (u *uncached) GetList(ctx context.Context, key string, opts storage.ListOptions, list runtime.Object) error {
	if isBatch, err := u.shared.FillBatch(ctx, list); isBatch {
		return err
	}
	return u.listFromStore(ctx, key, opts, list)
}

// Watch implements storage.Interface.
func (u *uncached) Watch(ctx context.Context, key string, opts storage.ListOptions) (watch.Interface, error) {
	if err := share.Unwind(ctx); err != nil {
		return nil, err
	}
	client := quota.ClientOf(ctx)
	if err := u.places.Take(client); err != nil {
		u.metrics.Refused("watchers")
		u.refusals.Note(ctx, u.metrics.String(), err)
		return nil, err
	}
	share.TakeGzip(ctx, opts)
	ctx, cancel := context.WithCancel(ctx)
	context.AfterFunc(ctx, func() { u.places.Return(client) })
	w, err := u.Source.Watch(ctx, key, opts)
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

func (w cancelOnStop) Stop() {
	w.Interface.Stop()
	w.cancel()
}
