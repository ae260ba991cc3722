package watchcache

import (
	"context"
	"fmt"
	"iter"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/storage"
)

// The tests run in synctest bubbles, which supply the clock and fail on a leaked goroutine.

type thing = metav1.PartialObjectMetadata

const prefix = "/things/"

func testConfig() Config {
	return Config{
		Resource: schema.GroupResource{Resource: "things"},
		Prefix:   prefix,
		NewFunc:  func() runtime.Object { return &thing{} },
		GetAttrs: attrsOf,
		ReadError: func(failures iter.Seq2[string, error]) error {
			for key, err := range failures {
				return apierrors.NewInternalError(fmt.Errorf("%s: %w", key, err))
			}
			return nil
		},
		Budget:           NewBudget(64<<20, 30*time.Second),
		HistoryWindow:    75 * time.Second,
		HistoryMaxEvents: 100_000,
		BookmarkInterval: time.Minute,
		MaxWatchers:      1000,
	}
}

// attrsOf offers generateName as the field "node".
func attrsOf(obj runtime.Object) (labels.Set, fields.Set, error) {
	o := obj.(*thing)
	return o.Labels, fields.Set{"metadata.name": o.Name, "metadata.namespace": o.Namespace, "node": o.GenerateName}, nil
}

// newThing takes "namespace/name" and "a=b,c=d".
func newThing(path, labelSet string) *thing {
	namespace, name, _ := strings.Cut(path, "/")
	set, err := labels.ConvertSelectorToLabelsMap(labelSet)
	if err != nil {
		panic(err)
	}
	return &thing{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, UID: types.UID(path), Labels: set}}
}

func keyOf(o *thing) string { return prefix + o.Namespace + "/" + o.Name }

// fixture is a started cache and its writer.
type fixture struct {
	*Cache
	t      *testing.T
	closed bool
}

// start fills a cache at revision 1 with things named ns/0000 and so on, labelled n=0 and so on.
func start(t *testing.T, config Config, things int) *fixture {
	f := &fixture{Cache: New(config), t: t}
	for i := range things {
		f.Load([]*Entry{f.entry(newThing(fmt.Sprintf("ns/%04d", i), fmt.Sprint("n=", i)), 1)})
	}
	f.Start(1)
	t.Cleanup(func() { f.close(nil) })
	return f
}

func (f *fixture) close(cause error) {
	if !f.closed {
		f.closed = true
		f.Close(cause)
	}
}

func (f *fixture) entry(o *thing, revision int64) *Entry {
	f.t.Helper()
	o = o.DeepCopy()
	o.ResourceVersion = strconv.FormatInt(revision, 10)
	e, err := f.NewEntry(keyOf(o), revision, 100, o)
	if err != nil {
		f.t.Fatal(err)
	}
	return e
}

func (f *fixture) apply(revision int64, changes ...Change) {
	f.t.Helper()
	if err := f.Apply(changes, revision); err != nil {
		f.t.Fatal(err)
	}
}

// put writes the things in one new revision, and lets dispatch finish.
func (f *fixture) put(things ...*thing) {
	f.t.Helper()
	s := f.Snapshot()
	var changes []Change
	for _, o := range things {
		changes = append(changes, Change{Key: keyOf(o), Revision: s.revision + 1, Entry: f.entry(o, s.revision+1), Created: s.Get(keyOf(o)) == nil})
	}
	f.apply(s.revision+1, changes...)
	synctest.Wait()
}

func (f *fixture) churn(revisions int) {
	for range revisions {
		f.put(newThing("ns/churn", ""))
	}
}

func (f *fixture) watch(request WatchRequest) *Watcher {
	f.t.Helper()
	if request.Selector == nil {
		request.Selector = f.Everything()
	}
	w, err := f.Watch(f.t.Context(), request)
	if err != nil {
		f.t.Fatal(err)
	}
	synctest.Wait()
	return w
}

func (f *fixture) all() []*Entry {
	var entries []*Entry
	for e := range f.Snapshot().Select(f.Everything(), "") {
		entries = append(entries, e)
	}
	return entries
}

func selectorOf(t *testing.T, key, label string) *Selector {
	t.Helper()
	parsed, err := labels.Parse(label)
	if err != nil {
		t.Fatal(err)
	}
	s, err := NewSelector(key, strings.HasSuffix(key, "/"), storage.SelectionPredicate{Label: parsed})
	if err != nil {
		t.Fatal(err)
	}
	return s
}

// absent is a selector of n requirements that every thing meets.
func absent(name string, n int) string {
	requirements := make([]string, n)
	for i := range requirements {
		requirements[i] = fmt.Sprintf("!%s%d", name, i)
	}
	return strings.Join(requirements, ",")
}

// probe is a label selector that counts its evaluations, and makes each wait for gate unless that is nil.
type probe struct {
	labels.Selector
	evaluations atomic.Int64
	gate        chan struct{}
}

func (p *probe) Matches(l labels.Labels) bool {
	p.evaluations.Add(1)
	if p.gate != nil {
		<-p.gate
	}
	return p.Selector.Matches(l)
}

func probed(t *testing.T, key, label string) (*Selector, *probe) {
	t.Helper()
	s := selectorOf(t, key, label)
	p := &probe{Selector: s.label}
	s.label = p
	return s, p
}

// overHTTP is the context of a request to a server that does not authenticate.
func overHTTP(t *testing.T) context.Context {
	return request.WithRequestInfo(t.Context(), &request.RequestInfo{})
}

// drain describes what the watcher has to give now, ending in "closed" if it has ended.
func drain(w *Watcher) []string {
	var events []string
	for {
		if len(w.result) == 0 {
			synctest.Wait()
		}
		select {
		case event, ok := <-w.ResultChan():
			if !ok {
				return append(events, "closed")
			}
			events = append(events, describe(event))
		default:
			return events
		}
	}
}

func describe(event watch.Event) string {
	switch o := event.Object.(type) {
	case *metav1.Status:
		return fmt.Sprint("ERROR ", o.Code)
	case *thing:
		if o.Annotations[metav1.InitialEventsAnnotationKey] == "true" {
			return "END " + o.ResourceVersion
		}
		return "BOOKMARK " + o.ResourceVersion
	}
	return describeThing(event.Type, event.Object.(runtime.CacheableObject).GetObject().(*thing))
}

func describeThing(kind watch.EventType, o *thing) string {
	return fmt.Sprintf("%s %s/%s@%s {%s}%s", kind, o.Namespace, o.Name, o.ResourceVersion, labels.Set(o.Labels), o.GenerateName)
}

func expect(t *testing.T, got []string, want ...string) {
	t.Helper()
	if g, w := strings.Join(got, "\n"), strings.Join(want, "\n"); g != w {
		t.Fatalf("got:\n%s\nwant:\n%s", g, w)
	}
}

func lastOf(events []string, n int) []string { return events[max(0, len(events)-n):] }
