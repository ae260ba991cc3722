package dropin

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/util/flowcontrol"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// seats is all that the server has. With no configuration they go to the catch-all level, which
// refuses what does not fit.
const seats = 40

func withFairness(t *testing.T) func(*podSetup) {
	return func(s *podSetup) {
		cluster := fake.NewClientset()
		factory := informers.NewSharedInformerFactory(cluster, 0)
		s.config.FlowControl = flowcontrol.New(factory, cluster.FlowcontrolV1(), seats)
		factory.Start(t.Context().Done())
		t.Cleanup(factory.Shutdown)
		s.config.Authentication.Authenticator = authenticator.RequestFunc(func(*http.Request) (*authenticator.Response, bool, error) {
			return &authenticator.Response{User: &user.DefaultInfo{Name: "tester", Groups: []string{user.AllAuthenticated}}}, true, nil
		})
		s.etcd.StorageConfig.CountMetricPollPeriod = 50 * time.Millisecond
	}
}

// TestPriorityAndFairness holds both backends to the same figures.
func TestPriorityAndFairness(t *testing.T) {
	t.Parallel()
	for _, b := range []backend{stock, crowsnest} {
		t.Run(string(b), func(t *testing.T) {
			if delegated(t) {
				return
			}
			s := startPods(t, b, testenv.StartEtcd(t).Transport(), withFairness(t)).filled(t)
			t.Run("watches release their seats", func(t *testing.T) { testSeatsReleased(t, s) })
			t.Run("lists are priced as cached", func(t *testing.T) { testListPrices(t, s) })
		})
	}
}

func testSeatsReleased(t *testing.T, s *podServer) {
	revision := s.must(t, put(newPod("a", "first", 0))).revision(t)
	kinds := []string{
		"", "resourceVersion=0", watchListArgs, watchListArgs + "&labelSelector=none",
		fmt.Sprint("resourceVersion=", revision), fmt.Sprint("resourceVersion=", revision-1),
		"sendInitialEvents=false&resourceVersionMatch=NotOlderThan", "fieldSelector=metadata.name%3Dfirst",
	}
	for range 2 * seats / len(kinds) {
		for _, kind := range kinds {
			s.watch(t, get(allPods+"?watch=true&"+kind))
		}
		testenv.Eventually(t, func() error {
			if held := s.scrape(t).sum(`apiserver_flowcontrol_current_executing_seats{.*priority_level="catch-all"`); held != 1 {
				return fmt.Errorf("%v seats are held, want only the scrape's own", held)
			}
			return nil
		})
	}
	s.awaitSum(t, `apiserver_longrunning_requests{.*resource="pods"`, 2*seats)
	s.must(t, request{method: http.MethodDelete, path: podPath("a", "first")})
}

// A seat is 100 kB, and a list from a cache costs at most ten.
func testListPrices(t *testing.T, s *podServer) {
	var revision int64
	for i := range 20 {
		revision = s.must(t, put(newPod("b", fmt.Sprint("pod-", i), 99_000))).revision(t)
	}
	const estimates = `apiserver_flowcontrol_work_estimated_seats_%s{.*priority_level="catch-all"`
	// Every other request, the scrape included, is estimated at one seat.
	extraSeats := func() float64 {
		now := s.scrape(t)
		return now.sum(fmt.Sprintf(estimates, "sum")) - now.sum(fmt.Sprintf(estimates, "count"))
	}
	for query, want := range map[string]float64{
		"":                  10,
		"resourceVersion=0": 10,
		"limit=3":           3,
		// Priority and fairness takes this one for a read of etcd, whatever the backend.
		fmt.Sprint("resourceVersionMatch=Exact&resourceVersion=", revision): 20,
	} {
		// Sizes are polled.
		testenv.Eventually(t, func() error {
			before := extraSeats()
			s.must(t, get(podsIn("empty")+"?"+query))
			if got := 1 + extraSeats() - before; got != want {
				return fmt.Errorf("a list with %q took %v seats, want %v", query, got, want)
			}
			return nil
		})
	}
}

// https://github.com/kubernetes/kubernetes/issues/109603
func TestSeatsAreNotHeldForAWebhookThatHangs(t *testing.T) {
	if delegated(t) {
		return
	}
	var hanging atomic.Bool
	etcd := testenv.StartEtcd(t)
	proxy := testenv.StartProxy(t, etcd.Members[0])
	s := startPods(t, crowsnest, proxy.Transport(), withFairness(t), func(s *podSetup) {
		s.etcd.StorageConfig.Codec = &testenv.Codec{Codec: s.etcd.StorageConfig.Codec, Before: func() error {
			if hanging.Load() {
				<-t.Context().Done()
			}
			return nil
		}}
	}).filled(t)
	awaitSeats := func(what string, want func(held float64) bool) {
		t.Helper()
		testenv.Eventually(t, func() error {
			// The scrape has one of its own.
			if held := s.scrape(t).sum(`apiserver_flowcontrol_current_executing_seats{.*priority_level="catch-all"`) - 1; !want(held) {
				return fmt.Errorf("%v seats are held %s", held, what)
			}
			return nil
		})
	}
	var clients sync.WaitGroup
	defer clients.Wait()
	ctx, leave := context.WithCancel(t.Context())
	defer leave()
	ask := func(path string) { clients.Go(func() { _, _ = s.do(ctx, get(path)) }) }

	// The cache lags for another reason, so all of these read etcd and meet the webhook there.
	release := proxy.HoldWatches()
	hanging.Store(true)
	seedPods(etcd, testenv.ManyPods("a", 1, 0))
	ask(allPods + watchList)
	awaitSeats("by a watch that waits for the cache", func(held float64) bool { return held > 0 })
	awaitSeats("by a watch that has waited longer than on stock", func(held float64) bool { return held == 0 })
	ask(allPods)
	ask(podPath("a", "pod-00000"))
	awaitSeats("by a list and a get", func(held float64) bool { return held >= 2 })
	leave()
	awaitSeats("after their clients have left", func(held float64) bool { return held == 0 })

	// Now the cache hangs in the webhook too, and refuses what stock would not send to etcd.
	release()
	testenv.Eventually(t, func() error {
		if cause := s.cache.Status().Resources[0].Cause; !strings.Contains(cause, "webhook") {
			return fmt.Errorf("the status view says %q", cause)
		}
		return nil
	})
	for _, path := range []string{allPods + watchList, fmt.Sprint(allPods, "?resourceVersion=", etcd.Revision())} {
		a, err := s.do(t.Context(), get(path))
		expect.NoError(t, err)
		expect.Equal(t, "status of "+path, a.Head.Code, http.StatusTooManyRequests)
	}
	s.stop()
}
