package report

import (
	"encoding/xml"
	"math"
	"reflect"
	"strings"
	"testing"
)

func row(id string, unit Unit, stock, ours []float64) Row {
	return Row{ID: id, Title: "<" + id + ">", Shape: "typed", Section: "All", Unit: unit,
		Series: map[Contender]Series{Stock: {Values: stock}, Crowsnest: {Values: ours}}}
}

func TestRatio(t *testing.T) {
	voided := row("void", Seconds, []float64{9}, nil)
	voided.Series[Crowsnest] = Series{Void: "an event was lost"}
	for _, tc := range []struct {
		row   Row
		ratio spread
	}{
		{row("medians", Seconds, []float64{100, 8, 6}, []float64{1, 3}), spread{4, 2, 100}},
		{row("once", Bytes, []float64{8}, []float64{2}), spread{4, 4, 4}},
		{row("a quotient already", Times, []float64{9}, []float64{2}), spread{}},
		{row("no peer", Seconds, nil, []float64{1}), spread{}},
		{voided, spread{}},
	} {
		if ratio, ok := tc.row.ratio(); ratio != tc.ratio || ok != (tc.ratio != spread{}) {
			t.Errorf("%s: got %v, %t; want %v", tc.row.ID, ratio, ok, tc.ratio)
		}
	}
}

func TestRerunReplacesOnlyItsSeries(t *testing.T) {
	dir := t.TempDir()
	a, b := row("a", Seconds, []float64{1}, []float64{2}), row("b", Seconds, []float64{3}, []float64{4})
	b.Order = 1
	if err := (&Results{Rows: []Row{a, b}}).Save(dir); err != nil {
		t.Fatal(err)
	}
	results, err := Load(dir)
	if err != nil {
		t.Fatal(err)
	}
	results.Set(a, Crowsnest, Series{Values: []float64{5}})
	if want := []Row{row("a", Seconds, []float64{1}, []float64{5}), b}; !reflect.DeepEqual(results.Rows, want) {
		t.Errorf("got %+v, want %+v", results.Rows, want)
	}
}

func TestMarkdown(t *testing.T) {
	results := Results{Rows: []Row{
		row("a", Seconds, []float64{0.008, 0.0009, 0.012}, []float64{0.0005}),
		row("b", Bytes, []float64{50e6}, []float64{200e6}),
	}}
	want := "| Work | Shape | Stock | Crowsnest | Ratio |\n" +
		"| --- | --- | --- | --- | --- |\n" +
		"| <a> (`a`) | typed | 8.00 ms (0.900–12.0, n=3) | 500 µs | **16.0** (1.80–24.0) |\n" +
		"| <b> (`b`) | typed | 50.0 MB | 200 MB | **0.250** |\n"
	if got := results.Markdown(); !strings.HasSuffix(got, want) {
		t.Errorf("got\n%s\nwant it to end with\n%s", got, want)
	}
}

func TestSVGDrawsWinsAndLossesOnALogScale(t *testing.T) {
	results := Results{Rows: []Row{
		row("win", Seconds, []float64{100}, []float64{1}),
		row("loss", Seconds, []float64{1}, []float64{10}),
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
