package cacher

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"testing"
	"testing/synctest"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/internal/upkeep"
	"github.com/crowsnest/crowsnest/watchcache"
)

// rig is what a session's parts share: a real cache, on a fake clock and without an etcd.
type rig struct {
	t       *testing.T
	ctx     context.Context
	cache   *watchcache.Cache
	metrics *telemetry.Resource
}

var errFault = errors.New("a fault")

// withRig runs a subtest on a cache that was filled with the records at a revision.
func withRig(t *testing.T, name string, filledAt int64, records []etcd3.Record, test func(*testing.T, rig)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			resource := schema.GroupResource{Resource: "things"}
			r := rig{t: t, ctx: t.Context(), metrics: telemetry.Acquire(resource), cache: watchcache.New(watchcache.Config{
				Resource: resource, Prefix: "/things/",
				NewFunc:          func() runtime.Object { return &metav1.PartialObjectMetadata{} },
				GetAttrs:         storage.DefaultClusterScopedAttr,
				ReadError:        func(iter.Seq2[string, error]) error { return nil },
				Budget:           watchcache.NewBudget(1<<20, time.Second),
				HistoryWindow:    time.Hour,
				HistoryMaxEvents: 1000,
				BookmarkInterval: time.Minute,
				MaxWatchers:      1,
			})}
			defer r.metrics.Release()
			defer r.cache.Close(nil)
			r.cache.Load(r.entries(records))
			r.cache.Start(filledAt)
			test(t, r)
		})
	})
}

func (r rig) entries(records []etcd3.Record) []*watchcache.Entry {
	entries, err := (&decoder{decode: decodeThing, cache: r.cache}).once(r.ctx, records)
	expect.NoError(r.t, err)
	return entries
}

func decodeThing(_ context.Context, r etcd3.Record) (runtime.Object, error) {
	return &metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{Name: r.Key}}, nil
}

// things returns n records in key order, created at revisions from first on.
func things(n int, first int64) []etcd3.Record {
	records := make([]etcd3.Record, n)
	for i := range records {
		records[i] = etcd3.Record{Key: fmt.Sprintf("/things/%03d", i), Revision: first + int64(i), Created: true}
	}
	return records
}

func unlimited(_ context.Context, _ upkeep.Urgency, scan func() error) error { return scan() }
