package report

import (
	"encoding/xml"
	"math"
	"reflect"
	"strings"
	"testing"
)

func row(id string, unit Unit, target float64, stock, ours []float64) Row {
	return Row{ID: id, Title: "<" + id + ">", Shape: "typed", Section: "All", Unit: unit, Target: target,
		Series: map[Contender]Series{Stock: {Values: stock}, Crowsnest: {Values: ours}}}
}

func TestPercentile(t *testing.T) {
	values := make([]float64, 200)
	for i := range values {
		values[i] = float64(200 - i)
	}
	for p, want := range map[float64]float64{0: 1, 50: 100, 99: 198, 99.9: 200, 100: 200} {
		if got := Percentile(values, p); got != want {
			t.Errorf("p%g = %g, want %g", p, got, want)
		}
	}
}

func TestRatioAndVerdict(t *testing.T) {
	voided := row("void", Seconds, 1, []float64{9}, nil)
	voided.Series[Crowsnest] = Series{Values: []float64{1}, Void: "an event was lost"}
	absolute := func(unit Unit, bound float64) Row {
		r := row("absolute", unit, bound, nil, []float64{2})
		r.Absolute = true
		return r
	}
	for _, tc := range []struct {
		row     Row
		ratio   spread
		verdict verdict
	}{
		{row("medians", Seconds, 4, []float64{100, 8, 6}, []float64{1, 3}), spread{4, 2, 100}, met},
		{row("short", Bytes, 4.1, []float64{8}, []float64{2}), spread{4, 4, 4}, missed},
		{row("rate", PerSecond, 0.95, []float64{100}, []float64{50}), spread{0.5, 0.5, 0.5}, missed},
		{row("flat", Times, 2, []float64{9}, []float64{2}), spread{}, met},
		{row("growing", Times, 2, nil, []float64{3}), spread{}, missed},
		{row("no target", Seconds, 0, []float64{1}, []float64{1}), spread{1, 1, 1}, unjudged},
		{row("no peer", Seconds, 2, nil, []float64{1}), spread{}, unjudged},
		{absolute(Bytes, 3), spread{}, met},
		{absolute(PerSecond, 3), spread{}, missed},
		{absolute(PerSecond, 1), spread{}, met},
		{absolute(Bytes, 1), spread{}, missed},
		{voided, spread{}, void},
	} {
		ratio, _ := tc.row.ratio()
		if verdict := new(Results).verdict(tc.row); ratio != tc.ratio || verdict != tc.verdict {
			t.Errorf("%s: got %v, %q; want %v, %q", tc.row.ID, ratio, verdict, tc.ratio, tc.verdict)
		}
	}
}

func TestRerunReplacesOnlyItsSeries(t *testing.T) {
	dir := t.TempDir()
	a, b := row("a", Seconds, 1, []float64{1}, []float64{2}), row("b", Seconds, 1, []float64{3}, []float64{4})
	b.Order = 1
	if err := (&Results{Rows: []Row{a, b}}).Save(dir); err != nil {
		t.Fatal(err)
	}
	results, err := Load(dir)
	if err != nil {
		t.Fatal(err)
	}
	results.Set(a, Crowsnest, Series{Values: []float64{5}})
	if want := []Row{row("a", Seconds, 1, []float64{1}, []float64{5}), b}; !reflect.DeepEqual(results.Rows, want) {
		t.Errorf("got %+v, want %+v", results.Rows, want)
	}
}

func TestMarkdown(t *testing.T) {
	results := Results{Rows: []Row{
		row("a", Seconds, 4, []float64{0.008, 0.0009, 0.012}, []float64{0.0005}),
		row("b", Bytes, 1, []float64{50e6}, []float64{200e6}),
	}}
	want := "| Work | Shape | Stock | Crowsnest | Ratio | Target | Result |\n" +
		"| --- | --- | --- | --- | --- | --- | --- |\n" +
		"| <a> (`a`) | typed | 8.00 ms (0.900–12.0, n=3) | 500 µs | **16.0** (1.80–24.0) | ≥ 4 | met |\n" +
		"| <b> (`b`) | typed | 50.0 MB | 200 MB | **0.250** | ≥ 1 | **missed** |\n" +
		"\nTargets met: 1. Missed: 1. Void rows: 0.\n"
	if got := results.Markdown(); !strings.HasSuffix(got, want) {
		t.Errorf("got\n%s\nwant it to end with\n%s", got, want)
	}
}

func TestSVGDrawsWinsAndLossesOnALogScale(t *testing.T) {
	results := Results{Rows: []Row{
		row("win", Seconds, 4, []float64{100}, []float64{1}),
		row("loss", Seconds, 0.5, []float64{1}, []float64{10}),
	}}
	type rect struct {
		X     float64 `xml:"x,attr"`
		Width float64 `xml:"width,attr"`
		Fill  string  `xml:"fill,attr"`
	}
	var chart struct {
		Rects []rect `xml:"rect"`
	}
	if err := xml.Unmarshal([]byte(results.SVG()), &chart); err != nil {
		t.Fatal(err)
	}
	var bars []rect
	for _, r := range chart.Rects {
		if r.Fill == shapeColors["typed"] && r.X >= plotLeft {
			bars = append(bars, r)
		}
	}
	if len(bars) != 2 {
		t.Fatalf("got %d bars, want 2", len(bars))
	}
	win, loss := bars[0], bars[1]
	if math.Abs(loss.X+loss.Width-win.X) > 0.5 || math.Abs(win.Width-2*loss.Width) > 0.5 {
		t.Errorf("100 is drawn as %+v and 0.1 as %+v; want two decades right and one left of the same line", win, loss)
	}
}
