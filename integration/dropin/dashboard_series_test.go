package dropin

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestDashboardNamesOnlySeriesThatExist(t *testing.T) {
	if delegated(t) {
		return
	}
	etcd := testenv.StartEtcd(t)
	s := startPods(t, crowsnest, etcd.Transport(), withCache(cacher.WithMaxWatchers(1))).filled(t)
	// The counters of shared reads, refusals and etcd's errors do not exist until they move.
	s.must(t, put(newPod("a", "x", 0)))
	s.must(t, get(allPods))
	s.watch(t, get(allPods+"?watch=true"))
	refused, err := s.do(t.Context(), get(allPods+"?watch=true"))
	expect.NoError(t, err)
	expect.Equal(t, "the status of a second watch", refused.Head.Code, http.StatusTooManyRequests)
	s.failAtEtcd(t, etcd)

	scraped := labelsOfMetrics(s.must(t, get("/metrics")).Body)
	for name, query := range readDashboard(t).queries(t) {
		for _, problem := range scraped.check(query) {
			t.Errorf("%s: %s", name, problem)
		}
	}
}

// metricLabels has the values of each label of each metric.
type metricLabels map[string]map[string][]string

var labelPair = regexp.MustCompile(`(\w+)\s*(=~|!~|!=|=)\s*"((?:[^"\\]|\\.)*)"`)

// labelsOfMetrics reads a scrape as Prometheus does, which adds the metric "up" and the labels job and instance.
func labelsOfMetrics(scrape string) metricLabels {
	all := metricLabels{}
	for line := range strings.Lines("up 1\n" + scrape) {
		if strings.HasPrefix(line, "#") {
			continue
		}
		metric := line[:strings.IndexAny(line, "{ ")]
		if all[metric] == nil {
			all[metric] = map[string][]string{"job": {"apiserver"}, "instance": {"replica"}}
		}
		for _, pair := range labelPair.FindAllStringSubmatch(line, -1) {
			all[metric][pair[1]] = append(all[metric][pair[1]], pair[3])
		}
	}
	return all
}

// check returns what a query names and the server lacks. A value that it leaves out has to exist as well.
func (m metricLabels) check(query dashboardQuery) (problems []string) {
	report := func(format string, args ...any) { problems = append(problems, fmt.Sprintf(format, args...)) }
	selectors, grouped := namesIn(query.expr)
	if len(selectors) == 0 {
		report("it names no metric")
	}
	for _, label := range query.shown {
		if strings.Contains(query.expr, "sum") && !slices.Contains(grouped, label) {
			report("its sum drops the label %s, which is shown", label)
		}
	}
	for _, s := range selectors {
		labels := m[s.metric]
		if labels == nil {
			report("the server has no metric %s", s.metric)
			continue
		}
		for _, label := range slices.Concat(grouped, query.shown) {
			if labels[label] == nil {
				report("%s has no label %s", s.metric, label)
			}
		}
		for _, matcher := range labelPair.FindAllStringSubmatch(s.matchers, -1) {
			patterns := []string{regexp.QuoteMeta(matcher[3])}
			if strings.Contains(matcher[2], "~") {
				patterns = strings.Split(matcher[3], "|")
			}
			for _, pattern := range patterns {
				if !slices.ContainsFunc(labels[matcher[1]], regexp.MustCompile("^"+pattern+"$").MatchString) {
					report("%s has no series with %s=%q", s.metric, matcher[1], pattern)
				}
			}
		}
	}
	return problems
}

type seriesSelector struct{ metric, matchers string }

var (
	labelList = regexp.MustCompile(`\b(?:by|without|on|ignoring|group_left|group_right)\s*\(([^)]*)\)`)
	// promQLWord matches a name, with the matchers or the bracket that follow it. It skips variables and durations.
	promQLWord     = regexp.MustCompile(`\$\w+|\b([a-zA-Z_][\w:]*)\s*(?:\{([^}]*)\}|(\())?`)
	promQLKeywords = []string{"and", "bool", "offset", "or", "unless"}
)

// namesIn returns the selectors of an expression, and the labels by which it groups or joins.
// Any word that is no call or keyword counts as a metric, so one that it does not know fails the test.
func namesIn(expr string) (selectors []seriesSelector, grouped []string) {
	for _, list := range labelList.FindAllStringSubmatch(expr, -1) {
		grouped = append(grouped, strings.Fields(strings.ReplaceAll(list[1], ",", " "))...)
	}
	for _, word := range promQLWord.FindAllStringSubmatch(labelList.ReplaceAllString(expr, ""), -1) {
		if word[1] != "" && word[3] == "" && !slices.Contains(promQLKeywords, word[1]) {
			selectors = append(selectors, seriesSelector{word[1], word[2]})
		}
	}
	return selectors, grouped
}
