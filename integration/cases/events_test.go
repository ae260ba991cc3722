package cases

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// https://github.com/kubernetes/kubernetes/pull/49992
func TestEventLostJustAfterFill(t *testing.T) {
	s := newScene(t)
	before := s.etcd.WriteElsewhere(1)
	x := s.direct().MustCreate(t, testenv.Pod("ns/x"))
	with, without := s.open(crowsnest.Backfill), s.open()

	with.MustWatch(t, testenv.From(before)).Expect(t, watch.Added, x)
	without.MustWatch(t, testenv.From(before)).ExpectError(t, http.StatusGone)
	y := with.MustCreate(t, testenv.Pod("ns/y"))
	for _, r := range []replica{with, without} {
		r.MustWatch(t, testenv.From(before+1)).Expect(t, watch.Added, y)
	}
}

// https://github.com/kubernetes/kubernetes/issues/123072
func TestUnreadWatchesStarveTheCache(t *testing.T) {
	s := newScene(t)
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", 100, 0))
	r := s.open(patient)
	awaitOwnWatches(t, s)
	before := s.proxy.Counts()

	for range 800 {
		r.MustWatch(t, testenv.Query{})
	}
	for i, pod := range testenv.ManyPods("ns", 100, 0) {
		r.MustUpdate(t, testenv.ID(pod), testenv.Touch)
		if i%2 == 0 {
			r.MustDelete(t, testenv.ID(pod))
		}
		if i%25 == 0 {
			s.etcd.Compact(testenv.Revision(r.MustList(t, testenv.Query{})))
		}
	}
	s.etcd.ExpectCurrent(t, r.Store)
	after := s.proxy.Counts()
	expect.Equal(t, "watches on etcd", after.WatchesCreated, before.WatchesCreated)
	expect.Equal(t, "scans of etcd", after.Scans, before.Scans)
}

// https://github.com/kubernetes/kubernetes/issues/123072
func TestDroppedEventLeavesAGhost(t *testing.T) {
	for name, lose := range map[string]func(*testing.T, replica) *example.Pod{
		"delete":                 func(t *testing.T, r replica) *example.Pod { return r.MustDelete(t, "ns/pod-00007") },
		"delete of the last key": func(t *testing.T, r replica) *example.Pod { return r.MustDelete(t, "ns/pod-00019") },
		"update":                 func(t *testing.T, r replica) *example.Pod { return r.MustUpdate(t, "ns/pod-00007", testenv.Touch) },
		"create":                 func(t *testing.T, r replica) *example.Pod { return r.MustCreate(t, testenv.Pod("ns/new")) },
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			s.etcd.Seed(s.pods, testenv.ManyPods("ns", 20, 0))
			r := s.open(cacher.WithAuditInterval(200*time.Millisecond), quickHeartbeat)
			stream := r.watchNow(t, testenv.Query{})
			informer := testenv.NewServer(r.Store).StartInformer(t, testenv.Query{})
			informer.Await(t, s.state())

			s.proxy.FilterWatches(func(_ string, response *pb.WatchResponse) []*pb.WatchResponse {
				if len(response.Events) > 0 {
					return nil
				}
				return []*pb.WatchResponse{response}
			})
			before := s.etcd.Revision()
			lost := lose(t, r)
			message := stream.ExpectError(t, http.StatusGone).Message
			expect.Contains(t, "the watcher's error", message, "diverge")
			expect.Contains(t, "the watcher's error", message, testenv.ID(lost))
			informer.Await(t, s.state())
			s.etcd.ExpectCurrent(t, r.Store)
			expectRebuilt(t, r, "diverged")
			// A client may have been told of revisions past the lost event, so none can resume across the rebuild.
			r.MustWatch(t, testenv.From(before)).ExpectError(t, http.StatusGone)
		})
	}
}

func TestAuditOfASoundCacheReadsOnlyKeys(t *testing.T) {
	s := newScene(t)
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", 300, 0))
	r := s.open(cacher.WithAuditInterval(20*time.Millisecond), patient)
	stream := r.watchNow(t, testenv.Query{})
	scans := s.proxy.Counts().Scans

	// The audits run while the collection changes, which they must not take for divergence.
	testenv.Eventually(t, func() error {
		stream.Expect(t, watch.Added, r.MustCreate(t, testenv.Pod("ns/passing")))
		stream.Expect(t, watch.Modified, r.MustUpdate(t, "ns/pod-00100", testenv.Touch))
		stream.Expect(t, watch.Deleted, r.MustDelete(t, "ns/passing"))
		if audits := s.proxy.Counts().KeyScans; audits < 20 {
			return fmt.Errorf("there were only %d audits", audits)
		}
		return nil
	})
	expect.Equal(t, "scans that read values", s.proxy.Counts().Scans, scans)
}

