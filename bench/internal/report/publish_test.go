package report

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
)

const oldPage = "before\n" + beginResults + "old\n" + endResults + "after\n"

// publishable has every headline, of which the first was repeated, and one other row.
func publishable() *Results {
	r := &Results{Setup: Setup{Objects: PublishedObjects, Hardware: "2 cores", Versions: "go1"}}
	for _, h := range headlines {
		one := row(h.id, Seconds, []float64{1}, []float64{4})
		one.Shape = h.shape
		r.Rows = append(r.Rows, one)
	}
	r.Rows[0].Series = map[Contender]Series{Stock: {Values: []float64{5, 7}}, Crowsnest: {Values: []float64{1, 3}}}
	r.Rows = append(r.Rows, row("other", Bytes, []float64{90}, []float64{10}))
	return r
}

// publish returns the page, the other rows and the chart. A file that was not written is empty.
func publish(t *testing.T, r *Results, page string) (files [3]string, _ error) {
	t.Chdir(t.TempDir())
	expect.NoError(t, os.Mkdir("bench", 0o755))
	expect.NoError(t, os.WriteFile("page.md", []byte(page), 0o644))
	err := r.Publish("page.md", filepath.Join("bench", "rest.md"))
	for i, name := range []string{"page.md", "bench/rest.md", "page.svg"} {
		content, _ := os.ReadFile(name)
		files[i] = string(content)
	}
	return files, err
}

func TestPublishGivesEachFigureOnce(t *testing.T) {
	results := publishable()
	files, err := publish(t, results, oldPage)
	expect.NoError(t, err)
	page, rest, chart := files[0], files[1], files[2]

	want := "before\n" + beginResults + "\n| Work | Stock | Crowsnest | Ratio |\n| --- | --- | --- | --- |\n| " + headlines[0].words + " | 6.00 s | 2.00 s | 3.00 |\n"
	for _, h := range headlines[1:] {
		want += "| " + h.words + " | 1.00 s | 4.00 s | 0.250 |\n"
	}
	want += "\n" + ratioLegend + " Measured on 2 cores, with go1.\n\n" + endResults + "after\n"
	expect.Equal(t, "the page", page, want)

	expect.Contains(t, "the rest", rest, "(../page.md)")
	expect.Contains(t, "the rest", rest, "| <other> (`other`) | typed | 90.0 B | 10.0 B | **9.00** |\n")
	expect.Contains(t, "the rest", rest, "(`"+headlines[0].id+"`) | typed | 5.00–7.00 s (n=2) | 1.00–3.00 s (n=2) | 1.67–7.00 |\n")
	expect.Equal(t, "rows in the rest", strings.Count(rest, "\n| <"), 2)
	expect.Equal(t, "the chart", chart, publishable().SVG())
}

func TestPublishRefusesAndWritesNothing(t *testing.T) {
	for name, tc := range map[string]struct {
		spoil func(*Results)
		page  string
		want  string
	}{
		"quick":        {func(r *Results) { r.Setup.Quick = true }, oldPage, "only a full run"},
		"user's file":  {func(r *Results) { r.Setup.Source = "a file" }, oldPage, "only a full run"},
		"another size": {func(r *Results) { r.Setup.Objects = 200 }, oldPage, "only a full run"},
		"missing row":  {func(r *Results) { r.Rows = r.Rows[1:] }, oldPage, "lack " + headlines[0].id},
		"void row":     {func(r *Results) { r.Rows[0].Series[Stock] = Series{Values: []float64{1}, Void: "lost"} }, oldPage, "lacks a valid figure"},
		"no markers":   {func(*Results) {}, "prose\n", "lacks the lines"},
	} {
		t.Run(name, func(t *testing.T) {
			results := publishable()
			tc.spoil(results)
			files, err := publish(t, results, tc.page)
			if err == nil || !strings.Contains(err.Error(), tc.want) {
				t.Errorf("got the error %v, want one with %q", err, tc.want)
			}
			expect.Equal(t, "the files", files, [3]string{tc.page})
		})
	}
}
