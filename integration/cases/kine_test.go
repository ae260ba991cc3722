package cases

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// These hold on etcd too, but it takes kine to fail them; "make kine-test" runs them on a supported
// release and on an older one.

func TestKineResumesFromBeforeTheFill(t *testing.T) {
	const changes = 900
	for name, busy := range map[string]bool{"busy": true, "quiet": false} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			seen, last := s.etcd.Revision(), int64(0)
			for i := range changes {
				last = s.etcd.Seed(s.pods, []*example.Pod{testenv.Pod(fmt.Sprint("ns/pod-", i%30))})
			}
			// So only progress can tell a backfill that it has read everything.
			s.etcd.WriteElsewhere(1)
			if busy {
				defer testenv.Repeat(t, 0, func(ctx context.Context) error {
					_, err := s.etcd.Write(ctx, "elsewhere", "")
					return err
				})()
			}

			r := s.open(patient, crowsnest.Backfill)
			stream := r.MustWatch(t, testenv.From(seen))
			if testenv.OnOldKine(t) {
				stream.ExpectError(t, http.StatusGone)
			} else {
				expect.NoError(t, expectEveryRevision(stream, seen+1, last))
				stream.Expect(t, watch.Added, r.MustCreate(t, testenv.Pod("ns/live")))
			}
			expect.Equal(t, "log lines about a backfill that gave up", s.logged("history"), nil)
		})
	}
}

// An older kine answers for an absent key from a counter that concurrent writes leave behind.
func TestKineWritersAreTakenForARestore(t *testing.T) {
	const writers, writes = 8, 40
	s := newScene(t)
	r := s.open(quickHeartbeat)
	first := s.etcd.Revision() + 1
	stream := r.MustWatch(t, testenv.From(first-1))

	group, ctx := errgroup.WithContext(t.Context())
	group.Go(func() error { return expectEveryRevision(stream, first, first+writers*writes-1) })
	for writer := range writers {
		group.Go(func() error {
			namespace := fmt.Sprint("writer-", writer)
			for i, pod := range testenv.ManyPods(namespace, writes, 0) {
				if _, err := r.CreatePod(ctx, pod); err != nil {
					return err
				}
				list, err := r.ListPods(ctx, testenv.Query{Namespace: namespace})
				if err != nil && !apierrors.IsTooManyRequests(err) {
					return err
				}
				if err == nil && len(list.Items) != i+1 {
					return fmt.Errorf("%s has made %d objects, and a consistent list shows %d", namespace, i+1, len(list.Items))
				}
			}
			return nil
		})
	}
	expect.NoError(t, group.Wait())
	expect.Equal(t, "rebuilds", r.status().Rebuilds, 0)
}

// PostgreSQL refuses a NUL in text, and kine finds its stand-in for the compaction key only by name.
func TestKineSingleKeyWatchesHaveNoRangeEnd(t *testing.T) {
	s := newScene(t)
	s.pods.Config.CompactionInterval = time.Hour
	var watches atomic.Int32
	s.proxy.InterceptWatches(func(_ context.Context, request *pb.WatchCreateRequest) error {
		if watches.Add(1); len(request.RangeEnd) > 0 {
			t.Errorf("the watch on %q has the range end %q", request.Key, request.RangeEnd)
		}
		return nil
	})
	store := crowsnest.OpenUncached(t, s.pods, nil)
	created := store.MustCreate(t, testenv.Pod("ns/a"))
	stream := store.MustWatch(t, testenv.Query{Namespace: "ns", Name: "a"})
	stream.Expect(t, watch.Added, created)
	store.MustCreate(t, testenv.Pod("ns/ab"))
	stream.Expect(t, watch.Modified, store.MustUpdate(t, "ns/a", testenv.Touch))

	compacted := testenv.Revision(created)
	s.etcd.Compact(compacted)
	testenv.Eventually(t, func() error {
		if got, n := store.CompactRevision(), watches.Load(); got != compacted || n < 2 {
			return fmt.Errorf("with %d watches the store knows of compaction up to %d, want %d", n, got, compacted)
		}
		return nil
	})
}

// kine streams in chunks of 10, 20, 40 and so on, and sends one key too many if a limit falls between two.
func TestKinePagesAreComplete(t *testing.T) {
	const objects = 100
	s := newScene(t)
	rare := seedRare(s.etcd, s.pods, objects)
	store := s.direct()
	for _, limit := range []int64{5, 9, 10, 11, 30, 70} {
		expect.NoError(t, listInPages(t.Context(), store, testenv.Query{Labels: "rare=true", Limit: limit}, rare))
		page := store.MustList(t, testenv.Query{Limit: limit})
		expect.Equal(t, fmt.Sprintf("objects after a page of %d", limit), page.RemainingItemCount, new(objects-limit))
	}
}

// Given a limit, kine's stream takes its revision from a count that it makes after reading the keys.
func TestKinePageShowsItsRevision(t *testing.T) {
	s := newScene(t)
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", 5, 0))
	store, writer := s.direct(), s.direct()
	defer testenv.Repeat(t, 0, func(ctx context.Context) error {
		_, err := writer.UpdatePod(ctx, "ns/pod-00000", testenv.Touch)
		return err
	})()
	for range 200 {
		page := store.MustList(t, testenv.Query{Limit: 1})
		// Nothing else is written, so the object is as new as the list.
		if got := page.Items[0]; got.Generation > 0 && got.ResourceVersion != page.ResourceVersion {
			t.Fatalf("a page at revision %s has the object of revision %s", page.ResourceVersion, got.ResourceVersion)
		}
	}
}