// https://github.com/kubernetes/kubernetes/pull/73845
func TestDuplicateEventsSendAWatcherBackInTime(t *testing.T) {
	const updates, watchers = 10_000, 200
	s := newScene(t)
	value, err := runtime.Encode(s.pods.Config.Codec, testenv.Pod("ns/a"))
	expect.NoError(t, err)
	key := s.pods.EtcdKey("ns/a")
	first := s.etcd.Put(key, string(value))
	r := s.open(patient)

	var reading, writing errgroup.Group
	writing.SetLimit(updates / watchers)
	for i := range int64(updates) {
		writing.Go(func() error {
			_, err := s.etcd.Client.Put(t.Context(), key, string(value))
			return err
		})
		if i%(updates/watchers) == 0 {
			// Some start where etcd is, which the cache may have yet to reach, and some a little earlier.
			from := max(first, s.etcd.Revision()-i%7*10)
			stream := r.MustWatch(t, testenv.From(from))
			reading.Go(func() error { return expectEveryRevision(stream, from+1, first+updates) })
		}
	}
	expect.NoError(t, writing.Wait())
	expect.NoError(t, reading.Wait())
}

// expectEveryRevision reads one event for each revision of a range, without unpacking the objects.
func expectEveryRevision(stream testenv.Stream, first, last int64) error {
	silence := time.NewTimer(testenv.Timeout)
	defer silence.Stop()
	for want := first; want <= last; want++ {
		silence.Reset(testenv.Timeout)
		select {
		case event := <-stream.ResultChan():
			object, ok := event.Object.(metav1.Object)
			if !ok {
				return fmt.Errorf("got %q %v, want revision %d", event.Type, event.Object, want)
			}
			if got := testenv.Revision(object); got != want {
				return fmt.Errorf("got revision %d, want %d", got, want)
			}
		case <-silence.C:
			return fmt.Errorf("revision %d did not come", want)
		}
	}
	return nil
}

// https://github.com/kubernetes/kubernetes/issues/58545
func TestDeletedEventCarriesTheOldRevision(t *testing.T) {
	s := newScene(t)
	r := s.open()
	selected := testenv.Query{Labels: "l=1", RV: testenv.RV(s.etcd.Revision())}
	live := r.MustWatch(t, selected)
	a, b := r.MustCreate(t, testenv.Pod("ns/a", "l=1")), r.MustCreate(t, testenv.Pod("ns/b", "l=1"))
	goneA, goneB := a.DeepCopy(), b.DeepCopy()
	goneA.ResourceVersion = r.MustDelete(t, "ns/a").ResourceVersion
	goneB.ResourceVersion = r.MustUpdate(t, "ns/b", testenv.SetLabels("l=2")).ResourceVersion
	s.etcd.ExpectCurrent(t, r.Store)

	for _, stream := range []testenv.Stream{live, r.MustWatch(t, selected)} {
		stream.Expect(t, watch.Added, a)
		stream.Expect(t, watch.Added, b)
		stream.Expect(t, watch.Deleted, goneA)
		stream.Expect(t, watch.Deleted, goneB)
	}
	r.MustWatch(t, testenv.Query{Labels: "l=1", RV: goneA.ResourceVersion}).Expect(t, watch.Deleted, goneB)
	resumed := r.MustWatch(t, testenv.Query{Labels: "l=1", RV: goneB.ResourceVersion})
	resumed.Expect(t, watch.Added, r.MustCreate(t, testenv.Pod("ns/c", "l=1")))
	expect.Equal(t, "list from before", r.MustList(t, testenv.At(testenv.Revision(b))).Items, []example.Pod{*a, *b})
}

// https://github.com/kptdev/porch/issues/1101
func TestUnresumableWatchDoesNotSaySo(t *testing.T) {
	s := newScene(t)
	r := s.open(historyWindow(50 * time.Millisecond))
	server, informer, seen := s.informerThatHasSeen(r.Store, "ns/x")

	server.Serve(nil)
	informer.Disconnect()
	awaitWatchers(t, r, 0)
	deleted := testenv.Revision(r.MustDelete(t, "ns/x"))
	r.AwaitExpired(t, seen)
	s.etcd.Compact(deleted)

	status := r.MustWatch(t, testenv.From(seen)).ExpectError(t, http.StatusGone)
	expect.Equal(t, "reason", status.Reason, metav1.StatusReasonExpired)
	server.Serve(r.Store)
	informer.Await(t, testenv.State{})
}

