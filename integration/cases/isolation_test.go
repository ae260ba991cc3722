package cases

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
	"k8s.io/client-go/tools/cache"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// numbered returns the format, which takes one number, for each of 0 to n-1.
func numbered(format string, n int) []string {
	texts := make([]string, n)
	for i := range texts {
		texts[i] = fmt.Sprintf(format, i)
	}
	return texts
}

// stalledSelector is as costly as a selector can be: its evaluation lasts until release is closed.
type stalledSelector struct {
	labels.Selector
	begin   func()
	release <-chan struct{}
}

func (s stalledSelector) Matches(l labels.Labels) bool {
	s.begin()
	<-s.release
	return s.Selector.Matches(l)
}

func TestAHeavySelectorDelaysOtherWatches(t *testing.T) {
	for name, c := range map[string]struct{ selector, labels string }{
		"absent labels": {"!a%d", "b%d=x"},
		"sets":          {"a%d in (x,y)", "a%d=x"},
	} {
		t.Run(name, func(t *testing.T) {
			const size = 10_000
			s := newScene(t)
			r := s.open(patient)
			neighbour := r.watchNow(t, testenv.Query{Namespace: "neighbour"})
			parsed, err := labels.Parse(strings.Join(numbered(c.selector, size), ","))
			expect.NoError(t, err)
			begun, begin := context.WithCancel(t.Context())
			released := make(chan struct{})
			release := sync.OnceFunc(func() { close(released) })
			defer release()
			w, err := r.Watch(t.Context(), r.Key("heavy"), storage.ListOptions{
				ResourceVersion: testenv.RV(s.etcd.Revision()),
				Recursive:       true,
				Predicate:       storage.SelectionPredicate{Label: stalledSelector{parsed, begin, released}, Field: fields.Everything(), GetAttrs: testenv.PodAttrs},
			})
			expect.NoError(t, err)
			heavy := r.MustCreate(t, testenv.Pod("heavy/a", numbered(c.labels, size)...))
			testenv.Eventually(t, func() error {
				if begun.Err() == nil {
					return errors.New("the selector has not been evaluated")
				}
				return nil
			})

			neighbour.Expect(t, watch.Added, r.MustCreate(t, testenv.Pod("neighbour/a")))
			state, _ := r.MustWatch(t, testenv.Query{}.WatchList()).MustInitial(t)
			expect.NoError(t, state.Equal(s.state()))
			release()
			testenv.Stream{Interface: w}.Expect(t, watch.Added, heavy)
		})
	}
}

func TestOneClientsSelectorsLockOthersOut(t *testing.T) {
	s := newScene(t)
	r := s.open(patient)
	now := testenv.RV(s.etcd.Revision())
	r.MustWatch(t, testenv.Query{RV: now, Labels: strings.Join(numbered("!a%d", 10_000), ",")})
	var watches []testenv.Stream
	for _, selector := range numbered("!b%d", 500) {
		watches = append(watches, r.MustWatch(t, testenv.Query{RV: now, Labels: selector}))
	}
	watches = append(watches,
		r.MustWatch(t, testenv.Query{RV: now, Labels: "!headless"}),
		r.MustWatch(t, testenv.Query{RV: now, Fields: "status.phase!=Failed"}))
	created := r.MustCreate(t, testenv.Pod("ns/a"))
	for _, w := range watches {
		w.Expect(t, watch.Added, created)
	}

	_, err := r.WatchPods(t.Context(), testenv.Query{Labels: strings.Join(numbered("!a%d", 10_001), ",")})
	expect.Contains(t, "the refusal", testenv.ExpectStatus(t, err, http.StatusBadRequest).Message, "10000 requirements")
}

func TestOneUserTakesAllWatchers(t *testing.T) {
	const limit = 20
	s := newScene(t)
	r := s.open(cacher.WithMaxWatchers(limit), patient)
	as := func(name string, groups ...string) context.Context {
		return request.WithUser(t.Context(), &user.DefaultInfo{Name: name, Groups: groups})
	}
	streams := map[context.Context][]testenv.Stream{}
	// take opens watches until one is refused, or there are more than the limit.
	take := func(ctx context.Context) (opened int) {
		for ; opened <= limit; opened++ {
			stream, err := r.WatchPods(ctx, testenv.Query{RV: "0"})
			if err != nil {
				expect.Contains(t, "the refusal", testenv.ExpectStatus(t, err, http.StatusTooManyRequests).Message, fmt.Sprint("limit of ", limit, " watchers"))
				break
			}
			streams[ctx] = append(streams[ctx], stream)
		}
		return opened
	}
	greedy, leave := context.WithCancel(as("greedy"))
	defer leave()
	expect.Equal(t, "watches of one user after another", []int{take(greedy), take(as("b")), take(as("c")), take(as("d"))}, []int{15, 4, 1, 0})
	leave()
	// A watcher leaves the count, then gives up its place, and then closes its channel.
	for _, stream := range streams[greedy] {
		if _, err := stream.Next(); !errors.Is(err, testenv.ErrClosed) {
			t.Fatalf("the watch of a user who has left gives %v, want its end", err)
		}
	}
	expect.Equal(t, "watchers that are left", r.status().Watchers, 5)
	expect.Equal(t, "watches once the first user has left", take(as("d")), 11)

	for _, exempt := range []context.Context{as("admin", user.SystemPrivilegedGroup), as(user.APIServerUser), t.Context()} {
		expect.Equal(t, "watches of an exempt client", take(exempt), limit+1)
	}
}

