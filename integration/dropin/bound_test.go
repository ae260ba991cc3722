package dropin

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/registry/generic/registry"
	"k8s.io/apiserver/pkg/registry/rest"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

func cores() int { return runtime.GOMAXPROCS(0) }

func impatient(s *settings.Settings) { s.FreshnessTimeout = 50 * time.Millisecond }

// withOwnList gives the registry a List and a Watch of its own, which call during.
func withOwnList(during func(context.Context)) func(*podSetup) {
	return func(s *podSetup) {
		s.registry = func(store *registry.Store) rest.Storage {
			return editingRegistry{store, func(ctx context.Context, pods []example.Pod) []example.Pod { during(ctx); return pods }}
		}
	}
}

func (s *server) awaitSum(t *testing.T, pattern string, want float64) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if got := s.scrape(t).sum(pattern); got != want {
			return fmt.Errorf("%s is %v, want %v", pattern, got, want)
		}
		return nil
	})
}

// The bound has no room here, so that every large list needs the turn.
func TestListsThatCannotBeCutTakeTurns(t *testing.T) {
	if delegated(t) {
		return
	}
	etcd, log, holding, release := testenv.StartEtcd(t), &auditLog{}, make(chan struct{}), make(chan struct{})
	seedBatches(etcd)
	seedPods(etcd, testenv.ManyPods("b", 50, batchedSize))
	s := startPods(t, crowsnest, etcd.Transport(), withUsers, withCache(cacher.WithMemoryBudget(tinyBudget)),
		func(s *podSetup) { s.config.AuditBackend, s.config.AuditPolicyRuleEvaluator = log, log },
		withOwnList(func(ctx context.Context) {
			if isGuest(ctx) {
				close(holding)
				<-release
			}
		})).filled(t)

	waiters := []request{get(podsIn("a") + "?user=guest"), get(podsIn("a")), {method: http.MethodDelete, path: podsIn("b")}}
	answers := make(chan error, len(waiters))
	for i, r := range waiters {
		go func() {
			_, err := s.succeed(t.Context(), r)
			answers <- err
		}()
		<-holding
		s.awaitSum(t, "crowsnest_list_waits_total", float64(i))
	}
	// On a busy machine the server's own timeout can overtake the answer.
	testenv.Eventually(t, func() error {
		a, err := s.do(t.Context(), get(allPods+"?timeout=5s"))
		if err != nil {
			return err
		}
		expect.Equal(t, "status of a list that runs out of time", a.Head.Code, http.StatusGatewayTimeout)
		if !strings.Contains(a.Body, "held in memory all at once") {
			return fmt.Errorf("its answer is %v", a)
		}
		return nil
	})
	expect.Equal(t, "a small list", len(itemsOf(t, s.must(t, get(allPods+"?limit=10")))), 10)
	expect.Equal(t, "the server's own list", len(itemsOf(t, s.must(t, get(allPods+"?user="+user.APIServerUser)))), batchedPods+50)
	expect.Equal(t, "answers so far", len(answers), 0)

	close(release)
	for range waiters {
		expect.NoError(t, <-answers)
	}
	expect.Equal(t, "what is left", len(itemsOf(t, s.must(t, get(allPods)))), batchedPods)
}

// One of the waiting lists is too large to be held packed, and the other only to be encoded.
func TestAListThatWaitsForMemoryLeavesItsPlaceAtEtcd(t *testing.T) {
	if delegated(t) {
		return
	}
	etcd, holding, release := testenv.StartEtcd(t), make(chan struct{}), make(chan struct{})
	seedBatches(etcd)
	proxy := testenv.StartProxy(t, etcd.Members[0])
	s := startPods(t, crowsnest, proxy.Transport(), withUsers, withCache(cacher.WithMemoryBudget(tinyBudget), cacher.WithMaxFallbackScans(1), impatient),
		withOwnList(func(ctx context.Context) {
			if isGuest(ctx) {
				close(holding)
				<-release
			}
		})).filled(t)
	defer proxy.HoldWatches()()
	noise := noisyPods(20, 400_000)
	for _, pod := range noise {
		pod.Namespace = "b"
	}
	seedPods(etcd, noise)

	var clients sync.WaitGroup
	for i, path := range []string{podsIn("a") + "?user=guest", podsIn("b"), podsIn("a")} {
		clients.Go(func() {
			a, err := s.succeed(t.Context(), get(path))
			if got, want := strings.Count(a.Body, `"name":"pod-`), []int{batchedPods, len(noise), batchedPods}[i]; err != nil || got != want {
				t.Errorf("%s: %d items of %d, and %v", path, got, want, err)
			}
		})
		<-holding
		s.awaitSum(t, "crowsnest_list_waits_total", float64(i))
	}
	expect.Equal(t, "a small list", len(itemsOf(t, s.must(t, get(podsIn("a")+"?labelSelector=tenth%3D1")))), batchedPods/10)
	close(release)
	clients.Wait()
}

