package dropin

import (
	"fmt"
	"maps"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"sigs.k8s.io/yaml"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

// storageSeries matches the names of what stock's cacher, store and etcd client record.
const storageSeries = `etcd_|grpc_client_|watch_cache_|apiserver_(watch_cache|cache_list|storage_|init_events|terminated_watchers|watch_shards|watch_filtered|watch_events_dispatch|resource_)`

// keptSeries move with either backend.
var keptSeries = []string{
	"apiserver_cache_list_fetched_objects_total",
	"apiserver_cache_list_returned_objects_total",
	"apiserver_cache_list_total",
	"apiserver_init_events_total",
	"apiserver_resource_objects",
	"apiserver_resource_size_estimate_bytes",
	"apiserver_storage_events_received_total",
	"apiserver_storage_list_duration_seconds_count",
	"apiserver_storage_list_fetched_objects_total",
	"apiserver_storage_list_returned_objects_total",
	"apiserver_storage_list_total",
	"apiserver_storage_size_bytes",
	"apiserver_watch_cache_consistent_read_total",
	"apiserver_watch_cache_events_dispatched_total",
	"apiserver_watch_cache_events_received_total",
	"apiserver_watch_cache_initialization_duration_seconds_count",
	"apiserver_watch_cache_initializations_total",
	"apiserver_watch_cache_read_wait_seconds_count",
	"apiserver_watch_cache_resource_version",
	"apiserver_watch_filtered_events_total",
	"apiserver_watch_shards_total",
	"etcd_bookmark_total",
	"etcd_request_duration_seconds_count",
	"etcd_request_errors_total",
	"etcd_requests_total",
	"grpc_client_handled_total",
	"grpc_client_msg_received_total",
	"grpc_client_msg_sent_total",
	"grpc_client_started_total",
	"watch_cache_capacity",
}

// quietSeries move only with stock.
var quietSeries = []string{
	"apiserver_watch_events_dispatch_duration_seconds_count",
	"watch_cache_capacity_increase_total",
}

// chanceSeries move if a watcher is slow or the server runs for long, and deprecated ones may be hidden.
var chanceSeries = regexp.MustCompile(`_sum$|stall|skipped_events|capacity_decrease|consistency_checks|^etcd_bookmark_counts$|^apiserver_storage_objects$`)

// moved returns the names of the storage series that have left zero.
func moved(scraped samples) []string {
	names := map[string]bool{}
	for _, series := range scraped.named(storageSeries) {
		if name, _, _ := strings.Cut(series, "{"); scraped[series] != 0 && !chanceSeries.MatchString(name) {
			names[name] = true
		}
	}
	return slices.Sorted(maps.Keys(names))
}

// TestStockSeries gives each backend the same work in a fresh process.
func TestStockSeries(t *testing.T) {
	t.Parallel()
	for b, want := range map[backend][]string{stock: slices.Concat(keptSeries, quietSeries), crowsnest: keptSeries} {
		t.Run(string(b), func(t *testing.T) {
			if delegated(t) {
				return
			}
			etcd := testenv.StartEtcd(t)
			s := startPods(t, b, etcd.Transport(), func(s *podSetup) {
				s.etcd.StorageConfig.CountMetricPollPeriod = 100 * time.Millisecond
			}).filled(t)
			everydayWork(t, s, etcd)
			testenv.Eventually(t, func() error {
				if diff := cmp.Diff(slices.Sorted(slices.Values(want)), moved(s.scrape(t))); diff != "" {
					return fmt.Errorf("-want +moved:\n%s", diff)
				}
				return nil
			})
		})
	}
}

func everydayWork(t *testing.T, s *podServer, etcd *testenv.Etcd) {
	s.must(t, put(newPod("a", "first", 0)))
	w := s.watch(t, get(allPods+"?watch=true&"+watchListArgs))
	w.expect(t, "ADDED first", "BOOKMARK")
	for _, shard := range shards {
		s.watch(t, get(allPods+"?watch=true&"+shard))
	}
	// These are more than stock's history starts with room for.
	for i := range 110 {
		s.must(t, put(newPod("a", fmt.Sprint("pod-", i), 0)))
		w.expect(t, fmt.Sprint("ADDED pod-", i))
	}
	s.must(t, mergePatch(podPath("a", "first"), `{"spec":{"nodeName":"n"}}`))
	s.must(t, get(podPath("a", "first")))
	s.must(t, request{method: http.MethodDelete, path: podPath("a", "first")})
	// A heartbeat may spare one of these lists its wait for the cache.
	for range 2 {
		etcd.WriteElsewhere(1)
		s.must(t, get(allPods+"?fieldSelector=spec.nodeName%3D"))
	}
	s.failAtEtcd(t, etcd)
}

// failAtEtcd lists at a compacted revision. The cache answers until it hears of the compaction, and then etcd refuses.
func (s *podServer) failAtEtcd(t *testing.T, etcd *testenv.Etcd) {
	t.Helper()
	etcd.Compact(etcd.WriteElsewhere(1))
	testenv.Eventually(t, func() error {
		a, err := s.do(t.Context(), get(allPods+"?resourceVersionMatch=Exact&resourceVersion=2"))
		if err == nil && a.Head.Code != http.StatusGone {
			err = fmt.Errorf("a list at a compacted revision: %.100v", a)
		}
		return err
	})
}

// TestOwnSeries brings about what each of our series reports.
func TestOwnSeries(t *testing.T) {
	if delegated(t) {
		return
	}
	etcd := testenv.StartEtcd(t)
	proxy := testenv.StartProxy(t, etcd.Members[0])
	beforeFill := etcd.WriteElsewhere(1)
	etcd.WriteElsewhere(1)
	const budget = 64 << 20
	s := startPods(t, wrapOnly, proxy.Transport(), func(s *podSetup) {
		s.cache = []cacher.Option{cacher.WithMemoryBudget(budget), cacher.WithMaxWatchers(3), cacher.WithBackfillRevisions(1000), func(s *settings.Settings) {
			s.EncodedIdle, s.DecodePatience = time.Hour, 0
		}}
	}).filled(t)
	await := func(pattern, want string, ok func(float64) bool, meanwhile ...func()) {
		t.Helper()
		testenv.Eventually(t, func() error {
			for _, f := range meanwhile {
				f()
			}
			now := s.scrape(t)
			if len(now.named(pattern)) == 0 || !ok(now.sum(pattern)) {
				return fmt.Errorf("%s: %v add up to %v, want %s", pattern, now.named(pattern), now.sum(pattern), want)
			}
			return nil
		})
	}
	equals := func(pattern string, want float64) {
		t.Helper()
		await(pattern, fmt.Sprint(want), func(v float64) bool { return v == want })
	}
	rises := func(pattern string, meanwhile ...func()) {
		t.Helper()
		await(pattern, "more than 0", func(v float64) bool { return v > 0 }, meanwhile...)
	}

	equals(`crowsnest_ready{group="example.apiserver.k8s.io",resource="pods"}`, 1)
	equals(`crowsnest_memory_budget_bytes`, budget)
	equals(`crowsnest_behind`, 0)

	s.must(t, put(newPod("a", "x", 0)))
	s.must(t, put(newPod("a", "x", 1)))
	var watches []*stream
	for range 3 {
		s.must(t, get(allPods))
		w := s.watch(t, get(fmt.Sprint(allPods, "?watch=true&resourceVersion=", beforeFill)))
		w.expect(t, "ADDED x", "MODIFIED x")
		watches = append(watches, w)
	}
	equals(`crowsnest_backfills_total{.*result="complete"`, 1)
	equals(`crowsnest_watchers{.*state="live"`, 3)
	equals(`crowsnest_form_lookups_total{.*kind="frame".*result="miss"`, 2)
	equals(`crowsnest_form_lookups_total{.*kind="frame".*result="hit"`, 4)
	rises(`crowsnest_form_lookups_total{.*kind="decoded".*result="miss"`)
	// Decoded objects exist only while a list is being sent.
	equals(`crowsnest_form_lookups_total{.*kind="decoded".*result="hit"`, 0)
	equals(`crowsnest_memory_bytes{.*kind="decoded"`, 0)
	for _, kind := range []string{"entries", "history", "frames"} {
		rises(`crowsnest_memory_bytes{.*kind="` + kind + `"`)
	}

	_, err := s.do(t.Context(), get(allPods+"?watch=true"))
	expect.NoError(t, err)
	equals(`crowsnest_refusals_total{.*reason="watchers"`, 1)

	// The watcher that is left reads no more, and in the end its connection's buffers are full.
	watches[1].close()
	watches[2].close()
	for i := range 30 {
		s.must(t, put(newPod("a", "x", 200_000+i)))
	}
	rises(`crowsnest_watchers{.*state="lagging"`, func() {
		for i := range 20 {
			s.must(t, put(newPod("a", "x", i)))
		}
	})
	rises(`apiserver_watch_cache_watcher_stalls_total`)
	watches[0].close()
	equals(`crowsnest_watchers{`, 0)

	etcd.Put(podKeys+"b/broken", "not a Pod")
	equals(`crowsnest_unreadable_objects`, 1)
	rises(`apiserver_storage_decode_errors_total`)
	_, err = etcd.Client.Delete(t.Context(), podKeys+"b/broken")
	expect.NoError(t, err)
	equals(`crowsnest_unreadable_objects`, 0)

	release := proxy.HoldWatches()
	s.must(t, put(newPod("a", "unseen", 0)))
	s.must(t, get(allPods))
	rises(`crowsnest_fallback_scans_total`)
	equals(`crowsnest_behind`, 1)
	rises(`apiserver_watch_cache_consistent_read_total{fallback="true"`)

	etcd.Compact(etcd.WriteElsewhere(2))
	proxy.CutWatches()
	release()
	equals(`crowsnest_rebuilds_total{cause="compacted"`, 1)
	equals(`apiserver_watch_cache_initializations_total`, 2)
	equals(`crowsnest_ready`, 1)
	equals(`crowsnest_behind`, 0)

	t.Run("alerts name only series that exist", func(t *testing.T) { expectAlertSeries(t, s.scrape(t)) })
}

func TestAnUncachedResourceCountsRefusalsAndIsNotAnUnreadyCache(t *testing.T) {
	if delegated(t) {
		return
	}
	s := startPods(t, crowsnest, testenv.StartEtcd(t).Transport(), withCache(cacher.WithMaxWatchers(1)), func(s *podSetup) {
		s.etcd.EnableWatchCache = false
	}).filled(t)
	s.watch(t, get(allPods+"?watch=true"))
	_, err := s.do(t.Context(), get(allPods+"?watch=true"))
	expect.NoError(t, err)
	scraped := s.scrape(t)
	expect.Equal(t, "refusals", scraped.sum(`crowsnest_refusals_total{.*reason="watchers"`), 1)
	expect.Equal(t, "series of readiness", len(scraped.named(`crowsnest_ready`)), 0)
}

// selectorPattern finds metrics in an expression: names with an underscore that are not calls.
var selectorPattern = regexp.MustCompile(`\b([a-z]+_[a-z_]+)(?:\{([^}]*)\})?([^a-z_(]|$)`)

// groupingPattern finds the lists of labels in an expression, which are no metrics.
var groupingPattern = regexp.MustCompile(`\b(by|without) \([^)]*\)`)

func expectAlertSeries(t *testing.T, scraped samples) {
	text, err := os.ReadFile("../../docs/alerts/rules.yaml")
	expect.NoError(t, err)
	var file struct {
		Groups []struct {
			Rules []struct{ Alert, Expr string }
		}
	}
	expect.NoError(t, yaml.Unmarshal(text, &file))
	if len(file.Groups) == 0 {
		t.Fatal("found no rules")
	}
	for _, group := range file.Groups {
		for _, rule := range group.Rules {
			selectors := selectorPattern.FindAllStringSubmatch(groupingPattern.ReplaceAllString(rule.Expr, ""), -1)
			if len(selectors) == 0 {
				t.Errorf("%s names no metric", rule.Alert)
			}
			for _, selector := range selectors {
				// A value that an alert leaves out has to exist as well.
				labels := strings.ReplaceAll(selector[2], "!=", "=")
				if len(scraped.named(selector[1]+`($|{.*`+regexp.QuoteMeta(labels)+`)`)) == 0 {
					t.Errorf("%s: the server has no series %s{%s}", rule.Alert, selector[1], selector[2])
				}
			}
		}
	}
}
