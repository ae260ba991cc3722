package cases

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

// incompressible returns a Pod with about size bytes of content that no packing can shrink.
func incompressible(id string, size int) *example.Pod {
	noise := make([]byte, size*3/4)
	_, _ = rand.Read(noise) // never fails
	pod := testenv.Pod(id)
	pod.Annotations = map[string]string{"noise": base64.StdEncoding.EncodeToString(noise)}
	return pod
}

// https://github.com/kubernetes/kubernetes/issues/121438
func TestSlowWatchersAreKilledAndDelayOthers(t *testing.T) {
	const budget, burst, large = 8 << 20, 1000, 128 << 10
	s := newSoloScene(t)
	r := s.open(cacher.WithMemoryBudget(budget), patient)
	start := s.etcd.Revision()
	healthy, paused, dead := r.watchNow(t, testenv.Query{}), r.watchNow(t, testenv.Query{}), r.watchNow(t, testenv.Query{})
	// A watcher that falls behind while it is still starting does not count as lagging.
	testenv.Eventually(t, func() error {
		if live := r.metric(t, "crowsnest_watchers", "state", "live"); live != 3 {
			return fmt.Errorf("%v watchers are live", live)
		}
		return nil
	})
	// The healthy watcher gets each event before the next is written, whatever the others do.
	write := func(n, size int) (last int64) {
		for range n {
			last = s.etcd.Seed(s.pods, []*example.Pod{incompressible("ns/a", size)})
			expect.NoError(t, expectEveryRevision(healthy, last, last))
		}
		return last
	}

	last := write(burst, 100)
	expect.Equal(t, "lagging watchers", r.status().LaggingWatchers, 2)
	expect.NoError(t, expectEveryRevision(paused, start+1, last))

	// Twice the budget passes by, which the paused watcher now keeps up with.
	for range 2 * budget / large / 8 {
		from := last + 1
		last = write(8, large)
		expect.NoError(t, expectEveryRevision(paused, from, last))
		awaitApplied(t, r)
		expect.AtMost(t, "bytes under the budget", budgeted(r.status().Memory), budget)
	}
	for want := start + 1; ; want++ {
		event, err := dead.Next()
		if err != nil {
			testenv.ExpectStatus(t, err, http.StatusGone)
			break
		}
		expect.Equal(t, "revision of an event that waited for the dead watcher", testenv.Revision(event.Pod), want)
	}
	awaitWatchers(t, r, 2)
}

func TestWatchersAreLimitedAndFreedWithoutStop(t *testing.T) {
	const limit = 90
	s := newScene(t)
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", 500, 0))
	r := s.open(cacher.WithMaxWatchers(limit), patient)
	for round := range 2 {
		// None is ever read: a third is stuck in its initial events, a third falls behind, a third has nothing to get.
		now := testenv.RV(s.etcd.Revision())
		queries := []testenv.Query{testenv.Query{}.WatchList(), {RV: now}, {RV: now, Namespace: "quiet"}}
		// Callers in the process have no limit, so these come from a server that does not authenticate.
		ctx, vanish := context.WithCancel(request.WithRequestInfo(t.Context(), &request.RequestInfo{}))
		for i := range limit {
			// A watcher of the round before leaves the count a moment before it gives up its place.
			testenv.Eventually(t, func() error {
				_, err := r.WatchPods(ctx, queries[i%len(queries)])
				if round == 0 || !apierrors.IsTooManyRequests(err) {
					expect.NoError(t, err)
				}
				return err
			})
		}
		awaitCached(t, r.Store, s.etcd.Seed(s.pods, testenv.ManyPods("ns", 500, 0)))

		_, err := r.WatchPods(ctx, testenv.Query{})
		expect.Contains(t, "the refusal", testenv.ExpectStatus(t, err, http.StatusTooManyRequests).Message, fmt.Sprint(limit, " watchers"))
		if _, ok := apierrors.SuggestsClientDelay(err); !ok {
			t.Errorf("%v has no Retry-After", err)
		}
		s.etcd.ExpectCurrent(t, r.Store)
		vanish()
		awaitWatchers(t, r, 0)
	}
}