// https://github.com/kubernetes/kubernetes/issues/141542
func TestAClientThatStopsReadingLosesItsSeatsAndItsTurn(t *testing.T) {
	if delegated(t) {
		return
	}
	etcd, log := testenv.StartEtcd(t), &auditLog{}
	seedPods(etcd, noisyPods(50, 400_000))
	s := startPods(t, crowsnest, etcd.Transport(), withFairness(t), withCache(cacher.WithMemoryBudget(tinyBudget)),
		func(s *podSetup) {
			s.config.AuditBackend, s.config.AuditPolicyRuleEvaluator = log, log
			withGroup(s, user.AllAuthenticated)
		})
	s.await(t, "/readyz")
	plainHTTP := httptest.NewServer(s.handler)
	t.Cleanup(plainHTTP.Close)
	http1 := &server{config: new(*s.config), client: plainHTTP.Client()}
	http1.config.Host = plainHTTP.URL

	for _, c := range []struct {
		via  *server
		user string
	}{{s.server, "owner"}, {s.server, "auditor"}, {http1, "auditor"}} {
		// On a busy machine the time can be up before the first byte. That gives 504, or, as on stock,
		// a reset if the handler has written what the server has yet to send.
		for timeout, code := time.Second, 0; code != http.StatusOK; timeout *= 2 {
			deadline := time.Now().Add(timeout)
			h, body, err := c.via.send(t.Context(), get(fmt.Sprintf("%s?timeout=%s&user=%s", allPods, timeout, c.user)))
			if err != nil && time.Now().After(deadline) {
				continue
			}
			expect.NoError(t, err)
			defer func() { _ = body.Close() }()
			code = h.Code
		}
		// The scrape has one of its own.
		s.awaitSum(t, `apiserver_flowcontrol_current_executing_seats{.*priority_level="catch-all"`, 1)
	}

	// This one has time to spare, but another list is waiting for its turn.
	_, body, err := s.send(t.Context(), get(allPods+"?user=auditor"))
	expect.NoError(t, err)
	defer func() { _ = body.Close() }()
	waits := s.scrape(t).sum("crowsnest_list_waits_total")
	expect.Equal(t, "items for the next in turn", len(itemsOf(t, s.must(t, get(allPods+"?limit=5&user=auditor&timeout=40s")))), 5)
	expect.Equal(t, "its waits", s.scrape(t).sum("crowsnest_list_waits_total")-waits, 1)
	if _, err := io.Copy(io.Discard, body); err == nil {
		t.Error("the list that was not read has come whole")
	}
	log.expectNoPanic(t)
}

// One large object is written again and again, for a watcher that gets only its metadata.
func TestSmallFramesOfLargeObjectsStayInTheBudget(t *testing.T) {
	if delegated(t) {
		return
	}
	const budget, writes, size = 16 << 20, 200, 300_000
	etcd := testenv.StartEtcd(t)
	s := startPods(t, crowsnest, etcd.Transport(), withCache(cacher.WithMemoryBudget(budget))).filled(t)
	w := s.watch(t, request{path: allPods + "?watch=true", accept: "application/json" + asMetadata})
	for range writes {
		seedPods(etcd, noisyPods(1, size))
		w.next(t)
		m := s.cache.Status().Memory
		expect.AtMost(t, "bytes under the budget", m.History+m.Frames+m.Snapshots+m.Incoming, budget+2*size)
	}
	// The cache's part of the heap is what goes with the server. etcd's would vary by a batch that it has yet to commit.
	etcd.Stop()
	held := liveHeap()
	w.close()
	s.stop()
	if freed := held - liveHeap(); freed < budget/2 || freed > budget*5/4 {
		t.Errorf("the cache held %d bytes of heap", freed)
	}
}
