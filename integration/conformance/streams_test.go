package conformance

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

// churn creates, changes and deletes a few Pods at random until stop is called.
func churn(t *testing.T, seed uint64, store *testenv.Store) (stop func()) {
	random := rand.New(rand.NewPCG(seed, 0))
	return testenv.Repeat(t, 0, func(ctx context.Context) (err error) {
		id := fmt.Sprintf("ns%d/churn-%d", random.IntN(2), random.IntN(15))
		tier, node := fmt.Sprint("tier=", random.IntN(3)), fmt.Sprint("node", random.IntN(3))
		switch random.IntN(5) {
		case 0:
			_, err = store.DeletePod(ctx, id)
		case 1, 2:
			_, err = store.CreatePod(ctx, testenv.Pod(id, tier))
		case 3:
			_, err = store.UpdatePod(ctx, id, testenv.SetLabels(tier))
		case 4:
			_, err = store.UpdatePod(ctx, id, func(pod *example.Pod) { pod.Spec.NodeName = node })
		}
		if err != nil && !storage.IsNotFound(err) && !storage.IsExist(err) {
			return fmt.Errorf("writing %s: %w", id, err)
		}
		return nil
	})
}

func frequentBookmarks(s *settings.Settings) {
	s.BookmarkInterval, s.Heartbeat = 50*time.Millisecond, 50*time.Millisecond
}

// TestStreamsOpenedDuringChurn folds each stream, and at every bookmark compares the result,
// bodies included, with what the stock store reads from etcd at that revision.
func TestStreamsOpenedDuringChurn(t *testing.T) {
	t.Parallel()
	etcd := testenv.StartEtcd(t)
	pods := testenv.Pods(etcd.Transport())
	store, stock := crowsnest.Open(t, pods, frequentBookmarks), testenv.OpenStockUncached(t, pods)
	stops := []func(){churn(t, 1, store), churn(t, 2, stock)}

	scopes := []testenv.Query{
		{}, {Namespace: "ns1"}, {Namespace: "ns0", Name: "churn-3"}, {Labels: "tier=1"}, {Labels: "tier in (0,2)"},
		{Labels: "tier!=1"}, {Fields: "spec.nodeName=node2"}, {Namespace: "ns0", Labels: "tier=0", Fields: "spec.nodeName!=node1"},
	}
	const rounds = 4
	var folding sync.WaitGroup
	defer folding.Wait()
	var end int64
	ended := make(chan struct{})
	for round := range rounds {
		for _, scope := range scopes {
			floor := etcd.Revision()
			q := scope.WatchList()
			if round%2 == 1 {
				q.RV, floor = "0", 0
			}
			stream := store.MustWatch(t, q)
			folding.Go(func() {
				err := fold(stream, func(revision int64, got map[string]*example.Pod) (done bool) {
					at := scope
					at.RV, at.Match = testenv.At(revision).RV, testenv.At(revision).Match
					list, err := stock.ListPods(t.Context(), at)
					if err != nil || revision < floor {
						t.Errorf("%+v: bookmark at %d for a watch opened at %d: %v", scope, revision, floor, err)
						return true
					}
					want := map[string]*example.Pod{}
					for i := range list.Items {
						want[testenv.ID(&list.Items[i])] = &list.Items[i]
					}
					expect.Equal(t, fmt.Sprintf("%+v at revision %d", scope, revision), got, want)
					select {
					case <-ended:
						return revision >= end || t.Failed()
					default:
						return t.Failed()
					}
				})
				if err != nil {
					t.Errorf("%+v: %v", scope, err)
				}
			})
			testenv.Eventually(t, func() error {
				if now := etcd.Revision(); now < floor+10 {
					return fmt.Errorf("the writers are stuck at revision %d", now)
				}
				return nil
			})
		}
	}
	for _, stop := range stops {
		stop()
	}
	end = etcd.Revision()
	close(ended)
}

// fold applies a watch-list's events, and calls check at each bookmark until it says that it is done.
func fold(stream testenv.Stream, check func(revision int64, objects map[string]*example.Pod) (done bool)) error {
	state, objects := testenv.State{}, map[string]*example.Pod{}
	var position int64 // 0 during the initial events
	for {
		event, err := stream.Next()
		if err != nil {
			return err
		}
		revision := testenv.Revision(event.Pod)
		if event.Type == watch.Bookmark {
			if event.EndsInitialEvents() != (position == 0) || revision < position {
				return fmt.Errorf("got %v with annotations %v after revision %d", event, event.Pod.Annotations, position)
			}
			if position = revision; check(revision, objects) {
				return nil
			}
			continue
		}
		if position > 0 {
			if revision <= position {
				return fmt.Errorf("got %v after revision %d", event, position)
			}
			position = revision
		}
		if err := state.Apply(event); err != nil {
			return err
		}
		if objects[testenv.ID(event.Pod)] = event.Pod; event.Type == watch.Deleted {
			delete(objects, testenv.ID(event.Pod))
		}
	}
}

