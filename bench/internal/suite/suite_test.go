package suite

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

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

func TestPlanAlternatesAndSparesCostlySteps(t *testing.T) {
	o := Options{Corpus: &dataset.Corpus{Kind: dataset.Pod}, Rows: regexp.MustCompile("^(sink-json|fanout)$"), Shapes: typed, Contenders: report.Contenders, Repetitions: 3, CostlyRepetitions: 1}
	var got []string
	for _, job := range o.plan() {
		text := string(job.Contender)
		for _, r := range job.rows {
			text += " " + r.ID
		}
		got = append(got, text)
	}
	want := []string{
		"stock sink-json fanout", "crowsnest sink-json fanout", "limit fanout",
		"crowsnest sink-json fanout", "stock fanout",
		"stock fanout", "crowsnest sink-json fanout",
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestPeakRSSBringsTheReadsBeforeIt(t *testing.T) {
	o := Options{Corpus: &dataset.Corpus{Kind: dataset.Pod}, Rows: regexp.MustCompile("^kube-rss$"), Shapes: typed, Contenders: report.Contenders, Repetitions: 1, CostlyRepetitions: 1}
	jobs := o.plan()
	for _, job := range jobs {
		if len(job.rows) != 1 || len(job.Steps) != len(job.scenario.steps) {
			t.Errorf("%s takes the steps %v for %d rows, want all for one", job.Contender, job.Steps, len(job.rows))
		}
	}
	if len(jobs) != len(caches) {
		t.Errorf("got %d jobs, want one for each cache", len(jobs))
	}
}

func TestSavingsSayWhatIsGainedAndLost(t *testing.T) {
	corpus, err := dataset.Builtin()
	expect.NoError(t, err)
	results := &report.Results{Setup: report.Setup{Objects: 10_000}}
	for id, values := range map[string][]float64{"heap-fill": {100e6, 30e6}, "kube-rss": {200e6, 250e6}, "heap-updated": {1e6}} {
		for i, value := range values {
			results.Set(report.Row{ID: id, Shape: "typed", Unit: report.Bytes}, caches[i], report.Series{Values: []float64{value}})
		}
	}
	want := "\n- saves 70.0 MB of heap in the cache at rest (30.0 MB instead of 100 MB)\n- costs a further 50.0 MB of kube-apiserver's peak"
	if got := savings(results, corpus); !strings.Contains(got, want) {
		t.Errorf("got\n%s\nwant it to hold%s", got, want)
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
