package cases

import (
	"fmt"
	"sync/atomic"
	"testing"

	"go.uber.org/goleak"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// This goes by the cache's own accounts; the benchmarks measure the heap.
//
// https://github.com/kubernetes/kubernetes/issues/142062
func TestDecodedObjectsCostSeveralTimesTheirSize(t *testing.T) {
	const objects, size, budget = 500, 10 << 10, 8 << 20
	s := newScene(t)
	writeAll := func() int64 {
		pods := make([]*example.Pod, objects)
		for i := range pods {
			pods[i] = incompressible(fmt.Sprint("ns/pod-", i), size)
		}
		return s.etcd.Seed(s.pods, pods)
	}
	writeAll()
	r := s.open(cacher.WithMemoryBudget(budget))
	for range 1 + 5 {
		memory := r.status().Memory
		expect.AtMost(t, "bytes of entries", memory.Entries, objects*size*3/2)
		expect.AtMost(t, "bytes of history", memory.History, budget)
		expect.Equal(t, "bytes of forms that nobody asked for", memory.Decoded+memory.Frames, 0)
		awaitCached(t, r.Store, writeAll())
	}
}

// countedSelector counts how often it is evaluated.
type countedSelector struct {
	labels.Selector
	evaluations *atomic.Int64
}

func (c countedSelector) Matches(l labels.Labels) bool {
	c.evaluations.Add(1)
	return c.Selector.Matches(l)
}

// https://github.com/kubernetes/kubernetes/issues/126283
func TestLabelSelectorsScanEverything(t *testing.T) {
	const jobs, podsPerJob = 5000, 10
	s := newScene(t)
	pods := testenv.ManyPods("ns", jobs*podsPerJob, 0, "app=batch")
	for i, pod := range pods {
		testenv.SetLabels(fmt.Sprint("job=", i%jobs))(pod)
	}
	s.etcd.Seed(s.pods, pods)
	r := s.open(patient)
	var evaluations atomic.Int64
	options := func(job int) storage.ListOptions {
		opts := storage.ListOptions{Recursive: true, Predicate: storage.Everything}
		opts.Predicate.GetAttrs = testenv.PodAttrs
		opts.Predicate.Label = countedSelector{labels.SelectorFromSet(labels.Set{"job": fmt.Sprint(job)}), &evaluations}
		return opts
	}

	list := &example.PodList{}
	expect.NoError(t, r.GetList(t.Context(), r.Key("ns"), options(7), list))
	expect.Equal(t, "matches", len(list.Items), podsPerJob)
	expect.Equal(t, "objects evaluated for a list", evaluations.Load(), podsPerJob)

	var streams []testenv.Stream
	for round, watchers := range []int{50, jobs} {
		now := testenv.RV(s.etcd.Revision())
		for job := len(streams); job < watchers; job++ {
			opts := options(job)
			opts.ResourceVersion = now
			w, err := r.Watch(t.Context(), r.Key("ns"), opts)
			expect.NoError(t, err)
			streams = append(streams, testenv.Stream{Interface: w})
		}
		id := testenv.ID(pods[round*jobs+1])
		// A watcher that is still starting looks at events for itself. That passes.
		var updated *example.Pod
		testenv.Eventually(t, func() error {
			evaluations.Store(0)
			updated = r.MustUpdate(t, id, testenv.Touch)
			streams[1].Expect(t, watch.Modified, updated)
			if n := evaluations.Load(); n > 2 {
				return fmt.Errorf("with %d watchers an update took %d evaluations, want one each of the old and new labels", watchers, n)
			}
			return nil
		})
		moved := r.MustUpdate(t, id, testenv.SetLabels("job=2"))
		updated.ResourceVersion = moved.ResourceVersion
		streams[1].Expect(t, watch.Deleted, updated)
		streams[2].Expect(t, watch.Added, moved)
	}
}

// The test looks for leaked goroutines as soon as its stores are gone, so it is not parallel. It has a
// process of its own, as thousands of goroutines crawl under the race detector once other tests have
// used gigabytes.
//
// https://github.com/kubernetes/kubernetes/issues/111622
func TestOneEtcdClientPerResource(t *testing.T) {
	if testenv.Delegated(t) {
		return
	}
	const resources, maxConnections = 1000, 8
	etcd := testenv.StartEtcd(t)
	proxy := testenv.StartProxy(t, etcd.Members[0])
	replica := crowsnest.NewReplica(t, patient)
	open := func(name string) *testenv.Store { return replica.Start(testenv.NewResource(name, proxy.Transport())) }
	hot := open("hot").WaitReady(t)
	stream := hot.MustWatch(t, testenv.From(etcd.Revision()))
	stream.Expect(t, watch.Added, hot.MustCreate(t, testenv.Pod("ns/a")))
	heat := func() {
		for range 20 {
			stream.Expect(t, watch.Modified, hot.MustUpdate(t, "ns/a", testenv.Touch))
		}
	}
	awaitStreams := func(want int) {
		testenv.Eventually(t, func() error {
			if got := proxy.Counts().WatchStreams; got != want {
				return fmt.Errorf("%d watch streams are open on etcd, want %d", got, want)
			}
			return nil
		})
	}
	awaitStreams(ownWatches)
	alone := goleak.IgnoreCurrent()

	var idle []*testenv.Store
	for i := range resources - 1 {
		idle = append(idle, open(fmt.Sprint("idle-", i)))
	}
	for _, store := range idle {
		store.WaitReady(t)
	}
	scans := proxy.Counts().Scans
	expectFresh := func(stores []*testenv.Store) (revision int64) {
		heat()
		revision = etcd.Revision()
		for i, store := range stores {
			got := testenv.Revision(store.MustList(t, testenv.Query{}))
			if i%10 == 0 {
				_, got = store.MustWatch(t, testenv.Query{}.WatchList()).MustInitial(t)
			}
			expect.Equal(t, "revision of an idle resource", got, revision)
		}
		return revision
	}
	etcd.Compact(expectFresh(idle))
	etcd.Compact(expectFresh(idle))
	expect.AtMost(t, "connections", proxy.Counts().Connections, maxConnections)

	for _, store := range idle[:resources/2] {
		store.Destroy()
	}
	expectFresh(idle[resources/2:])
	expect.Equal(t, "scans of etcd since the fills", proxy.Counts().Scans, scans)
	for _, store := range idle[resources/2:] {
		store.Destroy()
	}
	heat()
	awaitStreams(ownWatches)
	expect.Equal(t, "resources in the status", len(replica.Status().Resources), 1)
	expect.NoError(t, testenv.FindLeaks(alone))

	hot.Destroy()
	testenv.Eventually(t, func() error {
		if open := proxy.Counts().Connections; open > 0 {
			return fmt.Errorf("%d connections outlive the last store", open)
		}
		return nil
	})
}
