package dropin

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	goruntime "runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/emicklei/go-restful/v3"
	"k8s.io/apimachinery/pkg/runtime"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	apirequest "k8s.io/apiserver/pkg/endpoints/request"
	genericapiserver "k8s.io/apiserver/pkg/server"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

// eagerly suspends a watch at every chance.
var eagerly = withCache(func(s *settings.Settings) { s.WatchSettle, s.WatchQuiet = time.Millisecond, time.Millisecond })

const inHandler, inRouters, suspended = "(*WatchServer).HandleHTTP", "go-restful", "AwaitWhileSuspended"

func awaitSuspended(t *testing.T, b backend, n int) {
	t.Helper()
	if b == crowsnest {
		awaitStacks(t, map[string]int{suspended: n, inHandler: 0})
	}
}

func TestWhatAnOpenWatchHolds(t *testing.T) {
	if delegated(t) {
		return
	}
	s := startPods(t, crowsnest, testenv.StartEtcd(t).Transport()).filled(t)
	s.watch(t, zipped(allPods+watchList))
	s.watch(t, request{path: podsIn("a") + "?watch=true", accept: runtime.ContentTypeProtobuf})
	awaitStacks(t, map[string]int{suspended: 2, inHandler: 0})
	// A Table's encoder remembers that it has sent the columns.
	s.watch(t, request{path: allPods + "?watch=true", accept: asTable})
	awaitStacks(t, map[string]int{suspended: 2, inHandler: 1, inRouters: 0})
	// This route has other labels in the metrics.
	s.watch(t, get(podAPI+"/watch/pods"))
	awaitStacks(t, map[string]int{suspended: 2, inHandler: 2, inRouters: 1})
}

func TestASuspendedWatchMissesNothing(t *testing.T) {
	if delegated(t) {
		return
	}
	withEveryFormat(t)
	etcd := testenv.StartEtcd(t)
	theirs, ours := startPods(t, stock, etcd.Transport()).filled(t), startPods(t, crowsnest, etcd.Transport(), eagerly).filled(t)
	from := fmt.Sprint("?watch=true&resourceVersion=", ours.must(t, put(newPod("a", "first", 0))).revision(t))
	var pairs [][2]*stream
	for _, r := range []request{
		get(allPods + from), {path: podsIn("a") + from, accept: runtime.ContentTypeProtobuf}, {path: allPods + from, accept: runtime.ContentTypeCBOR},
		{path: allPods + from, accept: "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}, {path: allPods + from, accept: asTable},
		{path: allPods + from, accept: runtime.ContentTypeJSON, websocket: true},
	} {
		pairs = append(pairs, [2]*stream{ours.watch(t, r), theirs.watch(t, r)})
	}
	compressed := ours.watch(t, zipped(allPods+watchList))
	compressed.expect(t, "ADDED first", "BOOKMARK")

	random := rand.New(rand.NewPCG(1, 2))
	for round := range 150 {
		if round%10 == 0 {
			awaitStacks(t, map[string]int{suspended: 5})
		}
		burst := 1 + random.IntN(3)
		for i := range burst {
			ours.must(t, put(newPod("a", fmt.Sprint("pod-", i), 10*round+i)))
		}
		for range burst {
			for i, pair := range pairs {
				got := pair[0].next(t).Text
				if expect.Equal(t, "an event", got, pair[1].next(t).Text); i == 0 {
					expect.Equal(t, "a compressed event", compressed.next(t).Text, got)
				}
			}
		}
	}
}

// TestTheFiltersSeeAllOfAWatch holds both backends to the same.
func TestTheFiltersSeeAllOfAWatch(t *testing.T) {
	t.Parallel()
	for _, b := range []backend{stock, crowsnest} {
		t.Run(string(b), func(t *testing.T) {
			if delegated(t) {
				return
			}
			f := &filtered{t: t, backend: b, log: &auditLog{}}
			f.podServer = startPods(t, b, testenv.StartEtcd(t).Transport(), eagerly, withFairness(t), withUsers, f.converted.install, f.install).filled(t)
			f.testOpenAndClosed()
			f.testTimeout()
			f.testPanic()
			f.testDraining()
		})
	}
}

// filtered is a server with every filter that cares when a watch ends.
type filtered struct {
	*podServer
	t         *testing.T
	backend   backend
	config    *genericapiserver.Config
	log       *auditLog
	converted conversions
	// inOwnFilter counts the watches in a filter of the server's own.
	inOwnFilter atomic.Int64
}

func (f *filtered) install(s *podSetup) {
	f.config = s.config
	s.config.AuditBackend, s.config.AuditPolicyRuleEvaluator = f.log, f.log
	// This outlasts a client's patience, so that a watch which the server fails to drain is cut off.
	s.config.ShutdownWatchTerminationGracePeriod = 3 * testenv.Timeout
	s.config.BuildHandlerChainFunc = func(api http.Handler, config *genericapiserver.Config) http.Handler {
		return genericapiserver.DefaultBuildHandlerChain(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			if req.URL.Query().Has("watch") {
				f.inOwnFilter.Add(1)
				defer f.inOwnFilter.Add(-1)
			}
			api.ServeHTTP(w, req)
		}), config)
	}
}

