package cases

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

// https://github.com/kubernetes/kubernetes/issues/129194
func TestRelistStormAfterRestart(t *testing.T) {
	const informers, missed = 200, 10
	for name, c := range map[string]struct{ oldReplicaStays, compacted bool }{
		"restart":       {},
		"fresh replica": {oldReplicaStays: true},
		"compacted":     {compacted: true},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			s.etcd.Seed(s.pods, testenv.ManyPods("ns", 20, 0, "app=web"))
			old, writer := s.open(patient), s.direct()
			server := testenv.NewServer(old.Store)
			scopes := []testenv.Query{{}, {Namespace: "ns"}, {Labels: "app=web"}}
			var all []*testenv.Informer
			for i := range informers {
				all = append(all, server.StartInformer(t, scopes[i%len(scopes)]))
			}
			awaitAll := func() {
				want := s.state()
				for _, informer := range all {
					informer.Await(t, want)
				}
			}
			awaitAll()
			// client-go relists after a watch that ended within a second without any event.
			writer.MustUpdate(t, "ns/pod-00000", testenv.Touch)
			awaitAll()

			server.Serve(nil)
			if c.oldReplicaStays {
				for _, informer := range all {
					informer.Disconnect()
				}
				awaitWatchers(t, old, 0)
			} else {
				old.Destroy()
			}
			for i := range missed / 2 {
				writer.MustDelete(t, fmt.Sprintf("ns/pod-%05d", i))
				writer.MustUpdate(t, fmt.Sprintf("ns/pod-%05d", 10+i), testenv.Touch)
				s.etcd.WriteElsewhere(20)
			}
			if c.compacted {
				s.etcd.Compact(s.etcd.Revision())
			}
			before := s.proxy.Counts()
			server.Serve(s.start(patient, crowsnest.Backfill).Store)
			awaitAll()

			relisted := 0
			for _, informer := range all {
				if informer.Lists.Load()+informer.WatchLists.Load() > 1 {
					relisted++
				} else {
					expect.Equal(t, "changes that an informer saw", informer.Changes.Load(), 1+missed)
				}
			}
			expect.Equal(t, "informers that relisted", relisted, map[bool]int{true: informers}[c.compacted])
			// One backfill serves everybody. It starts again if it runs into a compaction.
			expect.AtMost(t, "watches on etcd", s.proxy.Counts().WatchesCreated-before.WatchesCreated, ownWatches+2)
		})
	}
}

// https://github.com/kubernetes/kubernetes/issues/123074
func TestRecreatedStorageDropsEveryWatcher(t *testing.T) {
	s := newScene(t)
	old := s.open()
	seen := testenv.Revision(old.MustCreate(t, testenv.Pod("ns/a")))
	var streams []testenv.Stream
	for range 200 {
		streams = append(streams, old.watchNow(t, testenv.Query{}))
	}
	old.Destroy()
	for _, stream := range streams {
		if event, err := stream.Next(); !errors.Is(err, testenv.ErrClosed) {
			t.Fatalf("got %v, %v; want the watch to end without an error, so that its client resumes", event.Type, err)
		}
	}

	s.etcd.WriteElsewhere(10)
	r := s.open(crowsnest.Backfill)
	for i := range streams {
		streams[i] = r.MustWatch(t, testenv.From(seen))
	}
	next := r.MustCreate(t, testenv.Pod("ns/b"))
	for _, stream := range streams {
		stream.Expect(t, watch.Added, next)
	}
}

// The expected events are those that a replica which was up all the time gives.
func TestBackfillReplaysWhatWatchersMissed(t *testing.T) {
	s := newScene(t)
	s.pods.Config.Transformer = testenv.Encryption(t, "k1")
	witness := s.open()
	var revisions []int64
	note := func(pod *example.Pod) { revisions = append(revisions, testenv.Revision(pod)) }
	note(witness.MustCreate(t, testenv.Pod("ns/a", "tier=1")))
	note(witness.MustCreate(t, testenv.Pod("ns/b", "tier=2")))
	note(witness.MustUpdate(t, "ns/a", testenv.SetLabels("tier=2")))
	// The earlier changes are beyond the first round of the backfill, and the later within it.
	s.etcd.WriteElsewhere(1100)
	note(witness.MustUpdate(t, "ns/b", testenv.SetLabels("tier=1")))
	note(witness.MustUpdate(t, "ns/b", func(pod *example.Pod) { pod.Spec.NodeName = "node" }))
	note(witness.MustDelete(t, "ns/a"))
	note(witness.MustCreate(t, testenv.Pod("ns/a", "tier=1")))
	note(witness.MustDelete(t, "ns/b"))

	r := s.open(crowsnest.Backfill)
	// This one passes every selector below, and ends each comparison.
	last := testenv.Pod("ns/last", "tier=1")
	last.Spec.NodeName = "node"
	r.MustCreate(t, last)
	for i := len(revisions) - 1; i >= 0; i-- {
		for _, q := range []testenv.Query{{}, {Labels: "tier=1"}, {Labels: "tier!=2"}, {Fields: "spec.nodeName=node"}} {
			q.RV = testenv.RV(revisions[i])
			got, want := r.MustWatch(t, q), witness.MustWatch(t, q)
			for name := ""; name != last.Name; {
				event, err := want.Next()
				expect.NoError(t, err)
				got.Expect(t, event.Type, event.Pod)
				name = event.Pod.Name
			}
		}
		expect.NoError(t, testenv.StateOf(r.MustList(t, testenv.At(revisions[i]))).Equal(s.etcd.State(s.pods, revisions[i])))
	}
}

