package conformance

import (
	"errors"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/feature"
	"k8s.io/apiserver/pkg/util/flowcontrol"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// Priority and fairness holds a watch's seats until storage says that the watch has started.
func TestWatchesReleaseTheirSeats(t *testing.T) {
	onBothLayers(t, func(t *testing.T, l layer) {
		etcd := testenv.StartEtcd(t)
		pods := testenv.Pods(etcd.Transport())
		store := l.open(t, pods)
		before := etcd.Revision()
		last := etcd.Seed(pods, testenv.ManyPods("ns", 500, 0))
		for _, q := range []testenv.Query{
			{}, {RV: "0"}, {InitialEvents: new(false)}, testenv.From(before), testenv.From(last),
			testenv.Query{}.WatchList(), testenv.Query{Namespace: "empty"}.WatchList(),
		} {
			signal := make(seatRelease, 1)
			stream, err := store.WatchPods(flowcontrol.WithInitializationSignal(t.Context(), signal), q)
			expect.NoError(t, err)
			for released, timeout := false, time.After(testenv.Timeout); !released; {
				select {
				case <-signal:
					released = true
				case _, open := <-stream.ResultChan():
					if !open {
						t.Fatalf("%+v ended", q)
					}
				case <-timeout:
					t.Fatalf("%+v still holds its seats", q)
				}
			}
			stream.Stop()
		}
	})
}

type seatRelease chan struct{}

func (s seatRelease) Wait() { <-s }

func (s seatRelease) Signal() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Consistent lists are priced as reads of etcd until a process-wide checker has seen an etcd that
// answers progress requests. The test replaces that checker, so it is not parallel.
func TestListsArePricedAsCached(t *testing.T) {
	original := feature.DefaultFeatureSupportChecker
	t.Cleanup(func() { feature.DefaultFeatureSupportChecker = original })
	checker := feature.NewDefaultFeatureSupportChecker()
	feature.DefaultFeatureSupportChecker = checker

	crowsnest.Open(t, testenv.Pods(testenv.StartEtcd(t).Transport()))
	testenv.Eventually(t, func() error {
		if !checker.Supports(storage.RequestWatchProgress) {
			return errors.New("the checker has not heard of this etcd")
		}
		return nil
	})
}

// The price of a list is the number of objects times their stored size.
func TestStatsGiveCountAndStoredSize(t *testing.T) {
	t.Parallel()
	etcd, proxy, pods := startProxied(t)
	pods.Config.Transformer, pods.Config.CompressionRule = testenv.Encryption(t, "k1"), deflate
	writer := testenv.OpenStockUncached(t, pods)
	for _, pod := range testenv.ManyPods("ns", 10, 8<<10) {
		writer.MustCreate(t, pod)
	}
	stored, err := etcd.Client.Get(t.Context(), pods.EtcdKey("ns"), clientv3.WithPrefix())
	expect.NoError(t, err)
	var total int64
	for _, kv := range stored.Kvs {
		total += int64(len(kv.Value))
	}

	// The registry asks as soon as the store exists, and then not for a minute.
	release := proxy.HoldScans()
	store := crowsnest.NewReplica(t).Start(pods)
	defer time.AfterFunc(100*time.Millisecond, release).Stop()
	stats, err := store.Stats(t.Context())
	expect.NoError(t, err)
	expect.Equal(t, "stats", stats, storage.Stats{ObjectCount: stored.Count, EstimatedAverageObjectSizeBytes: total / stored.Count})
}
