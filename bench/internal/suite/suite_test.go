package suite

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/bench/internal/check"
	"github.com/crowsnest/crowsnest/bench/internal/dataset"
	"github.com/crowsnest/crowsnest/bench/internal/report"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestRowIDsAreUnique(t *testing.T) {
	seen := map[string]bool{}
	for _, section := range sections {
		for _, scenario := range section.scenarios {
			for _, step := range scenario.steps {
				for _, r := range step.rows {
					if seen[r.id] {
						t.Errorf("two rows have the ID %s", r.id)
					}
					seen[r.id] = true
				}
			}
		}
	}
}

// planned describes each round of a plan for Pods.
func planned(rows string, repetitions int) (rounds []string) {
	o := Options{Corpus: &dataset.Corpus{Kind: dataset.Pod}, Rows: regexp.MustCompile(rows), Shapes: typed, Contenders: report.Contenders, Repetitions: repetitions}
	for _, r := range o.plan() {
		text := r.jobs[0].rows[0].ID
		for _, job := range r.jobs {
			text += " " + string(job.Contender)
		}
		if r.optional {
			text += ", if time allows"
		}
		rounds = append(rounds, text)
	}
	return rounds
}

func TestPlanAlternatesAndPutsOptionalRoundsLast(t *testing.T) {
	expect.Equal(t, "by default", planned("^(cluster-cpu|worst-limited|ready)$", 0), []string{
		"cluster-cpu stock crowsnest", "worst-limited crowsnest", "ready stock crowsnest", "ready crowsnest stock",
		"cluster-cpu crowsnest stock, if time allows",
	})
	expect.Equal(t, "with a number given", planned("^cluster-cpu$", 3), []string{
		"cluster-cpu stock crowsnest", "cluster-cpu crowsnest stock", "cluster-cpu stock crowsnest",
	})
}

func TestOnlyOptionalRoundsYieldToTheClock(t *testing.T) {
	expect.Equal(t, "a required round, late", round{}.fits(2*runTime, time.Minute), true)
	expect.Equal(t, "an optional round that just fits", round{optional: true}.fits(runTime-time.Minute, time.Minute), true)
	expect.Equal(t, "an optional round that would overrun", round{optional: true}.fits(runTime-time.Minute, 2*time.Minute), false)
}

func TestPeakRSSBringsTheReadsBeforeIt(t *testing.T) {
	o := Options{Corpus: &dataset.Corpus{Kind: dataset.Pod}, Rows: regexp.MustCompile("^kube-rss$"), Shapes: typed, Contenders: report.Contenders, Repetitions: 1}
	rounds := o.plan()
	if len(rounds) != 1 || len(rounds[0].jobs) != len(report.Contenders) {
		t.Fatalf("got %+v, want one job for each cache", rounds)
	}
	for _, job := range rounds[0].jobs {
		steps := 1 + slices.IndexFunc(job.scenario.steps, func(s step) bool { return s.rows[0].id == "kube-rss" })
		expect.Equal(t, "steps", job.Steps, sequence(steps, steps))
		expect.Equal(t, "rows", len(job.rows), 1)
	}
}

func TestAPlainRunCanBePublishedWithoutItsOptionalRounds(t *testing.T) {
	o := Options{Corpus: &dataset.Corpus{Kind: dataset.Pod}, Rows: regexp.MustCompile(""), Shapes: dataset.Shapes, Contenders: report.Contenders}
	results := &report.Results{Setup: report.Setup{Objects: report.PublishedObjects}}
	for _, r := range slices.DeleteFunc(o.plan(), func(r round) bool { return r.optional }) {
		for _, job := range r.jobs {
			for _, row := range job.rows {
				results.Set(row, job.Contender, report.Series{Values: []float64{1}})
			}
		}
	}
	text, err := os.ReadFile("../../../docs/performance.md")
	expect.NoError(t, err)
	t.Chdir(t.TempDir())
	expect.NoError(t, os.WriteFile("page.md", text, 0o644))
	expect.NoError(t, results.Publish("page.md", "rest.md"))
}

func TestSavingsSayWhatIsGainedAndLost(t *testing.T) {
	corpus, err := dataset.Builtin()
	expect.NoError(t, err)
	results := &report.Results{Setup: report.Setup{Objects: 10_000}}
	for id, values := range map[string][]float64{"heap-fill": {100e6, 30e6}, "kube-rss": {200e6, 250e6}, "heap-updated": {1e6}, "kube-table": {3, 2}, "kube-first-table": {3, 5}} {
		unit := report.Bytes
		if strings.HasSuffix(id, "table") {
			unit = report.Seconds
		}
		for i, value := range values {
			results.Set(report.Row{ID: id, Shape: "typed", Unit: unit}, report.Contenders[i], report.Series{Values: []float64{value}})
		}
	}
	got := savings(results, corpus)
	for _, want := range []string{
		"\n- saves 70.0 MB of heap in the cache at rest (30.0 MB instead of 100 MB)\n- costs a further 50.0 MB of kube-apiserver's peak",
		"\n- saves 1.00 s of CPU for each Table", "\n- costs a further 2.00 s of CPU for the first Table",
	} {
		expect.Contains(t, "the verdict", got, want)
	}
}

func TestWatcherIsHeldToItsEvents(t *testing.T) {
	written := []check.Stamp{{Index: 2, Written: 1}, {Index: 3, Written: 2}, {Index: 4, Written: 3}}
	even := member{matches: func(index int) bool { return index%2 == 0 }}
	for name, delivered := range map[string][]int{
		"right": {0, 2}, "dropped": {0}, "doubled": {0, 2, 2}, "reordered": {2, 0}, "not selected": {0, 1, 2},
	} {
		var w watcher
		for _, i := range delivered {
			_, _ = fmt.Fprintf(&w, `{"type":"MODIFIED","object":%q}`, written[i])
			_, _ = fmt.Fprint(&w, `{"type":"BOOKMARK"}`)
		}
		if err := even.verify(w.tally, written); (err == nil) != (name == "right") {
			t.Errorf("%s: got error %v", name, err)
		}
	}
}

func TestSameContent(t *testing.T) {
	pod := func(revision, node string) runtime.Object {
		return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "a", ResourceVersion: revision}, Spec: corev1.PodSpec{NodeName: node}}
	}
	want := []runtime.Object{pod("", "one")}
	if err := sameContent([]runtime.Object{pod("7", "one")}, want); err != nil {
		t.Error(err)
	}
	for name, got := range map[string][]runtime.Object{"changed": {pod("7", "two")}, "dropped": nil, "doubled": {pod("7", "one"), pod("7", "one")}} {
		if sameContent(got, want) == nil {
			t.Errorf("%s: no error", name)
		}
	}
}
