package dropin

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"strings"
	"testing"

	"github.com/spf13/pflag"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// expectAborted reads a response as it is on the wire, where only HTTP itself can tell that it is not whole.
func (s *server) expectAborted(t *testing.T, r request) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Timeout)
	defer cancel()
	h, body, err := s.send(ctx, r)
	expect.NoError(t, err)
	defer func() { _ = body.Close() }()
	if zipped, ok := body.(*gunzip); ok {
		body = zipped.ReadCloser
	}
	if n, err := io.Copy(io.Discard, body); err == nil || ctx.Err() != nil || h.Code != http.StatusOK {
		t.Errorf("%v: status %d, and %d bytes ended with %v; want an aborted 200", r, h.Code, n, err)
	}
}

// expectBrokenOff expects a watch to end with an error that makes its client start over.
func (s *server) expectBrokenOff(t *testing.T, r request) {
	t.Helper()
	events := strings.Split(strings.TrimSpace(s.must(t, r).Body), "\n")
	last := decode[struct {
		Type   watch.EventType
		Object metav1.Status
	}](t, events[len(events)-1])
	expect.Equal(t, "the last event", fmt.Sprint(last.Type, " ", last.Object.Code), "ERROR 410")
}

func TestAFailureInMidResponseAbortsIt(t *testing.T) {
	t.Parallel()
	// The last Pod is in the second stage.
	etcd, converted, pods := testenv.StartEtcd(t), &conversions{}, noisyPods(20, 500_000)
	seedPods(etcd, pods)
	s := startPods(t, crowsnest, etcd.Transport(), converted.install)
	s.await(t, "/readyz")
	failAt := func(i int, fail func() error) {
		converted.set(func(pod *examplev1.Pod) error {
			if pod.Name == pods[i].Name {
				return fail()
			}
			return nil
		})
	}
	refuse := func() error { return errors.New("this Pod cannot be converted") }

	// Before anything has been sent, the ordinary path gives its own answer.
	failAt(0, refuse)
	a, err := s.do(t.Context(), zipped(allPods))
	expect.NoError(t, err)
	expect.Equal(t, "status", a.Head.Code, http.StatusInternalServerError)
	expect.Contains(t, "the answer", a.Body, "this Pod cannot be converted")

	last := len(pods) - 1
	for _, fail := range []func() error{refuse, func() error { panic("this Pod is too much") }} {
		failAt(last, fail)
		for _, r := range []request{get(allPods), zipped(allPods)} {
			s.expectAborted(t, r)
		}
		for _, r := range []request{get(allPods + "?watch=true"), zipped(allPods + watchList)} {
			s.expectBrokenOff(t, r)
		}
	}

	release := make(chan struct{})
	failAt(last, func() error { <-release; return nil })
	testenv.Eventually(t, func() error {
		// On a busy machine the time can be up before the first byte.
		a, err := s.do(t.Context(), get(allPods+"?timeout=500ms"))
		if err == nil && a.Head.Code == http.StatusOK {
			t.Fatalf("a list that timed out came whole, with %d bytes", len(a.Body))
		}
		if err == nil {
			return fmt.Errorf("%.100v", a)
		}
		return nil
	})
	close(release)

	// None of that was the shared bytes' fault.
	expect.Equal(t, "items afterwards", len(itemsOf(t, s.must(t, zipped(allPods)))), len(pods))
	expect.Equal(t, "sharing stopped", s.cache.Status().Resources[0].SharingStopped, false)
}

func liveHeap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // empties the pools
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestStalledClientsHoldLittleAndDelayNobody(t *testing.T) {
	if delegated(t) {
		return
	}
	const count, size, clients = 100, 400_000, 4
	etcd, converted := testenv.StartEtcd(t), &conversions{}
	seedPods(etcd, noisyPods(count, size))
	// With this budget nothing is kept, so each client has only its own.
	s := startPods(t, crowsnest, etcd.Transport(), converted.install, withCache(cacher.WithMemoryBudget(tinyBudget)))
	s.await(t, "/readyz")
	goroutines, before := restingGoroutines(t), liveHeap()

	ctx, vanish := context.WithCancel(t.Context())
	defer vanish()
	for _, r := range [clients]request{get(allPods), zipped(allPods), get(allPods + "?watch=true"), zipped(allPods + watchList)} {
		_, body, err := s.send(ctx, r)
		expect.NoError(t, err)
		_, err = body.Read(make([]byte, 1))
		expect.NoError(t, err)
	}
	expect.Equal(t, "items for another client", len(itemsOf(t, s.must(t, get(allPods+"?limit=25")))), 25)
	// Each has a stage of 8 MiB on the server, and HTTP/2's window of 4 MiB in the client.
	expectGrowth := func(limit int64) {
		t.Helper()
		testenv.Eventually(t, func() error {
			if grown := liveHeap() - before; grown > limit {
				return fmt.Errorf("the heap has grown by %d MiB, want at most %d", grown>>20, limit>>20)
			}
			return nil
		})
	}
	expectGrowth(clients * 16 << 20)
	expect.AtMost(t, "Pods encoded", converted.count.Load(), clients*count/2)

	vanish()
	expectGrowth(4 << 20)
	testenv.Eventually(t, func() error {
		if now := libraryGoroutines(); len(now) > goroutines {
			return fmt.Errorf("%d goroutines before the clients, and now:\n%s", goroutines, strings.Join(now, "\n\n"))
		}
		return nil
	})
}