func TestLeaseExpiryIsOneStep(t *testing.T) {
	t.Parallel()
	const objects, rounds = 200, 10
	etcd := testenv.StartEtcd(t)
	pods := testenv.Pods(etcd.Transport())
	store := crowsnest.Open(t, pods)
	for range rounds {
		lease, err := etcd.Client.Grant(t.Context(), 3600)
		expect.NoError(t, err)
		etcd.Seed(pods, testenv.ManyPods("ns", objects, 1<<10, "leased=true"), clientv3.WithLease(lease.ID))
		etcd.ExpectCurrent(t, store)
		expiry := etcd.Revision() + 1

		var readers sync.WaitGroup
		for _, q := range []testenv.Query{{}, {RV: "0"}, {Labels: "leased=true"}, testenv.Query{RV: "0"}.WatchList()} {
			readers.Go(func() {
				for revision := int64(0); revision < expiry; {
					var state testenv.State
					var err error
					if state, revision, err = read(t, store, q); err != nil {
						t.Errorf("%+v: %v", q, err)
						return
					}
					if want := map[bool]int{true: objects}[revision < expiry]; len(state) != want {
						t.Errorf("%+v shows %d objects at revision %d; the lease took all %d at %d", q, len(state), revision, objects, expiry)
						return
					}
				}
			})
		}
		_, err = etcd.Client.Revoke(t.Context(), lease.ID)
		expect.NoError(t, err)
		expect.Equal(t, "objects right after the expiry", len(store.MustList(t, testenv.Query{}).Items), 0)
		readers.Wait()
	}
}

// read gets a state by a list or, if the query asks for them, from initial events.
func read(t *testing.T, store *testenv.Store, q testenv.Query) (testenv.State, int64, error) {
	if q.InitialEvents == nil {
		list, err := store.ListPods(t.Context(), q)
		if err != nil {
			return nil, 0, err
		}
		return testenv.StateOf(list), testenv.Revision(list), nil
	}
	stream, err := store.WatchPods(t.Context(), q)
	if err != nil {
		return nil, 0, err
	}
	defer stream.Stop()
	return stream.Initial()
}

// TestStalledWatchers covers what upstream's RunTestWatchResync does: however a watch starts, and
// though it is not read for a while, it gets every event and then a bookmark, or an unbroken
// prefix of its events and then 410.
func TestStalledWatchers(t *testing.T) {
	t.Parallel()
	const stalledEvents = 600
	for name, history := range map[string]int{"within history": 10 * stalledEvents, "beyond history": 100} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			etcd := testenv.StartEtcd(t)
			pods := testenv.Pods(etcd.Transport())
			pods.Config.CompactionInterval = time.Hour
			store := crowsnest.Open(t, pods, frequentBookmarks,
				func(s *settings.Settings) { s.HistoryMaxEvents = history })
			create := func(id string) *example.Pod {
				pod := testenv.Pod(id, "app=web")
				pod.Spec.NodeName = "node"
				return store.MustCreate(t, pod)
			}
			before := testenv.RV(etcd.Revision())
			created := []*example.Pod{create("ns/a")}
			now := store.MustList(t, testenv.Query{}).ResourceVersion

			type stalled struct {
				testenv.Stream
				query testenv.Query
				skips int // how many of the created Pods come before its start
			}
			var watchers []stalled
			for _, scope := range []testenv.Query{{}, {Namespace: "ns"}, {Labels: "app=web"}, {Fields: "spec.nodeName=node"}, {Fields: "spec.nodeName!=other"}} {
				for _, resourceVersion := range []string{"", "0", before, now} {
					for _, initial := range []*bool{nil, new(true), new(false)} {
						for _, bookmarks := range []bool{false, true} {
							w := stalled{query: scope}
							w.query.RV, w.query.InitialEvents, w.query.Bookmarks = resourceVersion, initial, bookmarks
							snapshot := (initial == nil && resourceVersion != now) || (initial != nil && *initial)
							if !snapshot && resourceVersion != before {
								w.skips = 1
							}
							w.Stream = store.MustWatch(t, w.query)
							watchers = append(watchers, w)
						}
					}
				}
			}
			for i := range stalledEvents {
				created = append(created, create(fmt.Sprint("ns/stalled-", i)))
			}
			last := testenv.Revision(store.MustList(t, testenv.Query{}))
			// etcd's compaction takes nothing from a watcher that history still covers.
			etcd.Compact(last)
			awaitCompaction(t, store, last)
			if history < stalledEvents {
				store.AwaitExpired(t, last-2*int64(history))
			}

			for _, w := range watchers {
				err := expectCreations(w.Stream, w.query, created[w.skips:])
				if history < stalledEvents {
					testenv.ExpectStatus(t, err, http.StatusGone)
				} else if err != nil {
					t.Fatalf("%+v: %v", w.query, err)
				}
				w.Stop()
			}
		})
	}
}

// expectCreations reads the Pods in order, with only the bookmarks that the query allows.
func expectCreations(stream testenv.Stream, q testenv.Query, pods []*example.Pod) error {
	awaitingEnd := q.Bookmarks && q.InitialEvents != nil && *q.InitialEvents
	last := testenv.Revision(pods[len(pods)-1])
	for bookmark := int64(0); len(pods) > 0 || q.Bookmarks && bookmark < last; {
		event, err := stream.Next()
		switch {
		case err != nil:
			return err
		case event.Type == watch.Bookmark:
			bookmark = testenv.Revision(event.Pod)
			if !q.Bookmarks || event.EndsInitialEvents() != awaitingEnd || len(pods) > 0 && bookmark >= testenv.Revision(pods[0]) {
				return fmt.Errorf("got %v with annotations %v and %d events to come", event, event.Pod.Annotations, len(pods))
			}
			awaitingEnd = false
		case len(pods) == 0 || event.String() != testenv.Event{Type: watch.Added, Pod: pods[0]}.String():
			return fmt.Errorf("got %v with %d events to come", event, len(pods))
		default:
			pods = pods[1:]
		}
	}
	return nil
}
