package suite

import (
	"errors"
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

func optionsFor(rows string) Options {
	return Options{Corpus: &dataset.Corpus{Kind: dataset.Pod}, Rows: regexp.MustCompile(rows), Shapes: typed, Contenders: report.Contenders}
}

func describe(r round) string {
	text := fmt.Sprint(r[0].rows[0].ID, " ", r[0].Repetition+1)
	for _, job := range r {
		text += " " + string(job.Contender)
	}
	return text
}

func TestSchedule(t *testing.T) {
	planned := []string{"cluster-cpu 1 stock crowsnest", "worst-limited 1 crowsnest", "ready 1 stock crowsnest"}
	for name, tc := range map[string]struct {
		// cluster is how long that round takes. The others take a minute.
		cluster time.Duration
		// failing is the row in which Crowsnest always fails.
		failing string
		extras  []string
	}{
		"noisy rounds repeat, the shortest first": {2 * time.Minute, "", []string{"ready 2 crowsnest stock", "cluster-cpu 2 crowsnest stock"}},
		"only what fits repeats":                  {runTime - 3*time.Minute, "", []string{"ready 2 crowsnest stock"}},
		"planned rounds run however late":         {2 * runTime, "", nil},
		"a failed job gets one more try, first":   {2 * time.Minute, "cluster-cpu", []string{"cluster-cpu 1 crowsnest", "ready 2 crowsnest stock"}},
	} {
		t.Run(name, func(t *testing.T) {
			s := schedule{planned: optionsFor("^(cluster-cpu|worst-limited|ready)$").plan(), repeats: true}
			var got []string
			var elapsed time.Duration
			for r := s.next(elapsed); r != nil && len(got) < 10; r = s.next(elapsed) {
				id, took := r[0].rows[0].ID, time.Minute
				if id == "cluster-cpu" {
					took = tc.cluster
				}
				failed := slices.DeleteFunc(slices.Clone(r), func(job Job) bool { return id != tc.failing || job.Contender == report.Stock })
				s.done(r, failed, took)
				got, elapsed = append(got, describe(r)), elapsed+took
			}
			expect.Equal(t, "the rounds", got, slices.Concat(planned, tc.extras))
		})
	}
}

func TestContendersSwapPlaces(t *testing.T) {
	o := optionsFor("^cluster-cpu$")
	o.Repetitions = 3
	var got []string
	for _, r := range o.plan() {
		got = append(got, describe(r))
	}
	expect.Equal(t, "the rounds", got, []string{"cluster-cpu 1 stock crowsnest", "cluster-cpu 2 crowsnest stock", "cluster-cpu 3 stock crowsnest"})
}

func TestExtendedAddsShapes(t *testing.T) {
	o := optionsFor("^fanout$")
	o.Shapes = dataset.Shapes
	expect.Equal(t, "plain rounds", len(o.plan()), 1)
	o.Extended = true
	expect.Equal(t, "extended rounds", len(o.plan()), 2)
}

func TestAFailedRepetitionLeavesTheOthers(t *testing.T) {
	taken := recorder{results: &report.Results{}, series: map[seriesKey]report.Series{}}
	job := optionsFor("^ready$").plan()[0][0]
	taken.add(job, map[string]Figure{"ready": {Value: 3}}, nil)
	taken.add(job, nil, errors.New("an event was lost"))
	text := taken.results.Markdown()
	expect.Contains(t, "the table", text, "(`ready`) | typed | 3.00 s |")
	expect.Contains(t, "the notes", text, "A void repetition of `ready`, typed, stock: \"an event was lost\"")
}

func TestPeakRSSBringsTheReadsBeforeIt(t *testing.T) {
	rounds := optionsFor("^kube-rss$").plan()
	if len(rounds) != 1 || len(rounds[0]) != len(report.Contenders) {
		t.Fatalf("got %+v, want one job for each cache", rounds)
	}
	for _, job := range rounds[0] {
		steps := 1 + slices.IndexFunc(job.scenario.steps, func(s step) bool { return s.rows[0].id == "kube-rss" })
		expect.Equal(t, "steps", job.Steps, sequence(steps, steps))
		expect.Equal(t, "rows", len(job.rows), 1)
	}
}

func TestAPlainRunCanBePublishedWithoutRepetitions(t *testing.T) {
	o := Options{Corpus: &dataset.Corpus{Kind: dataset.Pod}, Rows: regexp.MustCompile(""), Shapes: dataset.Shapes, Contenders: report.Contenders}
	results := &report.Results{Setup: report.Setup{Objects: report.PublishedObjects}}
	for _, r := range o.plan() {
		for _, job := range r {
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
