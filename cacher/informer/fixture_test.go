package informer_test

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/client-go/tools/cache"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/cacher/informer"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type pod = *examplev1.Pod

type fixture struct {
	t       *testing.T
	etcd    *testenv.Etcd
	pods    *testenv.Resource
	replica *crowsnest.Replica
	// cached is what the informers follow, and writer another way to etcd.
	cached, writer *testenv.Store
}

func newFixture(t *testing.T, opts ...cacher.Option) *fixture {
	f := &fixture{t: t, etcd: testenv.StartEtcd(t), replica: crowsnest.NewReplica(t, opts...)}
	f.pods = testenv.Pods(f.etcd.Transport())
	f.cached, f.writer = f.replica.Open(f.pods), testenv.OpenStockUncached(t, f.pods)
	return f
}

func (f *fixture) config() informer.Config {
	return informer.Config{Cacher: f.replica.Cacher, Resource: f.pods.Config.GroupResource.WithVersion("v1"), Object: &examplev1.Pod{}, Scheme: testenv.Scheme}
}

func (f *fixture) ours(changes ...func(*informer.Config)) cache.SharedIndexInformer {
	config := f.config()
	for _, change := range changes {
		change(&config)
	}
	i, err := informer.New(config)
	expect.NoError(f.t, err)
	return i
}

// listThenWatch keeps client-go from asking the store for a watch-list.
type listThenWatch struct{ *cache.ListWatch }

func (listThenWatch) IsWatchListSemanticsUnSupported() bool { return true }

// theirs returns client-go's informer on the stock store.
func (f *fixture) theirs(changes ...func(*informer.Config)) cache.SharedIndexInformer {
	var config informer.Config
	for _, change := range changes {
		change(&config)
	}
	external := func(obj runtime.Object) runtime.Object {
		if _, failed := obj.(*metav1.Status); !failed {
			obj, _ = testenv.Scheme.ConvertToVersion(obj, examplev1.SchemeGroupVersion)
			obj.GetObjectKind().SetGroupVersionKind(schema.GroupVersionKind{})
		}
		return obj
	}
	return cache.NewSharedIndexInformer(listThenWatch{&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, _ metav1.ListOptions) (runtime.Object, error) {
			stored, err := f.writer.ListPods(ctx, testenv.Query{})
			if err != nil {
				return nil, err
			}
			list := &examplev1.PodList{ListMeta: stored.ListMeta}
			for i := range stored.Items {
				list.Items = append(list.Items, *external(&stored.Items[i]).(pod))
			}
			return list, nil
		},
		WatchFuncWithContext: func(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error) {
			w, err := f.writer.Watch(ctx, f.pods.Prefix, storage.ListOptions{ResourceVersion: opts.ResourceVersion, Predicate: storage.Everything, Recursive: true})
			if err != nil {
				return nil, err
			}
			events := make(chan watch.Event)
			proxy := watch.NewProxyWatcher(events)
			go func() {
				defer close(events)
				defer w.Stop()
				for e := range w.ResultChan() {
					select {
					case events <- watch.Event{Type: e.Type, Object: external(e.Object)}:
					case <-proxy.StopChan():
						return
					}
				}
			}()
			return proxy, nil
		},
	}}, &examplev1.Pod{}, config.ResyncPeriod, maps.Collect(maps.All(config.Indexers)))
}

// start runs an informer until the test ends or stop is called.
func start(t *testing.T, i cache.SharedIndexInformer) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { i.RunWithContext(ctx) })
	t.Cleanup(running.Wait)
	return func() {
		cancel()
		running.Wait()
	}
}

// run also waits until the informer has synced.
func run(t *testing.T, i cache.SharedIndexInformer) (stop func()) {
	t.Helper()
	stop = start(t, i)
	await(t, i.HasSyncedChecker())
	return stop
}