// countedFields counts the objects that a list looks at.
type countedFields struct {
	fields.Selector
	objects *atomic.Int64
}

func (c countedFields) Matches(f fields.Fields) bool {
	c.objects.Add(1)
	return c.Selector.Matches(f)
}

func TestListsOnOtherLabelsCrowdOutADeclaredIndex(t *testing.T) {
	const objects, labelNames, maxIndexes = 300, 16, 4
	nodeName := func(obj runtime.Object) string { return obj.(*example.Pod).Spec.NodeName }
	for name, declared := range map[string]struct {
		triggers storage.IndexerFuncs
		indexers *cache.Indexers
	}{
		"a trigger": {triggers: storage.IndexerFuncs{"spec.nodeName": nodeName}},
		"an indexer": {indexers: &cache.Indexers{
			storage.FieldIndex("spec.nodeName"): func(obj any) ([]string, error) { return []string{nodeName(obj.(runtime.Object))}, nil },
		}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			pods := testenv.ManyPods("ns", objects, 0)
			for i, pod := range pods {
				pod.Spec.NodeName = fmt.Sprint("node-", i)
				testenv.SetLabels(numbered("present-%d="+strconv.Itoa(i), labelNames)...)(pod)
			}
			s.etcd.Seed(s.pods, pods)
			getter := cacher.Wrap(generic.RESTOptions{}, patient)
			options, err := getter.GetRESTOptions(s.pods.Config.GroupResource, testenv.NewPod())
			expect.NoError(t, err)
			store, err := s.pods.Open(t, func(config *storagebackend.ConfigForResource, prefix string, key generic.CacheKeyFunc, reverseKey storage.ReverseKeyFunc,
				newFunc, newList func() runtime.Object, attrs storage.AttrFunc, _ storage.IndexerFuncs, _ *cache.Indexers,
			) (storage.Interface, factory.DestroyFunc, error) {
				return options.Decorator(config, prefix, key, reverseKey, newFunc, newList, attrs, declared.triggers, declared.indexers)
			})
			expect.NoError(t, err)
			store.WaitReady(t)

			for _, selector := range append(numbered("absent-%d=7", labelNames), numbered("present-%d=7", labelNames)...) {
				store.MustList(t, testenv.Query{RV: "0", Labels: selector})
			}
			onNode, list := countedFields{fields.OneTermEqualSelector("spec.nodeName", "node-7"), new(atomic.Int64)}, &example.PodList{}
			expect.NoError(t, store.GetList(t.Context(), store.Key(""), storage.ListOptions{
				Recursive: true,
				Predicate: storage.SelectionPredicate{Label: labels.Everything(), Field: onNode, GetAttrs: testenv.PodAttrs},
			}, list))
			expect.Equal(t, "objects returned", len(list.Items), 1)
			expect.Equal(t, "objects looked at", onNode.objects.Load(), 1)
			c, err := cacher.Of(getter)
			expect.NoError(t, err)
			expect.Equal(t, "indexes that a write keeps up", c.Status().Resources[0].Indexes, 1+maxIndexes)
		})
	}
}

func TestAnExactListOfOneNameUndoesAllOfHistory(t *testing.T) {
	s := newScene(t)
	r := s.open(patient)
	then := testenv.Revision(r.MustCreate(t, testenv.Pod("ns/a")))
	want := s.state()
	r.MustUpdate(t, "ns/a", testenv.Touch)
	// listThen reports whether the list read anything from etcd.
	listThen := func(q testenv.Query) bool {
		q.RV, q.Match = testenv.At(then).RV, testenv.At(then).Match
		read := new(atomic.Bool)
		s.proxy.InterceptRanges(func(_ context.Context, request *pb.RangeRequest, _ int) error {
			if request.Revision == then {
				read.Store(true)
			}
			return nil
		})
		expect.NoError(t, testenv.StateOf(r.MustList(t, q)).Equal(want))
		return read.Load()
	}
	one, page := testenv.Query{Namespace: "ns", Name: "a"}, testenv.Query{Limit: 1}

	awaitCached(t, r.Store, s.etcd.Seed(s.pods, testenv.ManyPods("other", 100, 0)))
	expect.Equal(t, "from etcd, 100 events back", []bool{listThen(one), listThen(page)}, []bool{false, false})
	awaitCached(t, r.Store, s.etcd.Seed(s.pods, testenv.ManyPods("other", 5000, 0)))
	expect.Equal(t, "from etcd, 5,000 events back", []bool{listThen(one), listThen(page), listThen(testenv.Query{})}, []bool{true, true, false})
}