func TestAMismatchEndsSharing(t *testing.T) {
	if delegated(t) {
		return
	}
	etcd := testenv.StartEtcd(t)
	seedPods(etcd, testenv.ManyPods("a", 100, 2000))
	for i, r := range []request{get(allPods), zipped(allPods), zipped(allPods + watchList)} {
		converted := &conversions{}
		s := startPods(t, crowsnest, etcd.Transport(), converted.install, withCache(checkEvery(100)))
		s.await(t, "/readyz")
		s.mustRead(t, r)
		expect.Equal(t, "Pods encoded to check a second response", converted.during(func() { s.mustRead(t, r) }), 1)

		converted.set(func(pod *examplev1.Pod) error { pod.Spec.Hostname = "changed"; return nil })
		if strings.Contains(r.path, "watch") {
			s.expectBrokenOff(t, r)
		}
		expect.Equal(t, "Pods as the encoder now has them", strings.Count(s.mustRead(t, r).Body, "changed"), 100)
		expect.Equal(t, "Pods encoded for a later list", converted.during(func() { s.must(t, get(allPods)) }), 100)
		expect.Contains(t, "the status view", s.must(t, get(cacher.StatusPath)).Body, `"sharingStopped": true`)
		expect.Equal(t, "log lines", len(testenv.Logged("Stopped sharing bytes", "pods", "/a/pod-")), i+1)
		expect.Equal(t, "mismatches", s.scrape(t).sum("crowsnest_shared_mismatches_total"), float64(i+1))
	}
}

func TestOneFlagTurnsSharingOff(t *testing.T) {
	t.Parallel()
	options, flags := cacher.NewOptions(), pflag.NewFlagSet("", pflag.ContinueOnError)
	options.AddFlags(flags)
	expect.NoError(t, flags.Parse([]string{"--crowsnest-shared-bytes=false"}))
	etcd, converted := testenv.StartEtcd(t), &conversions{}
	seedPods(etcd, testenv.ManyPods("a", 10, 0))
	s := startPods(t, crowsnest, etcd.Transport(), converted.install, withCache(options.Option())).filled(t)
	expect.Equal(t, "Pods encoded for a second list", converted.during(func() { s.must(t, zipped(allPods)) }), 10)
	expect.Equal(t, "shared bytes", s.cache.Status().Memory.Shared, 0)
}

func TestNoFormatEndsSharing(t *testing.T) {
	t.Parallel()
	etcd := testenv.StartEtcd(t)
	seedPods(etcd, testenv.ManyPods("a", 50, 100))
	s, theirs := startPods(t, crowsnest, etcd.Transport(), withCache(checkEvery(1))).filled(t), startPods(t, stock, etcd.Transport()).filled(t)
	for _, mediaType := range []string{"application/json", "application/yaml", "application/vnd.kubernetes.protobuf", "*/*"} {
		for _, kind := range []string{"PartialObjectMetadataList", "PartialObjectMetadata", "Table"} {
			for _, version := range []string{"v1", "v1beta1", "v2"} {
				for _, query := range []string{"", "?limit=7"} {
					r := get(allPods + query)
					r.accept = fmt.Sprintf("%s;as=%s;g=meta.k8s.io;v=%s", mediaType, kind, version)
					got, err := s.do(t.Context(), r)
					expect.NoError(t, err)
					want, err := theirs.do(t.Context(), r)
					expect.NoError(t, err)
					expectSame(t, r, got, want)
				}
			}
		}
	}
	expect.Equal(t, "sharing stopped", s.cache.Status().Resources[0].SharingStopped, false)
}
