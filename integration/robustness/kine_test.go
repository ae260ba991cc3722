package robustness

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
	"k8s.io/apiserver/pkg/storage/testing/correctness"
	"k8s.io/client-go/tools/cache"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
)

// Stock passes on what kine gets wrong. This file keeps those faults from it, so that a failure is Crowsnest's.

func (p profile) usesStockStore() bool { return p.stock || p.backend }

func (p profile) shieldFromKine(proxy *testenv.Proxy) {
	if !testenv.OnKine() || !p.usesStockStore() {
		return
	}
	// The stock store trusts the revision of a stream with a limit, which kine reads after the keys.
	proxy.DisableRangeStream()
	if p.stock {
		proxy.FilterWatches(dropLateProgress())
	}
}

// overStockStore is crowsnest.OverStock, but on kine its deletions start from a read.
func overStockStore() cacher.Option {
	if !testenv.OnKine() {
		return crowsnest.OverStock
	}
	return cacher.WithBackend(func(config *storagebackend.ConfigForResource, prefix string, _ generic.CacheKeyFunc, reverseKey storage.ReverseKeyFunc,
		newFunc, newList func() runtime.Object, _ storage.AttrFunc, _ storage.IndexerFuncs, _ *cache.Indexers,
	) (storage.Interface, factory.DestroyFunc, error) {
		store, destroy, err := generic.NewRawStorage(config, newFunc, newList, reverseKey, prefix)
		return readsBeforeDeleting{store}, destroy, err
	})
}

// readsBeforeDeleting drops the suggestion, as kine reports success for a key whose deletion it has compacted.
type readsBeforeDeleting struct{ storage.Interface }

func (s readsBeforeDeleting) Delete(ctx context.Context, key string, out runtime.Object, preconditions *storage.Preconditions,
	validate storage.ValidateObjectFunc, _ runtime.Object, opts storage.DeleteOptions,
) error {
	return s.Interface.Delete(ctx, key, out, preconditions, validate, nil, opts)
}

// dropLateProgress drops a notification that later events have overtaken, as the stock cacher goes back to its revision.
func dropLateProgress() testenv.WatchFilter {
	reached := map[string]int64{}
	return func(key string, response *pb.WatchResponse) []*pb.WatchResponse {
		revision := response.GetHeader().GetRevision()
		switch {
		case testenv.IsProgress(response) && revision < reached[key]:
			return nil
		case !response.Created && !response.Canceled:
			reached[key] = max(reached[key], revision)
		}
		return []*pb.WatchResponse{response}
	}
}

// avoidsCompaction reports whether a request must not overlap with one. Between two of kine's queries, a compaction
// can make the stock store refuse a creation or fail a page. And any store repeats a deletion that is both
// made and compacted while its own is under way, which the 1,000 revisions that kine keeps by default prevent.
func (p profile) avoidsCompaction(op correctness.OpType) bool {
	return testenv.OnKine() && (p.usesStockStore() || op == correctness.OpDelete)
}