func TestFloodOfSelectorsIsServedUnindexed(t *testing.T) {
	const selectors, maxIndexes = 300, 4
	s := newScene(t)
	pods := testenv.ManyPods("ns", selectors, 0)
	for i, pod := range pods {
		testenv.SetLabels(fmt.Sprintf("label-%d=yes", i))(pod)
	}
	s.etcd.Seed(s.pods, pods)
	all, r := s.state(), s.open(patient)
	scans := s.proxy.Counts().Scans

	for i, pod := range pods {
		q, want := testenv.Query{Labels: fmt.Sprintf("label-%d=yes", i)}, testenv.State{testenv.ID(pod): all[testenv.ID(pod)]}
		expect.NoError(t, testenv.StateOf(r.MustList(t, q)).Equal(want))
		state, _ := r.MustWatch(t, q.WatchList()).MustInitial(t)
		expect.NoError(t, state.Equal(want))
	}
	expect.Equal(t, "indexes", r.status().Indexes, maxIndexes)
	expect.Equal(t, "scans of etcd", s.proxy.Counts().Scans, scans)
}

// encoder stands in for the HTTP handler's: it has events encode themselves, and counts the work.
type encoder struct{ encodes atomic.Int64 }

// send reads a watch-list's initial events in an encoding, and returns how many there were.
func (e *encoder) send(stream testenv.Stream, encoding runtime.Identifier, w io.Writer) (sent int, err error) {
	encode := func(obj runtime.Object, w io.Writer) error {
		e.encodes.Add(1)
		return testenv.ProtobufCodec.Encode(obj, w)
	}
	silence := time.NewTimer(testenv.Timeout)
	defer silence.Stop()
	for ; err == nil; sent++ {
		silence.Reset(testenv.Timeout)
		select {
		case event := <-stream.ResultChan():
			cacheable, ok := event.Object.(runtime.CacheableObject)
			if event.Type == watch.Bookmark {
				return sent, nil
			} else if !ok {
				return sent, fmt.Errorf("got %q %v", event.Type, event.Object)
			}
			err = cacheable.CacheEncode(encoding, encode, w)
		case <-silence.C:
			err = fmt.Errorf("the watch fell silent after %d events", sent)
		}
	}
	return sent, err
}

func TestFloodOfEncodingsStaysWithinTheBudget(t *testing.T) {
	const objects, size, budget, encodings = 200, 4 << 10, 4 << 20, 50
	s := newScene(t)
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", objects, size))
	r := s.open(cacher.WithMemoryBudget(budget))
	var e encoder
	for i := range encodings {
		stream := r.MustWatch(t, testenv.Query{RV: "0"}.WatchList())
		sent, err := e.send(stream, runtime.Identifier(fmt.Sprint("encoding-", i)), io.Discard)
		expect.NoError(t, err)
		stream.Stop()
		expect.Equal(t, "events", sent, objects)
		expect.AtMost(t, "bytes under the budget", budgeted(r.status().Memory), budget)
	}
	expect.Equal(t, "encodes", e.encodes.Load(), objects*encodings)
}

// https://github.com/kubernetes/kubernetes/issues/138728
func TestMassWatchListStarvesIngestionAndRepeatsEncoding(t *testing.T) {
	const objects, clients = 50_000, 50
	s := newScene(t)
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", objects, 0))
	r := s.open(patient, cacher.WithMemoryBudget(1<<30), func(s *settings.Settings) { s.EncodedIdle = time.Hour })
	live := r.watchNow(t, testenv.Query{Namespace: "live"})
	scans := s.proxy.Counts().Scans

	streams := make([]testenv.Stream, clients)
	for i := range streams {
		streams[i] = r.MustWatch(t, testenv.Query{Namespace: "ns"}.WatchList())
	}
	// Every client is in the middle of its initial events, and none is reading.
	live.Expect(t, watch.Added, r.MustCreate(t, testenv.Pod("live/a")))

	var e encoder
	var reading sync.WaitGroup
	defer reading.Wait()
	for _, stream := range streams {
		reading.Go(func() {
			if sent, err := e.send(stream, "protobuf", io.Discard); err != nil || sent != objects {
				t.Errorf("a client got %d of %d objects: %v", sent, objects, err)
			}
		})
	}
	for range 20 {
		live.Expect(t, watch.Modified, r.MustUpdate(t, "live/a", testenv.Touch))
	}
	reading.Wait()
	expect.Equal(t, "encodes", e.encodes.Load(), objects)
	expect.Equal(t, "scans of etcd", s.proxy.Counts().Scans, scans)
}
