package session

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/internal/schedule"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/watchcache"
)

// rig is what a session's parts share: a real cache, on a fake clock and without a store.
type rig struct {
	t       *testing.T
	ctx     context.Context
	cache   *watchcache.Cache
	metrics *telemetry.Resource
}

var errFault = errors.New("a fault")

// withRig runs a subtest on a cache that was filled with the records at a revision.
func withRig(t *testing.T, name string, filledAt int64, records []feed.Record, test func(*testing.T, rig)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			resource, budget := schema.GroupResource{Resource: "things"}, memory.NewBudget(1<<20)
			r := rig{t: t, ctx: t.Context(), metrics: telemetry.Acquire(resource, budget).Cached(nil)}
			r.cache = watchcache.New(watchcache.Config{
				ObjectConfig: watchcache.ObjectConfig{
					Resource: resource, NewFunc: func() runtime.Object { return &metav1.PartialObjectMetadata{} }, GetAttrs: storage.DefaultClusterScopedAttr,
				},
				WatchOptions: watchcache.WatchOptions{Prefix: "/things/", BookmarkInterval: time.Minute},
				History:      watchcache.HistoryLimits{Window: time.Hour, MaxEvents: 1000},
				Budget:       budget, EncodedIdle: time.Second, Metrics: r.metrics,
			})
			defer r.metrics.Release()
			defer r.cache.Close(nil)
			r.cache.Load(r.entries(records))
			r.cache.Start(filledAt)
			test(t, r)
		})
	})
}

func (r rig) entries(records []feed.Record) []*watchcache.Entry {
	entries, err := (&decoder{decode: decodeThing, cache: r.cache}).once(r.ctx, records)
	expect.NoError(r.t, err)
	return entries
}

func decodeThing(_ context.Context, r feed.Record) (runtime.Object, error) {
	return &metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{Name: r.Key}}, nil
}

// things returns n records in key order, created at revisions from first on.
func things(n int, first int64) []feed.Record {
	records := make([]feed.Record, n)
	for i := range records {
		records[i] = feed.Record{Key: fmt.Sprintf("/things/%03d", i), Revision: first + int64(i), Created: true}
	}
	return records
}

func unlimited(_ context.Context, _ schedule.Urgency, scan func() error) error { return scan() }

// archive is a feed.Archive of functions.
type archive struct {
	keys func(visit func([]feed.Record) error) error
	past func(ctx context.Context, after int64) ([]feed.Record, int64, error)
}

func (a archive) Keys(_ context.Context, _ int64, _ func(string, int64, int64) int64, visit func([]feed.Record) error) error {
	return a.keys(visit)
}

func (a archive) Past(ctx context.Context, after, _, _ int64) ([]feed.Record, int64, error) {
	return a.past(ctx, after)
}