func TestBackfillIsCapped(t *testing.T) {
	for name, c := range map[string]struct {
		option cacher.Option
		size   int
	}{
		"in revisions": {option: cacher.WithBackfillRevisions(50)},
		"in events":    {option: historyEvents(100)},
		"in bytes":     {option: cacher.WithMemoryBudget(4 << 20), size: 64 << 10},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			first := s.etcd.Revision()
			var last int64
			for range 200 {
				last = s.etcd.Seed(s.pods, []*example.Pod{incompressible("ns/a", c.size)})
			}
			r := s.open(crowsnest.Backfill, c.option)
			r.MustWatch(t, testenv.From(first)).ExpectError(t, http.StatusGone)
			expect.NoError(t, expectEveryRevision(r.MustWatch(t, testenv.From(last-5)), last-4, last))
		})
	}
}

func TestStaleClientsDoNotHoldUpTheBackfillOfOthers(t *testing.T) {
	s := newScene(t)
	writer := s.direct()
	// missed makes a change that only a backfill reads. Its round waits until held is closed.
	missed := func(key string) (from int64, pod *example.Pod, held chan struct{}) {
		from, pod = s.etcd.Revision(), writer.MustCreate(t, testenv.Pod(key))
		writer.MustDelete(t, key)
		return from, pod, make(chan struct{})
	}
	stale, oldPod, secondRound := missed("ns/old")
	s.etcd.WriteElsewhere(1100) // more than the first round reads
	recent, newPod, firstRound := missed("ns/new")
	held := map[string]chan struct{}{s.pods.EtcdKey("ns/new"): firstRound, s.pods.EtcdKey("ns/old"): secondRound}
	s.transform().BeforeRead(func(key string) error {
		select {
		case <-held[key]:
		case <-t.Context().Done():
		}
		return nil
	})
	r := s.open(patient, crowsnest.Backfill)

	var staleClients, recentClient sync.WaitGroup
	arrive := func(clients *sync.WaitGroup, from int64, want *example.Pod) {
		clients.Go(func() {
			ctx, cancel := context.WithTimeout(t.Context(), testenv.Timeout)
			defer cancel()
			stream, err := r.WatchPods(ctx, testenv.From(from))
			if err != nil {
				t.Error(err)
				return
			}
			defer stream.Stop()
			if event, err := stream.Next(); err != nil {
				t.Errorf("the client from revision %d: %v", from, err)
			} else if event.Pod.Name != want.Name {
				t.Errorf("the client from revision %d got %v, want %s", from, event, want.Name)
			}
		})
		// The worst order is that in which they were started. Any other must pass too.
		time.Sleep(20 * time.Millisecond)
	}
	arrive(&staleClients, stale, oldPod)
	arrive(&staleClients, stale, oldPod)
	arrive(&recentClient, recent, newPod)
	close(firstRound)
	recentClient.Wait()
	close(secondRound)
	staleClients.Wait()
}

func TestNoBackfillAfterItsWindow(t *testing.T) {
	s := newScene(t)
	before := s.etcd.Revision()
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", 10, 0))
	r := s.open(crowsnest.Backfill, func(s *settings.Settings) { s.BackfillWindow = 0 })
	awaitOwnWatches(t, s)
	r.MustWatch(t, testenv.From(before)).ExpectError(t, http.StatusGone)
	expect.Equal(t, "watches on etcd", s.proxy.Counts().WatchesCreated, ownWatches)
}

func TestBackfillStopsAtCompaction(t *testing.T) {
	s := newScene(t)
	writer := s.direct()
	tooOld := testenv.Revision(writer.MustCreate(t, testenv.Pod("ns/a")))
	writer.MustUpdate(t, "ns/a", testenv.Touch)
	compacted := testenv.Revision(writer.MustUpdate(t, "ns/a", testenv.Touch))
	deleted := writer.MustDelete(t, "ns/a")
	// etcd's own automatic compaction announces nothing.
	_, err := s.etcd.Client.Compact(t.Context(), compacted)
	expect.NoError(t, err)

	r := s.open(crowsnest.Backfill)
	r.MustWatch(t, testenv.From(tooOld)).ExpectError(t, http.StatusGone)
	r.MustWatch(t, testenv.From(compacted)).Expect(t, watch.Deleted, deleted)
}

func TestStuckBackfillDelaysNothingAndGivesUp(t *testing.T) {
	s := newScene(t)
	before := s.etcd.Revision()
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", 10, 0))
	r := s.open(patient, crowsnest.Backfill)
	awaitOwnWatches(t, s)
	defer s.proxy.HoldNewWatches()()

	waiting := make(chan error, 1)
	go func() {
		stream, err := r.WatchPods(t.Context(), testenv.From(before))
		if err == nil {
			defer stream.Stop()
			_, err = stream.Next()
		}
		waiting <- err
	}()
	testenv.Eventually(t, func() error {
		if s.proxy.Counts().WatchStreams <= ownWatches {
			return errors.New("the watch has not started a backfill")
		}
		return nil
	})
	s.etcd.WriteElsewhere(1)
	expect.NoError(t, r.ReadinessCheck())
	s.etcd.ExpectCurrent(t, r.Store)
	r.watchNow(t, testenv.Query{}).Expect(t, watch.Added, r.MustCreate(t, testenv.Pod("ns/live")))
	if len(waiting) > 0 {
		t.Error("other requests were answered only once the backfill had given up")
	}
	testenv.ExpectStatus(t, <-waiting, http.StatusGone)
}