func (f *filtered) expectOpen(n int) {
	f.t.Helper()
	awaitSuspended(f.t, f.backend, n)
	f.awaitSum(f.t, `apiserver_longrunning_requests{.*resource="pods"`, float64(n))
	write := &apirequest.RequestInfo{IsResourceRequest: true, Verb: "update", APIGroup: examplev1.GroupName, Resource: "pods", Namespace: "a", Name: "one"}
	testenv.Eventually(f.t, func() error {
		if interested, own := f.config.FlowControl.GetInterestedWatchCount(write), f.inOwnFilter.Load(); interested != n || own != int64(n) {
			return fmt.Errorf("fairness knows of %d watches and the server's own filter of %d, want %d", interested, own, n)
		}
		return nil
	})
}

func (f *filtered) testOpenAndClosed() {
	t := f.t
	f.must(t, put(newPod("a", "one", 0)))
	watches := []*stream{
		f.watch(t, get(allPods+"?watch=true&user=owner")), f.watch(t, get(podsIn("a")+"?watch=true&user=owner")),
		f.watch(t, get(podsIn("a")+"?watch=true&user=owner&fieldSelector=metadata.name%3Done")),
	}
	sent := 0
	for size, kind := range []string{"ADDED one", "MODIFIED one", "MODIFIED one"} {
		f.must(t, put(newPod("a", "one", size)))
		for _, w := range watches {
			sent += len(w.expect(t, kind)[0].Text) + 1
		}
		f.expectOpen(len(watches))
	}
	const watching = `{.*resource="pods".*verb="WATCH"`
	f.log.await(t)
	expect.Equal(t, "the watches that are recorded as done", f.scrape(t).sum("apiserver_request_total"+watching), 0)

	for _, w := range watches {
		w.close()
	}
	f.expectOpen(0)
	f.log.await(t, "owner watch 200, 0 pods", "owner watch 200, 0 pods", "owner watch 200, 0 pods")
	for series, want := range map[string]int{
		`apiserver_request_total{code="200".*resource="pods",scope="cluster".*verb="WATCH"`:   1,
		`apiserver_request_total{code="200".*resource="pods",scope="namespace".*verb="WATCH"`: 2,
		"apiserver_request_total" + watching:                                                  3,
		"apiserver_request_duration_seconds_count" + watching:                                 3,
		"apiserver_response_sizes_sum" + watching:                                             sent,
		`apiserver_watch_events_total{.*resource="pods"`:                                      9,
	} {
		f.awaitSum(t, series, float64(want))
	}
}

func (f *filtered) testTimeout() {
	w := f.watch(f.t, get(podsIn("none")+"?watch=true&timeoutSeconds=1"))
	w.expectEnd(f.t)
	f.expectOpen(0)
}

