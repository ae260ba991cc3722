package suite

import (
	"fmt"
	"regexp"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/bench/internal/check"
	"github.com/crowsnest/crowsnest/bench/internal/dataset"
	"github.com/crowsnest/crowsnest/bench/internal/report"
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
	o := Options{Rows: regexp.MustCompile("^(sink-json|fanout)$"), Shapes: typed, Contenders: report.Contenders, Repetitions: 3, CostlyRepetitions: 1}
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

func TestDatasetsSuitTheSuite(t *testing.T) {
	generator, err := dataset.NewGenerator()
	if err != nil {
		t.Fatal(err)
	}
	for _, shape := range dataset.Shapes {
		want := check.Stamp{Index: 999_999, Written: 5}
		value, err := generator.Value(shape, want)
		if err != nil {
			t.Fatal(err)
		}
		if got, _, _ := check.Cut(value[:min(len(value), stampWithin/2)]); got != want {
			t.Errorf("%s: the start of the value has the stamp %v, want %v", shape, got, want)
		}
		if shape == dataset.Small && len(value) >= 1000 {
			t.Errorf("a small object takes %d bytes", len(value))
		}
	}
	keys := map[string]bool{}
	const objects = 20_000
	for i := range objects {
		keys[dataset.Dataset{}.Key(i)] = true
	}
	if len(keys) != objects {
		t.Errorf("%d objects have %d keys", objects, len(keys))
	}
}
