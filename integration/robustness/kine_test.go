package robustness

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"k8s.io/apiserver/pkg/storage/testing/correctness"

	"github.com/crowsnest/crowsnest/integration/testenv"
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