func await(t *testing.T, doneChecker cache.DoneChecker) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Timeout)
	defer cancel()
	if !cache.WaitFor(ctx, "", doneChecker) {
		t.Fatalf("%s has not synced", doneChecker.Name())
	}
}

func keyOf(p pod) string { return p.Namespace + "/" + p.Name }

// recorder is a handler that writes down its calls, and fails the test on one that cannot follow the others.
type recorder struct {
	t            *testing.T
	store        cache.Store
	registration cache.ResourceEventHandlerRegistration
	// held stalls the handler.
	held sync.Mutex

	mu    sync.Mutex // guards the fields below
	calls []string
	told  map[string]pod
}

func record(t *testing.T, i cache.SharedIndexInformer, options ...cache.HandlerOptions) *recorder {
	r := &recorder{t: t, store: i.GetStore(), told: map[string]pod{}}
	var err error
	r.registration, err = i.AddEventHandlerWithOptions(r, append(options, cache.HandlerOptions{})[0])
	expect.NoError(t, err)
	return r
}

func (r *recorder) note(call, key string, old, now pod) {
	r.held.Lock()
	defer r.held.Unlock()
	r.mu.Lock()
	defer r.mu.Unlock()
	if diff := cmp.Diff(r.told[key], old); diff != "" {
		r.t.Errorf("%s: the old object is not the one that was last told:\n%s", call, diff)
	}
	if r.calls, r.told[key] = append(r.calls, call), now; now == nil {
		delete(r.told, key)
	} else if stored, exists, _ := r.store.GetByKey(key); exists && testenv.Revision(stored.(pod)) < testenv.Revision(now) {
		r.t.Errorf("%s: the store is behind, at %s", call, stored.(pod).ResourceVersion)
	}
}

func show(p pod) string { return keyOf(p) + ":" + p.Labels["v"] }

func (r *recorder) OnAdd(obj any, initial bool) {
	r.note(map[bool]string{false: "add ", true: "initial "}[initial]+show(obj.(pod)), keyOf(obj.(pod)), nil, obj.(pod))
}

func (r *recorder) OnUpdate(old, obj any) {
	r.note("update "+show(old.(pod))+" "+show(obj.(pod)), keyOf(obj.(pod)), old.(pod), obj.(pod))
}

func (r *recorder) OnDelete(obj any) {
	if tombstone, missed := obj.(cache.DeletedFinalStateUnknown); missed {
		r.note("tombstone "+show(tombstone.Obj.(pod)), tombstone.Key, tombstone.Obj.(pod), nil)
		return
	}
	last := obj.(pod).DeepCopy()
	r.mu.Lock()
	if told := r.told[keyOf(last)]; told != nil {
		last.ResourceVersion = told.ResourceVersion
	}
	r.mu.Unlock()
	r.note("delete "+show(last)+"@"+obj.(pod).ResourceVersion, keyOf(last), last, nil)
}

// take waits for at least n calls, and returns all since the last time.
func (r *recorder) take(n int) (calls []string) {
	r.t.Helper()
	testenv.Eventually(r.t, func() error {
		r.mu.Lock()
		defer r.mu.Unlock()
		if len(r.calls) < n {
			return fmt.Errorf("the handler has had %q, want %d calls", r.calls, n)
		}
		calls, r.calls = r.calls, nil
		return nil
	})
	return calls
}

func (r *recorder) expect(want ...string) {
	r.t.Helper()
	expect.Equal(r.t, "the handler's calls", slices.Sorted(slices.Values(r.take(len(want)))), slices.Sorted(slices.Values(want)))
}

// await waits until the handler knows what etcd holds.
func (r *recorder) await(want testenv.State) {
	r.t.Helper()
	testenv.Eventually(r.t, func() error {
		r.mu.Lock()
		defer r.mu.Unlock()
		got := testenv.State{}
		for key, p := range r.told {
			got[key] = testenv.Revision(p)
		}
		return got.Equal(want)
	})
}