func (f *filtered) testPanic() {
	t := f.t
	w := f.watch(t, get(podsIn("a")+"?watch=true&user=unlucky"))
	w.expect(t, "ADDED one")
	f.expectOpen(1)
	f.converted.set(func(*examplev1.Pod) error {
		if stacks := make([]byte, 1<<16); strings.Contains(string(stacks[:goruntime.Stack(stacks, false)]), inHandler) {
			panic("man overboard")
		}
		return nil
	})
	defer f.converted.set(func(*examplev1.Pod) error { return nil })
	f.must(t, put(newPod("a", "one", 100)))
	if e, err := w.read(); err == nil || errors.Is(err, io.EOF) {
		t.Errorf("got %q and the error %v, want a broken stream", e.Text, err)
	}
	f.expectOpen(0)
	f.log.await(t, "owner watch 200, 0 pods", "owner watch 200, 0 pods", "owner watch 200, 0 pods", "unlucky panic")
	expect.Equal(t, "the log has where it happened", len(testenv.Logged("man overboard", "openwatch_test.go")) > 0, true)
}

func (f *filtered) testDraining() {
	w := f.watch(f.t, get(podsIn("a")+"?watch=true"))
	w.expect(f.t, "ADDED one")
	f.expectOpen(1)
	f.stop()
	w.expectEnd(f.t)
}

func TestASuspendedWatchWhoseRouteLeadsElsewhereEndsCleanly(t *testing.T) {
	if delegated(t) {
		return
	}
	etcd := testenv.StartEtcd(t)
	routes := func(s *podServer) (*restful.Container, *restful.WebService) {
		container := s.handler.(*genericapiserver.APIServerHandler).GoRestfulContainer
		all := container.RegisteredWebServices()
		return container, all[slices.IndexFunc(all, func(service *restful.WebService) bool { return service.RootPath() == podAPI })]
	}
	s := startPods(t, crowsnest, etcd.Transport(), eagerly).filled(t)
	container, own := routes(s)
	for i, other := range []*podServer{
		nil, startPods(t, stock, etcd.Transport()), startPods(t, crowsnest, etcd.Transport()),
		startPods(t, crowsnest, etcd.Transport(), func(s *podSetup) { s.etcd.EnableWatchCache = false }),
	} {
		namespace := fmt.Sprint("ns", i)
		w := s.watch(t, get(podsIn(namespace)+"?watch=true"))
		awaitSuspended(t, crowsnest, 1)
		expect.NoError(t, container.Remove(own))
		var theirs *restful.WebService
		if other != nil {
			_, theirs = routes(other.filled(t))
			container.Add(theirs)
		}
		seedPods(etcd, testenv.ManyPods(namespace, 1, 0))
		w.expectEnd(t)
		s.awaitSum(t, `apiserver_request_total{.*resource="pods".*verb="WATCH"`, float64(i+1))
		if theirs != nil {
			expect.NoError(t, container.Remove(theirs))
		}
		container.Add(own)
	}
}

func TestASuspendedWatchGetsBookmarksAndErrors(t *testing.T) {
	if delegated(t) {
		return
	}
	etcd := testenv.StartEtcd(t)
	s := startPods(t, crowsnest, etcd.Transport(), eagerly, withCache(func(s *settings.Settings) { s.BookmarkInterval = 100 * time.Millisecond })).filled(t)
	backup := etcd.Backup()
	marked, plain := s.watch(t, get(allPods+"?watch=true&allowWatchBookmarks=true")), s.watch(t, get(allPods+"?watch=true"))
	for range 3 {
		frame, err := marked.frame()
		expect.NoError(t, err)
		expect.Contains(t, "an event", string(frame), `"BOOKMARK"`)
	}
	marked.close()
	s.must(t, put(newPod("a", "lost", 0)))
	plain.expect(t, "ADDED lost")
	awaitSuspended(t, crowsnest, 1)
	etcd.Restore(backup, testenv.RestoreOptions{BumpRevision: 1000})
	expect.Contains(t, "the last event", plain.next(t).Text, `"code":410`)
	plain.expectEnd(t)
}
