package watchcache

import (
	"context"
	"fmt"
	"iter"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/watchcache/internal/things"
)

// The tests run in synctest bubbles, which supply the clock and fail on a leaked goroutine.

type thing = metav1.PartialObjectMetadata

const prefix = things.Prefix

// These are the limits of the cache's parts, as the docs state them.
const (
	broadBuffer, narrowBuffer = 127, 16
	maxWatchWeight            = 10_000
	maxRetaining              = 1024
	maxKept, maxFrames        = 16, 16
	maxTick, bulkPause        = time.Second, 2 * time.Second
	indexSlot                 = 48
)

// metrics is made outside any bubble, and shared by all tests.
var metrics = telemetry.Acquire(things.Config().Resource, memory.Default()).Cached(nil)

func testConfig() Config {
	return Config{
		ObjectConfig: things.Config(),
		WatchOptions: WatchOptions{
			Prefix: prefix, BookmarkInterval: time.Minute, MaxWatchers: 1000,
			ReadError: func(failures iter.Seq2[string, error]) error {
				for key, err := range failures {
					return apierrors.NewInternalError(fmt.Errorf("%s: %w", key, err))
				}
				return nil
			},
		},
		History: HistoryLimits{Window: 75 * time.Second, MaxEvents: 100_000},
		Budget:  memory.NewBudget(64 << 20), EncodedIdle: 30 * time.Second, Metrics: metrics,
	}
}

// held is the cache's memory of one kind.
func (f *fixture) held(kind memory.Kind) int64 { return f.Stats().Memory[kind] }

// borrow is a list that has come and gone.
func (f *fixture) borrow(entries []*Entry) {
	_, giveBack := f.Borrow(entries)
	giveBack()
}

// fixture is a started cache and its writer.
type fixture struct {
	*Cache
	t      *testing.T
	closed bool
}

// start fills a cache at revision 1 with things named ns/0000 and so on, labelled n=0 and so on.
func start(t *testing.T, config Config, objects int) *fixture {
	f := &fixture{Cache: New(config), t: t}
	for i := range objects {
		f.Load([]*Entry{f.entry(things.New(fmt.Sprintf("ns/%04d", i), fmt.Sprint("n=", i)), 1)})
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
	e, err := f.NewEntry(things.Key(o), revision, 100, o)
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
func (f *fixture) put(objects ...*thing) {
	f.t.Helper()
	s := f.Snapshot()
	var changes []Change
	for _, o := range objects {
		changes = append(changes, Change{Key: things.Key(o), Revision: s.Revision() + 1, Entry: f.entry(o, s.Revision()+1), Created: s.Get(things.Key(o)) == nil})
	}
	f.apply(s.Revision()+1, changes...)
	synctest.Wait()
}

func (f *fixture) churn(revisions int) {
	for range revisions {
		f.put(things.New("ns/churn", ""))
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

// overHTTP is the context of a request to a server that does not authenticate.
func overHTTP(t *testing.T) context.Context {
	return request.WithRequestInfo(t.Context(), &request.RequestInfo{})
}

// drain describes what the watcher has to give now, ending in "closed" if it has ended.
func drain(w *Watcher) []string {
	var events []string
	for {
		if len(w.ResultChan()) == 0 {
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
