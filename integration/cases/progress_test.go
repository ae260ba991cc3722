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
	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// progressAt returns a progress notification such as the etcd that sent another response would.
func progressAt(like *pb.WatchResponse, revision int64) *pb.WatchResponse {
	return &pb.WatchResponse{
		WatchId: like.WatchId,
		Header:  &pb.ResponseHeader{ClusterId: like.Header.ClusterId, MemberId: like.Header.MemberId, Revision: revision},
	}
}

// https://github.com/k3s-io/kine/issues/731
func TestProgressOvertakesEvents(t *testing.T) {
	s := newScene(t)
	r := s.open(noHeartbeat)
	stream := r.watchNow(t, testenv.Query{})
	s.proxy.FilterWatches(func(_ string, response *pb.WatchResponse) []*pb.WatchResponse {
		if len(response.Events) == 0 {
			return []*pb.WatchResponse{response}
		}
		return []*pb.WatchResponse{progressAt(response, response.Header.Revision), response}
	})
	late := r.MustCreate(t, testenv.Pod("ns/late"))

	// A bookmark may have promised that nothing was left at that revision, so the watch cannot go on.
	stream.ExpectError(t, http.StatusGone)
	list := r.WaitReady(t).MustList(t, testenv.Query{RV: "0"})
	expect.NoError(t, testenv.StateOf(list).Equal(s.state()))
	expect.Equal(t, "revision", list.ResourceVersion, late.ResourceVersion)
	expectRebuilt(t, r, "out_of_order")
}

// https://github.com/k3s-io/kine/issues/731
func TestProgressGoesBackToZero(t *testing.T) {
	s := newScene(t)
	r := s.open(quickBookmarks)
	stream := r.watchNow(t, testenv.Query{Bookmarks: true})
	s.proxy.FilterWatches(func(_ string, response *pb.WatchResponse) []*pb.WatchResponse {
		return []*pb.WatchResponse{response, progressAt(response, 0)}
	})
	for _, pod := range testenv.ManyPods("ns", 3, 0) {
		created := r.MustCreate(t, pod)
		stream.Expect(t, watch.Added, created)
		bookmark, err := stream.Next()
		expect.NoError(t, err)
		expect.Equal(t, "bookmark", bookmark.Pod.ResourceVersion, created.ResourceVersion)
		expect.Equal(t, "cache's revision", r.MustList(t, testenv.Query{RV: "0"}).ResourceVersion, created.ResourceVersion)
	}
}

// https://github.com/etcd-io/etcd/issues/17507
func TestProgressRequestIsLostOnce(t *testing.T) {
	s := newScene(t)
	r := s.open(noHeartbeat, patient)
	r.watchNow(t, testenv.Query{}).Expect(t, watch.Added, r.MustCreate(t, testenv.Pod("ns/a")))
	var replies atomic.Int32
	s.proxy.FilterWatches(func(_ string, response *pb.WatchResponse) []*pb.WatchResponse {
		if testenv.IsProgress(response) && replies.Add(1) == 1 {
			return nil
		}
		return []*pb.WatchResponse{response}
	})
	scans, revision := s.proxy.Counts().Scans, s.etcd.WriteElsewhere(1)

	list := r.MustList(t, testenv.Query{})
	expect.NoError(t, testenv.StateOf(list).Equal(s.state()))
	expect.Equal(t, "revision", testenv.Revision(list), revision)
	expect.Equal(t, "scans of etcd", s.proxy.Counts().Scans, scans)
	if replies.Load() < 2 {
		t.Error("the request was not repeated")
	}
}

