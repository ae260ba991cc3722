package conformance

import (
	"context"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	utilversion "k8s.io/apimachinery/pkg/util/version"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/server/egressselector"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// exercise uses both of a store's connections: that for requests and that for streams.
func exercise(t *testing.T, store *testenv.Store) {
	t.Helper()
	stream := store.MustWatch(t, testenv.From(testenv.Revision(store.MustList(t, testenv.Query{}))))
	stream.Expect(t, watch.Added, store.MustCreate(t, testenv.Pod("ns/exercise")))
}

func awaitCompaction(t *testing.T, store storage.Interface, revision int64) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if got := store.CompactRevision(); got < revision {
			return fmt.Errorf("the store knows of compaction up to revision %d, want %d", got, revision)
		}
		return nil
	})
}

func TestLeasesAreReused(t *testing.T) {
	onBothLayers(t, func(t *testing.T, l layer) {
		const hour, objectsPerLease = 3600, 10
		etcd := testenv.StartEtcd(t)
		pods := testenv.Pods(etcd.Transport())
		pods.Config.LeaseManagerConfig.MaxObjectCount = objectsPerLease
		store := l.open(t, pods)
		leaseOf := func(id string) clientv3.LeaseID {
			resp, err := etcd.Client.Get(t.Context(), pods.EtcdKey(id))
			expect.NoError(t, err)
			return clientv3.LeaseID(resp.Kvs[0].Lease)
		}
		create := func(pod *example.Pod, ttl int64) clientv3.LeaseID {
			expect.NoError(t, store.Create(t.Context(), store.Key(testenv.ID(pod)), pod, nil, uint64(ttl)))
			lease, err := etcd.Client.TimeToLive(t.Context(), leaseOf(testenv.ID(pod)))
			expect.NoError(t, err)
			if longest := ttl + pods.Config.LeaseManagerConfig.ReuseDurationSeconds; lease.GrantedTTL < ttl || lease.GrantedTTL > longest {
				t.Errorf("an object with a TTL of %d s has a lease of %d s", ttl, lease.GrantedTTL)
			}
			return lease.ID
		}

		var leases []clientv3.LeaseID
		for _, pod := range testenv.ManyPods("ns", 2*objectsPerLease+1, 0) {
			leases = append(leases, create(pod, hour))
		}
		expect.Equal(t, "leases for two full sets of objects and one more", len(slices.Compact(leases)), 3)
		create(testenv.Pod("ns/shorter"), hour/2)
		create(testenv.Pod("ns/longer"), 2*hour)
		store.MustUpdate(t, "ns/longer", testenv.Touch)
		expect.Equal(t, "lease after an update without a TTL", leaseOf("ns/longer"), clientv3.NoLease)
	})
}

// awaitCompactor writes a revision, and waits until etcd has compacted it and the stores know.
func awaitCompactor(t *testing.T, etcd *testenv.Etcd, stores ...storage.Interface) {
	t.Helper()
	revision := etcd.WriteElsewhere(1)
	testenv.Eventually(t, func() error {
		if _, err := etcd.Client.Get(t.Context(), "elsewhere", clientv3.WithRev(revision)); err != rpctypes.ErrCompacted {
			return fmt.Errorf("revision %d is not compacted: %v", revision, err)
		}
		return nil
	})
	for _, store := range stores {
		awaitCompaction(t, store, revision)
	}
}

func TestCompactsBesideStock(t *testing.T) {
	onBothLayers(t, func(t *testing.T, l layer) {
		etcd := testenv.StartEtcd(t)
		// A watch from an earlier revision would have to catch up, and a compaction could end it first.
		announcements := etcd.Client.Watch(t.Context(), testenv.CompactKey, clientv3.WithRev(etcd.Revision()+1))
		pods := testenv.Pods(etcd.Transport())
		pods.Config.CompactionInterval = 100 * time.Millisecond

		ours := l.open(t, pods)
		awaitCompactor(t, etcd, ours)
		stock := testenv.OpenStockUncached(t, pods)
		awaitCompactor(t, etcd, ours, stock)
		ours.Destroy()
		// A server whose own turn never comes still follows the others.
		seldom := *pods
		seldom.Config.CompactionInterval = time.Hour
		bystander := l.open(t, &seldom)
		awaitCompactor(t, etcd, bystander, stock)
		stock.Destroy()
		awaitCompactor(t, etcd, bystander, l.open(t, pods))

		// A turn compacts only what its server had seen a turn earlier, which leaves clients an interval.
		var previous int64
		for last := bystander.CompactRevision(); previous < last; {
			resp, open := <-announcements
			if !open || resp.Err() != nil {
				t.Fatalf("lost the announcements: %v", resp.Err())
			}
			for _, event := range resp.Events {
				announced, err := strconv.ParseInt(string(event.Kv.Value), 10, 64)
				expect.NoError(t, err)
				if announced >= event.Kv.ModRevision || announced < previous {
					t.Fatalf("revision %d announces %d, after %d was announced", event.Kv.ModRevision, announced, previous)
				}
				previous = announced
			}
		}
	})
}

func TestCompactionSurvivesLosingItsKey(t *testing.T) {
	t.Parallel()
	etcd := testenv.StartEtcd(t)
	pods := testenv.Pods(etcd.Transport())
	pods.Config.CompactionInterval = 50 * time.Millisecond
	store := crowsnest.OpenUncached(t, pods, nil)
	awaitCompactor(t, etcd, store)
	_, err := etcd.Client.Delete(t.Context(), "compact_rev_key")
	expect.NoError(t, err)
	awaitCompactor(t, etcd, store)
}

