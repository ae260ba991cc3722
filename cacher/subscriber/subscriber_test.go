package subscriber_test

import (
	"crypto/rand"
	"fmt"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/registry/generic"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/cacher/subscriber"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestHandlerIsToldOfEachChange(t *testing.T) {
	for _, test := range []struct {
		name, etcdVersion  string
		decorator, backend generic.StorageDecorator
	}{
		{name: "cached"},
		{name: "uncached", decorator: generic.UndecoratedStorage},
		{name: "over a backend", backend: generic.UndecoratedStorage},
		{name: "etcd without progress", etcdVersion: "3.4.23"},
	} {
		t.Run(test.name, func(t *testing.T) {
			proxy := testenv.StartProxy(t, testenv.StartEtcd(t).Members[0])
			if test.etcdVersion != "" {
				proxy.ReportVersion(test.etcdVersion)
			}
			pods, getter := testenv.Pods(proxy.Transport()), cacher.Wrap(generic.RESTOptions{Decorator: test.decorator}, cacher.WithBackend(test.backend))
			options, err := getter.GetRESTOptions(pods.Config.GroupResource, nil)
			expect.NoError(t, err)
			store, err := pods.Open(t, options.Decorator)
			expect.NoError(t, err)
			c, err := cacher.Of(getter)
			expect.NoError(t, err)
			store.MustCreate(t, testenv.Pod("ns/a", "app=x", "v=1"))
			store.MustCreate(t, testenv.Pod("ns/b", "app=y", "v=1"))
			store.MustCreate(t, testenv.Pod("ns2/a", "app=x", "v=1"))

			got := newCalls()
			selection := subscriber.Selection{Namespace: "ns", Labels: labels.SelectorFromSet(labels.Set{"app": "x"})}
			subscribe(t, sourceOf(t, c, pods), subscriber.Config{Selection: selection}, got.handler())
			if test.etcdVersion == "" {
				got.expect(t, "add ns/a:1", "synced")
			} else if first, second := <-got, <-got; min(first, second) != "add ns/a:1" || max(first, second) != "synced" {
				// On such an etcd nothing can tell that the cache has the latest write.
				t.Fatalf("got %q and %q", first, second)
			}

			store.MustUpdate(t, "ns2/a", testenv.SetLabels("v=2"))
			store.MustUpdate(t, "ns/a", testenv.SetLabels("v=2"))
			store.MustUpdate(t, "ns/b", testenv.SetLabels("app=x"))
			store.MustUpdate(t, "ns/a", testenv.SetLabels("app=y", "v=3"))
			store.MustDelete(t, "ns/b")
			got.expect(t, "update ns/a:1 ns/a:2", "add ns/b:1", "delete ns/a:2", "delete ns/b:1")
		})
	}
}

func TestGetAndList(t *testing.T) {
	f := newFixture(t)
	onNode := testenv.Pod("ns/b")
	onNode.Spec.NodeName = "node"
	f.etcd.Seed(f.pods, []pod{testenv.Pod("ns/a", "v=1"), onNode, testenv.Pod("ns2/a", "v=1")})
	subscribe(t, f.source, subscriber.Config{}, handler{})

	got, err := f.source.Get(t.Context(), "ns2", "a")
	if err != nil || show(got) != "ns2/a:1" {
		t.Errorf("got %v, %v", got, err)
	}
	if _, err := f.source.Get(t.Context(), "ns2", "b"); !apierrors.IsNotFound(err) {
		t.Errorf("got %v, want NotFound", err)
	}
	for want, selection := range map[string]subscriber.Selection{
		"ns/a ns/b ns2/a": {},
		"ns/a ns/b":       {Namespace: "ns"},
		"ns/a ns2/a":      {Labels: labels.SelectorFromSet(labels.Set{"v": "1"})},
		"ns/b":            {Fields: fields.OneTermEqualSelector("spec.nodeName", "node")},
		"":                {Labels: labels.Nothing()},
	} {
		items, err := f.source.List(t.Context(), selection)
		expect.NoError(t, err)
		var ids []string
		for _, item := range items {
			ids = append(ids, testenv.ID(item))
		}
		if got := strings.Join(ids, " "); got != want {
			t.Errorf("%+v: got %q, want %q", selection, got, want)
		}
	}
}

func TestEveryObjectMayBeModified(t *testing.T) {
	f := newFixture(t)
	f.store.MustCreate(t, testenv.Pod("ns/a", "v=1"))
	got := newCalls()
	spoil := func(p pod) {
		got <- show(p)
		p.Labels["v"] = "spoiled"
	}
	for range 2 {
		subscribe(t, f.source, subscriber.Config{}, handler{OnAdd: spoil})
		item, err := f.source.Get(t.Context(), "ns", "a")
		expect.NoError(t, err)
		spoil(item)
		items, err := f.source.List(t.Context(), subscriber.Selection{})
		expect.NoError(t, err)
		spoil(items[0])
		got.expect(t, "ns/a:1", "ns/a:1", "ns/a:1")
	}
	subscribe(t, f.source, subscriber.Config{}, handler{OnUpdate: func(old, p pod) { spoil(old); spoil(p) }, OnDelete: spoil})
	f.store.MustUpdate(t, "ns/a", testenv.SetLabels("v=2"))
	got.expect(t, "ns/a:1", "ns/a:2")
	f.store.MustUpdate(t, "ns/a", testenv.SetLabels("v=3"))
	got.expect(t, "ns/a:2", "ns/a:3")
	f.store.MustDelete(t, "ns/a")
	got.expect(t, "ns/a:3")
}

func TestBadHandlersHarmNoOther(t *testing.T) {
	f := newFixture(t)
	stuckName, panicName := rand.Text(), rand.Text()
	release := make(chan struct{})
	defer close(release)
	subscribe(t, f.source, subscriber.Config{Name: stuckName, SlowAfter: time.Millisecond}, handler{OnAdd: func(pod) { <-release }})
	panicky, healthy := newMirror(t), newMirror(t)
	record := panicky.handler(func() {})
	subscribe(t, f.source, subscriber.Config{Name: panicName}, handler{OnAdd: func(p pod) { record.OnAdd(p); panic("overboard") }})
	subscribe(t, f.source, subscriber.Config{}, healthy.handler(func() {}))

	f.etcd.Seed(f.pods, testenv.ManyPods("ns", 500, 0))
	healthy.await(f.etcd.State(f.pods, 0))
	panicky.await(f.etcd.State(f.pods, 0))
	awaitLog(t, stuckName, "is slow", "OnAdd")
	if lines := testenv.Logged(panicName, "overboard", "subscriber_test.go"); len(lines) == 0 || len(lines) > 10 {
		t.Errorf("500 panics were logged with their stack %d times", len(lines))
	}
}

func TestAHandlerMayStopItsSubscription(t *testing.T) {
	f := newFixture(t)
	got, self := newCalls(), make(chan *subscriber.Subscription, 1)
	f.etcd.Seed(f.pods, testenv.ManyPods("ns", 3, 0))
	s, err := f.source.Subscribe(t.Context(), subscriber.Config{}, handler{OnAdd: func(pod) {
		if got <- "add"; len(got) == 1 {
			(<-self).Stop()
		}
	}})
	expect.NoError(t, err)
	self <- s
	if err := s.WaitForSync(t.Context()); err == nil {
		t.Error("it synced after it was stopped")
	}
	<-s.Done()
	if len(got) != 1 || s.HasSynced() {
		t.Errorf("got %d calls, and HasSynced is %t", len(got), s.HasSynced())
	}
	testenv.Eventually(t, func() error {
		if n := f.replica.Status().Resources[0].Watchers; n != 0 {
			return fmt.Errorf("%d watches are still open", n)
		}
		return nil
	})
}

func TestMistakesAreNamed(t *testing.T) {
	f := newFixture(t)
	refused := func(want string, err error) {
		t.Helper()
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
	_, err := subscriber.For[*examplev1.Pod](f.replica.Cacher, f.pods.Config.GroupResource)
	refused("of type *example.Pod, not *v1.Pod", err)
	_, err = subscriber.For[pod](f.replica.Cacher, schema.GroupResource{Resource: "krakens"})
	refused(`"krakens" has no storage`, err)
	_, err = subscriber.For[pod](nil, f.pods.Config.GroupResource)
	refused("nil Cacher", err)
	_, err = f.source.AddEventHandler(t.Context(), subscriber.Config{}, nil)
	refused("nil handler", err)
	_, err = f.source.Get(t.Context(), "ns", "")
	refused(`invalid name ""`, err)
	for want, config := range map[string]subscriber.Config{
		`invalid namespace "a/b"`:         {Selection: subscriber.Selection{Namespace: "a/b"}},
		`"spec.sail" is not a selectable`: {Selection: subscriber.Selection{Fields: fields.OneTermEqualSelector("spec.sail", "up")}},
		"SlowAfter":                       {SlowAfter: -1},
	} {
		_, err = f.source.Subscribe(t.Context(), config, handler{})
		refused(want, err)
	}
}