// https://github.com/etcd-io/etcd/issues/17507
func TestProgressRequestsAreNeverAnswered(t *testing.T) {
	// If every read of one kind waited out the timeout, they would take longer than their deadline.
	// A long timeout means few rounds, so that a busy machine comes nowhere near it.
	const timeout = 6 * time.Second
	const rounds = int(2 * testenv.Timeout / timeout)
	s := newScene(t)
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", 10, 0))
	r := s.open(freshnessTimeout(timeout), quickHeartbeat)
	s.proxy.FilterWatches(testenv.DropProgress)

	ctx, cancel := context.WithTimeout(t.Context(), testenv.Timeout)
	defer cancel()
	want := s.state()
	for range rounds {
		revision := s.etcd.WriteElsewhere(1)
		list, err := r.ListPods(ctx, testenv.Query{})
		expect.NoError(t, err)
		expect.NoError(t, testenv.StateOf(list).Equal(want))
		expect.Equal(t, "revision of a list", testenv.Revision(list), revision)
		_, err = r.GetPod(ctx, "ns/pod-00000", "")
		expect.NoError(t, err)
		expect.NoError(t, freshOrRefused(ctx, r, want, revision))
		expect.NoError(t, ctx.Err())
	}
	testenv.NewServer(r.Store).StartInformer(t, testenv.Query{}).Await(t, want)

	s.proxy.FilterWatches(nil)
	testenv.Eventually(t, func() error {
		s.etcd.WriteElsewhere(1)
		scans := s.proxy.Counts().Scans
		if s.etcd.ExpectCurrent(t, r.Store); s.proxy.Counts().Scans > scans {
			return errors.New("lists still go to etcd, though it answers again")
		}
		return nil
	})
}

// freshOrRefused checks that a consistent watch-list shows a state, or fails with an API error.
func freshOrRefused(ctx context.Context, r replica, want testenv.State, revision int64) error {
	stream, err := r.WatchPods(ctx, testenv.Query{}.WatchList())
	var state testenv.State
	var at int64
	if err == nil {
		defer stream.Stop()
		state, at, err = stream.Initial()
	}
	if _, refused := errors.AsType[*apierrors.StatusError](err); refused {
		return nil
	}
	if err == nil && at < revision {
		return fmt.Errorf("a watch-list at revision %d when etcd was at %d", at, revision)
	}
	return errors.Join(err, state.Equal(want))
}

// https://github.com/kubernetes/kubernetes/issues/59848
func TestStaleReadsOnALaggingReplica(t *testing.T) {
	reads := map[string]func(*testing.T, *scene, replica){
		"get": func(t *testing.T, _ *scene, b replica) {
			if _, err := b.GetPod(t.Context(), "ns/x", ""); !storage.IsNotFound(err) {
				t.Errorf("got %v, want NotFound", err)
			}
		},
		"list": func(t *testing.T, s *scene, b replica) { s.etcd.ExpectCurrent(t, b.Store) },
		"watch-list": func(t *testing.T, s *scene, b replica) {
			expect.NoError(t, freshOrRefused(t.Context(), b, s.state(), s.etcd.Revision()))
		},
	}
	for name, read := range reads {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			a, b := s.direct(), s.open(freshnessTimeout(200*time.Millisecond))
			a.MustCreate(t, testenv.Pod("ns/other"))
			awaitCached(t, b.Store, testenv.Revision(a.MustCreate(t, testenv.Pod("ns/x"))))
			defer s.proxy.HoldWatches()()
			a.MustDelete(t, "ns/x")

			stale := b.MustList(t, testenv.Query{RV: "0"})
			expect.Equal(t, "objects at resource version 0", len(stale.Items), 2)
			expect.NoError(t, testenv.StateOf(stale).Equal(s.etcd.State(s.pods, testenv.Revision(stale))))
			// The second read meets a cache that is already known to lag.
			read(t, s, b)
			read(t, s, b)
		})
	}
}

// https://github.com/VictoriaMetrics/operator/issues/1322
func TestTooLargeResourceVersionOnAnIdleResource(t *testing.T) {
	s := newScene(t)
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", 3, 0))
	a, b, hasty := s.open(noHeartbeat, patient), s.open(noHeartbeat, patient), s.open(freshnessTimeout(200*time.Millisecond))
	scans := s.proxy.Counts().Scans

	s.etcd.WriteElsewhere(1000)
	revision := testenv.Revision(a.MustList(t, testenv.Query{}))
	expect.Equal(t, "revision of a list", testenv.Revision(b.MustList(t, testenv.From(revision))), revision)
	revision = s.etcd.WriteElsewhere(1)
	state, at := b.MustWatch(t, testenv.From(revision).WatchList()).MustInitial(t)
	expect.NoError(t, state.Equal(s.state()))
	expect.Equal(t, "revision of a watch-list", at, revision)
	expect.Equal(t, "scans of etcd", s.proxy.Counts().Scans, scans)

	_, err := hasty.ListPods(t.Context(), testenv.From(revision+1_000_000))
	if testenv.ExpectStatus(t, err, http.StatusGatewayTimeout); !storage.IsTooLargeResourceVersion(err) {
		t.Errorf("%v lacks the cause that clients look for", err)
	}
}