func TestEgressDialerIsUsed(t *testing.T) {
	onBothLayers(t, func(t *testing.T, l layer) {
		etcd := testenv.StartEtcd(t)
		// Nothing listens at the configured address, so only the dialer can lead to etcd.
		configured := testenv.ReserveAddress(t)
		transport := testenv.TransportTo("http://" + configured)
		transport.EgressLookup = func(network egressselector.NetworkContext) (utilnet.DialFunc, error) {
			expect.Equal(t, "egress selection", network, egressselector.Etcd.AsNetworkContext())
			return func(ctx context.Context, network, address string) (net.Conn, error) {
				expect.Equal(t, "dialed address", address, configured)
				return new(net.Dialer).DialContext(ctx, network, strings.TrimPrefix(etcd.Endpoints()[0], "http://"))
			}, nil
		}
		exercise(t, l.open(t, testenv.Pods(transport)))
	})
}

func TestEtcdRequestsAreTraced(t *testing.T) {
	onBothLayers(t, func(t *testing.T, l layer) {
		spans := tracetest.NewSpanRecorder()
		provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
		transport := testenv.StartEtcd(t).Transport()
		transport.TracerProvider = provider
		store := l.open(t, testenv.Pods(transport))

		ctx, request := provider.Tracer("test").Start(t.Context(), "request")
		_, err := store.CreatePod(ctx, testenv.Pod("ns/a"))
		expect.NoError(t, err)
		request.End()
		var names []string
		for _, span := range spans.Ended() {
			if span.SpanContext().TraceID() == request.SpanContext().TraceID() {
				names = append(names, span.Name())
			}
		}
		if !slices.Contains(names, "etcdserverpb.KV/Txn") {
			t.Errorf("the request's trace has no span for etcd's transaction: %q", names)
		}
	})
}

func TestMutualTLS(t *testing.T) {
	onBothLayers(t, func(t *testing.T, l layer) {
		etcd := testenv.StartEtcd(t, testenv.WithMutualTLS())
		store := l.open(t, testenv.Pods(etcd.Transport()))
		exercise(t, store)
		etcd.ExpectCurrent(t, store)
	})
}

func TestMissingCertificateIsNamed(t *testing.T) {
	t.Parallel()
	transport := testenv.StartEtcd(t, testenv.WithMutualTLS()).Transport()
	transport.CertFile = filepath.Join(t.TempDir(), "missing.crt")
	_, err := testenv.Pods(transport).Open(t, cacher.Decorator())
	if err == nil || !strings.Contains(err.Error(), transport.CertFile) {
		t.Errorf("got %v, want an error that names %s", err, transport.CertFile)
	}
}

// etcdStreams reports whether the etcd under test has RangeStream.
func etcdStreams(t *testing.T) bool {
	return testenv.OnKine() || testenv.EtcdVersion(t).AtLeast(utilversion.MajorMinor(3, 7))
}

func TestFillIsStreamedWhereEtcdCan(t *testing.T) {
	t.Parallel()
	etcd, proxy, pods := startProxied(t)
	etcd.Seed(pods, testenv.ManyPods("ns", 2000, 2<<10))
	etcd.ExpectCurrent(t, crowsnest.Open(t, pods))
	counts := proxy.Counts()
	if etcdStreams(t) != (counts.Scans == 1) || counts.StreamedScans != 1 {
		t.Errorf("etcd %v: the fill took %d scans, %d of them RangeStream calls", testenv.EtcdVersion(t), counts.Scans, counts.StreamedScans)
	}
}

func TestFillByPagesShowsOneRevision(t *testing.T) {
	t.Parallel()
	etcd, proxy, pods := startProxied(t)
	proxy.DisableRangeStream()
	etcd.Seed(pods, testenv.ManyPods("ns", 3000, 4<<10))
	writer := testenv.OpenStockUncached(t, testenv.Pods(etcd.Transport()))
	stop := churn(t, 1, writer)
	store := crowsnest.Open(t, pods)
	list := store.MustList(t, testenv.Query{RV: "0"})
	stop()

	expect.NoError(t, testenv.StateOf(list).Equal(etcd.State(pods, testenv.Revision(list))))
	etcd.ExpectCurrent(t, store)
	if counts := proxy.Counts(); counts.Scans < 2 || counts.StreamedScans > 0 {
		t.Errorf("12 MB were not read in pages: %+v", counts)
	}
}

func TestFeedResumesAfterCut(t *testing.T) {
	t.Parallel()
	etcd, proxy, pods := startProxied(t)
	store := crowsnest.Open(t, pods)
	stream := store.MustWatch(t, testenv.From(etcd.Revision()))
	stream.Expect(t, watch.Added, store.MustCreate(t, testenv.Pod("ns/a")))
	scans := proxy.Counts().Scans

	for i := range 3 {
		release := proxy.HoldWatches()
		lost := store.MustCreate(t, testenv.Pod(fmt.Sprint("ns/lost-", i)))
		if proxy.CutWatches() == 0 {
			t.Fatal("there was no stream to cut")
		}
		missed := store.MustUpdate(t, "ns/a", testenv.Touch)
		release()
		stream.Expect(t, watch.Added, lost)
		stream.Expect(t, watch.Modified, missed)
	}
	expect.Equal(t, "scans of etcd", proxy.Counts().Scans, scans)
	etcd.ExpectCurrent(t, store)
}
