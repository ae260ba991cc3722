package informer_test

import (
	"errors"
	"fmt"
	goruntime "runtime"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/conversion"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/sharding"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/tools/cache"

	"github.com/crowsnest/crowsnest/cacher/informer"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestItAnswersThroughAnOutageAndARebuild(t *testing.T) {
	f := newFixture(t)
	f.writer.MustCreate(t, testenv.Pod("ns/back", "v=1"))
	f.writer.MustCreate(t, testenv.Pod("ns/same", "v=1"))
	backup := f.etcd.Backup()
	f.writer.MustUpdate(t, "ns/back", testenv.SetLabels("v=2"))
	f.writer.MustCreate(t, testenv.Pod("ns/lost", "v=1"))
	i := f.ours()
	failures := make(chan error, 1000)
	expect.NoError(t, i.SetWatchErrorHandler(func(r *cache.Reflector, err error) {
		cache.DefaultWatchErrorHandler(t.Context(), r, err)
		failures <- err
	}))
	run(t, i)
	before := view(t, i.GetIndexer())

	f.etcd.Stop()
	expect.Equal(t, "the store", view(t, i.GetIndexer()), before)
	f.cached.Destroy()
	expect.Contains(t, "the errors", fmt.Sprint(<-failures, <-failures), "has no storage")
	expect.Equal(t, "the store", view(t, i.GetIndexer()), before)
	var calls cache.ResourceEventHandlerDetailedFuncs
	told := make(chan string, 10)
	calls.AddFunc = func(any, bool) { told <- "add" }
	calls.UpdateFunc = func(old, obj any) { told <- "update " + show(old.(pod)) + " " + show(obj.(pod)) }
	calls.DeleteFunc = func(obj any) { told <- "tombstone " + show(obj.(cache.DeletedFinalStateUnknown).Obj.(pod)) }
	registration, err := i.AddEventHandler(calls)
	expect.NoError(t, err)
	await(t, registration.HasSyncedChecker())

	f.etcd.Restore(backup, testenv.RestoreOptions{})
	f.cached = f.replica.Open(f.pods)
	expect.Equal(t, "the calls", []string{<-told, <-told, <-told, <-told, <-told}, []string{"add", "add", "add", "tombstone ns/lost:1", "update ns/back:2 ns/back:1"})

	// This time the cache rebuilds itself.
	f.cached.MustUpdate(t, "ns/same", testenv.SetLabels("v=2"))
	expect.Equal(t, "the call", <-told, "update ns/same:1 ns/same:2")
	f.etcd.Restore(backup, testenv.RestoreOptions{BumpRevision: 1000})
	expect.Equal(t, "the call", <-told, "update ns/same:2 ns/same:1")
	expect.Equal(t, "further calls", len(told), 0)
}

func liveHeap() int64 {
	var stats goruntime.MemStats
	goruntime.GC()
	goruntime.GC()
	goruntime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestItHoldsNoObjects(t *testing.T) {
	if testenv.Delegated(t) {
		return
	}
	const count = 3000
	f := newFixture(t)
	pods := testenv.ManyPods("ns", count, 0)
	for _, p := range pods {
		p.Status.Conditions = make([]example.PodCondition, 50) // 5 KB once decoded
	}
	f.etcd.Seed(f.pods, pods)
	f.etcd.ExpectCurrent(t, f.cached)
	clear(pods)
	before := liveHeap()
	i := f.ours(func(c *informer.Config) {
		c.Indexers = cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc}
	})
	registration, err := i.AddEventHandler(cache.ResourceEventHandlerFuncs{})
	expect.NoError(t, err)
	run(t, i)
	await(t, registration.HasSyncedChecker())
	expect.Equal(t, "the objects", len(i.GetStore().List()), count)
	expect.AtMost(t, "the bytes for each object", (liveHeap()-before)/count, 500)
}

func TestItMayBeUnstructuredAndNarrow(t *testing.T) {
	f := newFixture(t)
	f.pods.Config.GroupResource.Group = example.GroupName
	f.replica.Open(f.pods)
	for _, p := range []*example.Pod{testenv.Pod("ns/a", "v=1"), testenv.Pod("ns/b", "v=1"), testenv.Pod("ns/c", "v=2"), testenv.Pod("other/a", "v=1")} {
		f.writer.MustCreate(t, p)
	}
	i := f.ours(func(c *informer.Config) {
		c.Object, c.Namespace = &unstructured.Unstructured{}, "ns"
		c.Labels, c.Fields = labels.SelectorFromSet(labels.Set{"v": "1"}), fields.OneTermNotEqualSelector("metadata.name", "b")
	})
	run(t, i)
	for range 2 { // Each is a copy.
		all := i.GetStore().List()
		got := all[0].(*unstructured.Unstructured)
		expect.Equal(t, "the objects", []any{len(all), got.GetAPIVersion(), got.GetKind(), got.GetName()}, []any{1, example.GroupName + "/v1", "Pod", "a"})
		got.SetName("spoilt")
	}
}

func TestShardsDivideTheObjects(t *testing.T) {
	f := newFixture(t)
	create := func(from, to int) {
		for n := from; n < to; n++ {
			p := testenv.Pod(fmt.Sprint("ns/p", n))
			p.UID = types.UID(p.Name + strings.Repeat("-", n))
			f.writer.MustCreate(t, p)
		}
	}
	create(0, 20)
	var stores []cache.Store
	for _, bounds := range [][2]string{{"0x0000000000000000", "0x8000000000000000"}, {"0x8000000000000000", "0x10000000000000000"}} {
		i := f.ours()
		expect.NoError(t, i.SetShardSelector(sharding.NewSelector(sharding.ShardRangeRequirement{Key: "object.metadata.uid", Start: bounds[0], End: bounds[1]})))
		run(t, i)
		stores = append(stores, i.GetStore())
	}
	create(20, 40)
	testenv.Eventually(t, func() error {
		low, high := sets.New(stores[0].ListKeys()...), sets.New(stores[1].ListKeys()...)
		if low.Len()+high.Len() != 40 || low.Union(high).Len() != 40 || min(low.Len(), high.Len()) == 0 {
			return fmt.Errorf("the shards have %v and %v", sets.List(low), sets.List(high))
		}
		return nil
	})
}

func TestAChangeThatCannotBeTransformedIsLeftOut(t *testing.T) {
	f := newFixture(t)
	f.writer.MustCreate(t, testenv.Pod("ns/a", "v=1"))
	i := f.ours()
	expect.NoError(t, i.SetTransform(func(obj any) (any, error) {
		if obj.(pod).Labels["v"] == "2" {
			return nil, errors.New("fouled anchor")
		}
		return obj, nil
	}))
	r := record(t, i)
	run(t, i)
	f.writer.MustUpdate(t, "ns/a", testenv.SetLabels("v=2"))
	f.writer.MustUpdate(t, "ns/a", testenv.SetLabels("v=3"))
	r.expect("initial ns/a:1", "update ns/a:1 ns/a:3")
	expect.Equal(t, "the error is logged", len(testenv.Logged("/pods/ns/a", "fouled anchor")) > 0, true)
}

func TestATransformThatVariesLeavesNothingInAnIndex(t *testing.T) {
	f := newFixture(t)
	f.writer.MustCreate(t, testenv.Pod("ns/a"))
	i, calls := f.ours(func(c *informer.Config) { c.Indexers = cache.Indexers{"tag": byTag} }), 0
	expect.NoError(t, i.SetTransform(func(obj any) (any, error) {
		calls++
		obj.(pod).Annotations = map[string]string{"tags": fmt.Sprint(calls, calls)}
		return obj, nil
	}))
	run(t, i)
	f.writer.MustUpdate(t, "ns/a", testenv.Touch)
	f.writer.MustDelete(t, "ns/a")
	testenv.Eventually(t, func() error {
		if values := i.GetIndexer().ListIndexFuncValues("tag"); len(values) > 0 {
			return fmt.Errorf("the index has the values %q", values)
		}
		return nil
	})
}

func TestAFactoryUsesItForTheChosenType(t *testing.T) {
	f := newFixture(t)
	f.writer.MustCreate(t, testenv.Pod("ns/a"))
	config := f.config()
	config.Object, config.Scheme = &corev1.Pod{}, runtime.NewScheme()
	expect.NoError(t, config.Scheme.AddConversionFunc(&example.Pod{}, &corev1.Pod{}, func(in, out any, _ conversion.Scope) error {
		out.(*corev1.Pod).ObjectMeta = in.(*example.Pod).ObjectMeta
		return nil
	}))
	factory := informers.NewSharedInformerFactoryWithOptions(fake.NewClientset(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node"}}), 0,
		informers.WithTransform(func(obj any) (any, error) {
			obj.(metav1.Object).SetGenerateName("transformed")
			return obj, nil
		}))
	expect.NoError(t, informer.Register(factory, config))
	expect.Contains(t, "a second registration", fmt.Sprint(informer.Register(factory, config)), "has an informer of *v1.Pod already")
	pods, nodes := factory.Core().V1().Pods().Lister(), factory.Core().V1().Nodes().Lister()
	factory.StartWithContext(t.Context())
	t.Cleanup(factory.Shutdown)
	expect.NoError(t, factory.WaitForCacheSyncWithContext(t.Context()).AsError())

	p, err1 := pods.Pods("ns").Get("a")
	inNamespace, err2 := pods.Pods("ns").List(labels.Everything())
	_, err3 := nodes.Get("node")
	expect.NoError(t, errors.Join(err1, err2, err3))
	expect.Equal(t, "the listers", []any{p.GenerateName, inNamespace}, []any{"transformed", []*corev1.Pod{p}})
	if _, err := pods.Pods("ns").Get("b"); !apierrors.IsNotFound(err) {
		t.Errorf("got %v, want NotFound", err)
	}
}

func TestMistakesAreNamed(t *testing.T) {
	f := newFixture(t)
	for want, spoil := range map[string]func(*informer.Config){
		"has no Cacher":                   func(c *informer.Config) { c.Cacher = nil },
		"an external version":             func(c *informer.Config) { c.Resource.Version = "" },
		"needs a pointer":                 func(c *informer.Config) { c.Object = nil },
		"negative ResyncPeriod":           func(c *informer.Config) { c.ResyncPeriod = -1 },
		"is not of the version v2":        func(c *informer.Config) { c.Resource.Version = "v2" },
		"has no Scheme":                   func(c *informer.Config) { c.Scheme = nil },
		"converting *example.Pod to":      func(c *informer.Config) { c.Object = &corev1.Node{} },
		`invalid namespace "a/b"`:         func(c *informer.Config) { c.Namespace = "a/b" },
		`"spec.sail" is not a selectable`: func(c *informer.Config) { c.Fields = fields.OneTermEqualSelector("spec.sail", "up") },
	} {
		config := f.config()
		spoil(&config)
		_, err := informer.New(config)
		expect.Contains(t, "the error", fmt.Sprint(err), want)
	}
	start(t, f.ours(func(c *informer.Config) { c.Resource.Resource = "krakens" }))
	testenv.Eventually(t, func() error {
		if len(testenv.Logged("krakens", "has no storage")) == 0 {
			return errors.New("an informer of an unknown resource has logged nothing")
		}
		return nil
	})
}