func TestKinePageOutlivesACompaction(t *testing.T) {
	s := newScene(t)
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", 5, 0))
	store := crowsnest.OpenUncached(t, s.pods, nil)
	store.MustCreate(t, testenv.Pod("ns/a"))
	compact := sync.OnceFunc(func() {
		s.etcd.WriteElsewhere(2)
		s.etcd.Compact(s.etcd.Revision())
	})
	s.proxy.InterceptRanges(func(_ context.Context, request *pb.RangeRequest, _ int) error {
		if request.Limit > 1 {
			compact()
		}
		return nil
	})
	page := store.MustList(t, testenv.Query{Limit: 3})
	expect.Equal(t, "items", len(page.Items), 3)
	expect.Equal(t, "revision", testenv.Revision(page), s.etcd.Revision())
}

// kine refuses a conditional deletion that does not read the key on failure.
func TestKineDeletesOnce(t *testing.T) {
	s := newScene(t)
	store := s.direct()
	deleteAt := func(pod *example.Pod) error {
		state, err := storage.GetStateFromObject(store.Versioner(), s.pods.Config.Codec, pod, false)
		expect.NoError(t, err)
		return store.DeleteOnce(t.Context(), store.Key("ns/a"), state, &example.Pod{})
	}
	stale, current := store.MustCreate(t, testenv.Pod("ns/a")), store.MustUpdate(t, "ns/a", testenv.Touch)
	if err := deleteAt(stale); !storage.IsConflict(err) {
		t.Errorf("deleting at a stale revision gave %v", err)
	}
	expect.NoError(t, deleteAt(current))
	expect.NoError(t, s.state().Equal(testenv.State{}))
}

// kine reports success for deleting a key at any revision, once the key's earlier deletion is compacted.
func TestKineDeletesNothingTwice(t *testing.T) {
	s := newScene(t)
	other := s.direct()
	other.MustCreate(t, testenv.Pod("ns/a"))
	other.MustCreate(t, testenv.Pod("ns/b"))
	r := s.open()

	defer s.proxy.HoldWatches()()
	other.MustDelete(t, "ns/a")
	s.etcd.WriteElsewhere(1)
	s.etcd.Compact(s.etcd.Revision())
	if pod, err := r.DeletePod(t.Context(), "ns/a"); !storage.IsNotFound(err) {
		t.Errorf("a lagging replica deleted what was gone: got %v, %v", pod, err)
	}
	r.MustDelete(t, "ns/b")
	expect.NoError(t, s.state().Equal(testenv.State{}))
}

// kine creates a key that was deleted in two steps, and says that it exists if a compaction comes between them.
func TestKineCreatesDuringCompaction(t *testing.T) {
	s := newScene(t)
	store := s.direct()
	defer testenv.Repeat(t, 0, func(ctx context.Context) error {
		revision, err := s.etcd.Write(ctx, "elsewhere", "")
		if err == nil {
			_, err = s.etcd.Client.Compact(ctx, revision)
		}
		if errors.Is(err, rpctypes.ErrFutureRev) {
			return nil // kine compares with a counter that lags.
		}
		return err
	})()
	for range 300 {
		_, err := store.CreatePod(t.Context(), testenv.Pod("ns/a"))
		// A compaction a moment earlier makes kine admit that it wrote nothing.
		if err == nil || !strings.Contains(err.Error(), "create wrote no row") {
			expect.NoError(t, err)
			store.MustDelete(t, "ns/a")
		}
	}
	store.MustCreate(t, testenv.Pod("ns/b"))
	if _, err := store.CreatePod(t.Context(), testenv.Pod("ns/b")); !storage.IsExist(err) {
		t.Errorf("creating what exists gave %v", err)
	}
}

// A supported kine whose database fails just then confirms a watch as an older one does, and cancels it.
func TestKineIsNotTakenForOldForGood(t *testing.T) {
	s := newScene(t)
	r := s.open(patient)
	stream := r.watchNow(t, testenv.Query{})
	var failed atomic.Bool
	s.proxy.FilterWatches(func(_ string, response *pb.WatchResponse) []*pb.WatchResponse {
		if !response.Created || failed.Swap(true) {
			return []*pb.WatchResponse{response}
		}
		header := &pb.ResponseHeader{ClusterId: response.Header.ClusterId}
		return []*pb.WatchResponse{{Header: header, Created: true}, {Header: header, Canceled: true, CancelReason: "database is locked"}}
	})
	s.proxy.CutWatches()
	stream.Expect(t, watch.Added, r.MustCreate(t, testenv.Pod("ns/a")))

	if reduced := r.status().Reduced; strings.Contains(reduced, "old kine") != testenv.OnOldKine(t) {
		t.Errorf("what is reduced: %q", reduced)
	}
}

// Each node learns of the other's writes by polling the database.
func TestKineNodesShareADatabase(t *testing.T) {
	t.Parallel()
	etcd := testenv.StartEtcd(t, testenv.WithMembers(2))
	var stores []*testenv.Store
	var streams []testenv.Stream
	for _, member := range etcd.Members {
		store := crowsnest.Open(t, testenv.Pods(testenv.TransportTo(member.Endpoint())), freshnessTimeout(200*time.Millisecond))
		stores, streams = append(stores, store), append(streams, store.MustWatch(t, testenv.From(etcd.Revision())))
	}
	for i, pod := range testenv.ManyPods("ns", 10, 0) {
		created := stores[i%2].MustCreate(t, pod)
		etcd.ExpectCurrent(t, stores[1-i%2])
		for _, stream := range streams {
			stream.Expect(t, watch.Added, created)
		}
	}
}
