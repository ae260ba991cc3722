package dropin

import (
	"fmt"
	"io"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// incomparable matches the series that are not meant to move as on stock.
var incomparable = regexp.MustCompile(strings.Join([]string{
	// These differ between two runs of one server: times, gauges, and the scrapes themselves.
	`_(seconds|time)_sum|_read_wait_|_current_|_storage_size_|_resource_version|subresource="/|_filter_duration_`,
	// These differ on purpose.
	`_response_sizes_sum.*verb="WATCH"`, // the two servers compress differently
	`_list_fetched_objects_`,            // lacks the objects that a selector has passed over
	`_watch_events_dispatch_duration_`,  // has stages that only stock has
}, "|"))

// TestRequestMetricsAreStocks makes the same requests of both servers, one after the other.
func TestRequestMetricsAreStocks(t *testing.T) {
	if delegated(t) {
		return
	}
	withEveryFormat(t)
	wantMoved := startMetered(t, stock).work(t)
	expect.Equal(t, "what the series have moved by", startMetered(t, crowsnest).work(t), wantMoved)
	for _, name := range []string{"request_total", "response_sizes_sum", "request_sli_duration_seconds_count", "watch_events_sizes_sum", "watch_events_total"} {
		if wantMoved.sum("apiserver_"+name) == 0 {
			t.Errorf("apiserver_%s has not moved", name)
		}
	}
}

// These are for the whole process, as the series are.
var watchesOpened, cachesFilled atomic.Int64

type metered struct {
	*podServer
	beforeFill int64
}

func startMetered(t *testing.T, b backend) metered {
	etcd := testenv.StartEtcd(t)
	seedBatches(etcd)
	beforeFill := etcd.WriteElsewhere(1) - 1
	s := startPods(t, b, etcd.Transport(), func(s *podSetup) { s.etcd.StorageConfig.CountMetricPollPeriod = 0 }).filled(t)
	// A cache serves before it has counted its fill.
	s.awaitSum(t, "apiserver_watch_cache_initialization_duration_seconds_count", float64(cachesFilled.Add(1)))
	return metered{s, beforeFill}
}

// settled returns a scrape that has counted every watch and every event, which happens just after each has ended or been delivered.
func (m metered) settled(t *testing.T) samples {
	m.awaitSum(t, "apiserver_longrunning_requests", 0)
	m.awaitSum(t, `apiserver_response_sizes_count.*"WATCH"`, float64(watchesOpened.Load()))
	var last samples
	testenv.Eventually(t, func() error {
		last = m.scrape(t)
		received, dispatched := last.sum("apiserver_watch_cache_events_received_total"), last.sum("apiserver_watch_cache_events_dispatched_total")
		if received != dispatched {
			return fmt.Errorf("%v events are received and %v dispatched", received, dispatched)
		}
		return nil
	})
	return last
}

// work returns how far it has moved the series.
func (m metered) work(t *testing.T) samples {
	defer m.stop()
	before := m.settled(t)
	for i, r := range everyFormat() {
		m.must(t, put(newPod("b", "changing", i)))
		r.path, r.gzip = allPods+"?"+r.path, false
		m.must(t, r)
		r.path += "limit=7"
		m.must(t, r)
	}
	m.must(t, request{method: http.MethodDelete, path: podsIn("a") + "?labelSelector=tenth%3D2"})
	m.must(t, get(podPath("a", "pod-00001")))
	m.must(t, get(fmt.Sprint(allPods, "?resourceVersionMatch=Exact&resourceVersion=", m.beforeFill)))
	for _, accept := range []string{runtime.ContentTypeJSON, runtime.ContentTypeProtobuf} {
		for _, gzip := range []bool{false, true} {
			m.settled(t) // or the watch before could get this one's event
			watchesOpened.Add(1)
			w := m.watch(t, request{path: allPods + watchList, accept: accept, gzip: gzip})
			for range batchedPods*9/10 + 2 {
				w.next(t)
			}
			m.must(t, mergePatch(podPath("b", "changing"), fmt.Sprintf(`{"spec":{"hostname":"%s-%t"}}`, accept, gzip)))
			w.next(t)
			w.close()
		}
	}
	moved := m.settled(t)
	maps.DeleteFunc(moved, func(series string, value float64) bool {
		return !strings.HasPrefix(series, "apiserver_") || incomparable.MatchString(series) || value == before[series]
	})
	for series := range moved {
		moved[series] -= before[series]
	}
	return moved
}

func TestAListThatStartsOverIsCountedOnce(t *testing.T) {
	if delegated(t) {
		return
	}
	s := startBatched(t, withTables(func(table *metav1.Table) { slices.Reverse(table.Rows) }))
	a := s.must(t, request{path: allPods, accept: asTable})
	s.awaitSum(t, `apiserver_response_sizes_sum{.*resource="pods"`, float64(len(a.Body)))
	s.awaitSum(t, `apiserver_request_total{.*resource="pods"`, 1)
	s.awaitSum(t, `crowsnest_shared_reads_total{.*outcome="repeated"`, 1)
}

// The two servers compress differently, but each records what it has sent.
func TestACompressedListIsRecordedAsSent(t *testing.T) {
	if delegated(t) {
		return
	}
	s := startBatched(t)
	_, body, err := s.send(t.Context(), zipped(allPods))
	expect.NoError(t, err)
	defer func() { _ = body.Close() }()
	sent, err := io.Copy(io.Discard, body.(*gunzip).ReadCloser)
	expect.NoError(t, err)
	s.awaitSum(t, `apiserver_response_sizes_sum{.*resource="pods"`, float64(sent))
}