// With no heartbeat to wait for, each read must get its own answer from etcd.
//
// https://github.com/kubernetes/kubernetes/issues/129931
func TestConsistentReadsWaitForATick(t *testing.T) {
	s := newScene(t)
	r := s.open(noHeartbeat, patient)
	scans := s.proxy.Counts().Scans
	round := func(ctx context.Context, id string) error {
		written, err := r.UpdatePod(ctx, id, testenv.Touch)
		if err != nil {
			return err
		}
		elsewhere, err := s.etcd.Client.Put(ctx, "elsewhere", "")
		if err != nil {
			return err
		}
		list, listErr := r.ListPods(ctx, testenv.Query{Namespace: strings.Split(id, "/")[0]})
		got, getErr := r.GetPod(ctx, id, "")
		if err := errors.Join(listErr, getErr); err != nil {
			return err
		}
		if testenv.Revision(list) < elsewhere.Header.Revision || got.Generation != written.Generation {
			return fmt.Errorf("after revision %d a list was at %s and a get at %s", elsewhere.Header.Revision, list.ResourceVersion, got.ResourceVersion)
		}
		return testenv.StateOf(list).Equal(testenv.State{id: testenv.Revision(written)})
	}
	for readers, rounds := range map[int]int{1: 200, 50: 20} {
		group, ctx := errgroup.WithContext(t.Context())
		for reader := range readers {
			id := testenv.ID(r.MustCreate(t, testenv.Pod(fmt.Sprintf("reader-%d-of-%d/a", reader, readers))))
			group.Go(func() (err error) {
				for i := 0; i < rounds && err == nil; i++ {
					err = round(ctx, id)
				}
				return err
			})
		}
		expect.NoError(t, group.Wait())
	}
	expect.Equal(t, "scans of etcd", s.proxy.Counts().Scans, scans)
}

// https://github.com/kubernetes/kubernetes/issues/138494
func TestFallbackTurnsLagIntoAnOutage(t *testing.T) {
	const lists, gate = 100, 4
	s := newScene(t)
	r := s.open(freshnessTimeout(200*time.Millisecond), cacher.WithMaxFallbackScans(gate))
	releaseWatches := s.proxy.HoldWatches()
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", 100, 0))
	want := s.state()

	// etcd is slow as well. Stock answers consistent lists, so they wait their turn.
	releaseScans := s.proxy.HoldScans()
	var served atomic.Int32
	var listing sync.WaitGroup
	defer listing.Wait()
	defer releaseScans()
	for range lists {
		listing.Go(func() {
			list, err := r.ListPods(t.Context(), testenv.Query{})
			if err == nil {
				err = testenv.StateOf(list).Equal(want)
			}
			if err != nil {
				t.Error(err)
			} else {
				served.Add(1)
			}
		})
	}
	testenv.Eventually(t, func() error {
		if scans := s.proxy.Counts().ActiveScans; scans < gate {
			return fmt.Errorf("%d lists are in etcd", scans)
		}
		return nil
	})
	// Stock fails a list at a revision that its cache has not reached.
	_, err := r.ListPods(t.Context(), testenv.Query{RV: testenv.RV(s.etcd.Revision())})
	if _, retry := apierrors.SuggestsClientDelay(err); !retry || !apierrors.IsTooManyRequests(err) {
		t.Errorf("a list at a revision got %v, want 429", err)
	}
	expect.Equal(t, "state", r.status().State, cacher.StateLagging)
	releaseScans()
	listing.Wait()
	expect.Equal(t, "lists served", served.Load(), lists)
	expect.Equal(t, "most scans at once", s.proxy.Counts().PeakScans, gate)

	releaseWatches()
	s.etcd.ExpectCurrent(t, r.Store)
	awaitState(t, r, cacher.StateReady)
}