// https://github.com/kubernetes/kubernetes/issues/110210
func TestSeveralEventsShareOneRevision(t *testing.T) {
	const keys = 100
	s := newScene(t)
	lease, err := s.etcd.Client.Grant(t.Context(), 3600)
	expect.NoError(t, err)
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", keys, 0), clientv3.WithLease(lease.ID))
	leased := s.state()
	r := s.open(quickBookmarks, historyEvents(keys*3/2))
	live := r.watchNow(t, testenv.Query{Bookmarks: true})

	// etcd splits a large response into fragments, which is where a revision could be torn.
	s.proxy.FilterWatches(func(_ string, response *pb.WatchResponse) (parts []*pb.WatchResponse) {
		if len(response.Events) < keys {
			return []*pb.WatchResponse{response}
		}
		for events := range slices.Chunk(response.Events, keys/4) {
			parts = append(parts, &pb.WatchResponse{Header: response.Header, WatchId: response.WatchId, Events: events, Fragment: true})
		}
		parts[len(parts)-1].Fragment = response.Fragment
		return parts
	})
	revoked, err := s.etcd.Client.Revoke(t.Context(), lease.ID)
	expect.NoError(t, err)
	revision := revoked.Header.Revision
	expect.NoError(t, testenv.StateOf(r.MustList(t, testenv.At(revision))).Equal(testenv.State{}))
	expect.NoError(t, testenv.StateOf(r.MustList(t, testenv.At(revision-1))).Equal(leased))

	readAll := func(stream testenv.Stream) (deleted int, err error) {
		for deleted < keys {
			event, err := stream.Next()
			switch at := testenv.Revision; {
			case err != nil:
				return deleted, err
			case event.Type == watch.Deleted && at(event.Pod) == revision:
				deleted++
			case event.Type != watch.Bookmark || at(event.Pod) >= revision:
				return deleted, fmt.Errorf("got %v after %d of the deletions", event, deleted)
			}
		}
		return deleted, nil
	}
	_, err = readAll(live)
	expect.NoError(t, err)

	// As history moves on, a replay gets all of the revision or none of it.
	testenv.Eventually(t, func() error {
		replay := r.MustWatch(t, testenv.Query{RV: testenv.RV(revision - 1), Bookmarks: true})
		defer replay.Stop()
		deleted, err := readAll(replay)
		if apierrors.IsResourceExpired(err) && deleted == 0 {
			return nil
		}
		expect.NoError(t, err)
		awaitCached(t, r.Store, s.etcd.Seed(s.pods, testenv.ManyPods("later", 10, 0)))
		return errors.New("history still holds the revision")
	})
}

// https://github.com/kubernetes/kubernetes/issues/140890
func TestWatchListClientHangs(t *testing.T) {
	s := newScene(t)
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", 1000, 0))
	// With no periodic bookmark or heartbeat to help, only a prompt answer is an answer at all.
	prompt, periodic := s.open(noHeartbeat, patient), s.open(quickBookmarks, patient)
	for _, c := range []struct {
		scope testenv.Query
		want  testenv.State
	}{
		{testenv.Query{}, s.state()},
		{testenv.Query{Namespace: "empty"}, testenv.State{}},
		{testenv.Query{Labels: "match=none"}, testenv.State{}},
	} {
		s.etcd.WriteElsewhere(1)
		informer := testenv.NewServer(prompt.Store).StartInformer(t, c.scope)
		informer.Await(t, c.want)
		expect.Equal(t, "lists and watch-lists", []int32{informer.Lists.Load(), informer.WatchLists.Load()}, []int32{0, 1})

		requested := s.etcd.WriteElsewhere(1)
		stream := periodic.MustWatch(t, c.scope.WatchList())
		state, revision := stream.MustInitial(t)
		expect.NoError(t, state.Equal(c.want))
		expect.Equal(t, "revision of the closing bookmark", revision, requested)
		for range 2 {
			event, err := stream.Next()
			expect.NoError(t, err)
			if event.Type != watch.Bookmark || len(event.Pod.Annotations) > 0 {
				t.Errorf("got %v with annotations %v, want a plain bookmark", event, event.Pod.Annotations)
			}
		}
	}
}
