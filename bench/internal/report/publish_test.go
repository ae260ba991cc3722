package report

import (
	"html"
	"os"
	"path/filepath"
	"slices"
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

// publish returns the page, the full tables and the chart. A file that was not written is empty.
func publish(t *testing.T, r *Results, page string) (files [3]string, _ error) {
	t.Chdir(t.TempDir())
	expect.NoError(t, os.Mkdir("bench", 0o755))
	expect.NoError(t, os.WriteFile("page.md", []byte(page), 0o644))
	err := r.Publish("page.md", filepath.Join("bench", "full.md"))
	for i, name := range []string{"page.md", "bench/full.md", "page.svg"} {
		content, _ := os.ReadFile(name)
		files[i] = string(content)
	}
	return files, err
}

func TestPublishWritesThePageTheFullTablesAndTheChart(t *testing.T) {
	results := publishable()
	files, err := publish(t, results, oldPage)
	expect.NoError(t, err)
	page, full, chart := files[0], files[1], files[2]

	want := "before\n" + beginResults + "\n| Work | Stock | Crowsnest | Ratio |\n| --- | --- | --- | --- |\n| " + headlines[0].words + " | 6.00 s | 2.00 s | 3.00 |\n"
	for _, h := range headlines[1:] {
		want += "| " + h.words + " | 1.00 s | 4.00 s | 0.250 |\n"
	}
	want += "\n" + ratioLegend + " Measured on 2 cores, with go1.\n\n" + endResults + "after\n"
	expect.Equal(t, "the page", page, want)

	expect.Contains(t, "the full tables", full, "| <other> (`other`) | typed | 90.0 B | 10.0 B | **9.00** |\n")
	expect.Contains(t, "the full tables", full, "(`"+headlines[0].id+"`) | typed | 6.00 s (5.00–7.00, n=2) | 2.00 s (1.00–3.00, n=2) | **3.00** (1.67–7.00) |\n")
	expect.Equal(t, "rows in the full tables", strings.Count(full, "\n| <"), len(headlines)+1)
	for _, h := range headlines {
		expect.Contains(t, "the chart", chart, html.EscapeString(h.words))
	}
	expect.Equal(t, "the chart has other rows", strings.Contains(chart, "other&gt;"), false)
}

func TestPublishKeepsTheRestAndNamesWhatItLacks(t *testing.T) {
	results := publishable()
	results.Rows[0].Series[Stock] = Series{Void: "an event was lost"}
	results.Rows = slices.Delete(results.Rows, 1, 2)
	files, err := publish(t, results, oldPage)
	want := "published without " + headlines[0].id + " (typed), " + headlines[1].id + " (typed):"
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got the error %v, want one with %q", err, want)
	}
	expect.Contains(t, "the page", files[0], headlines[0].words+" | not measured | 2.00 s |  |\n| "+
		headlines[1].words+" | not measured | not measured |  |\n| "+headlines[2].words+" | 1.00 s | 4.00 s | 0.250 |\n")
	expect.Contains(t, "the full tables", files[1], "an event was lost")
	expect.Contains(t, "the chart", files[2], headlines[2].words)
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
