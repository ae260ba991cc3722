package report

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestPublishReplacesOnlyTheResults(t *testing.T) {
	dir := t.TempDir()
	page := filepath.Join(dir, "page.md")
	expect.NoError(t, os.WriteFile(page, []byte("before\n"+beginResults+"old\n"+endResults+"after\n"), 0o644))
	results := Results{Rows: []Row{row("a", Seconds, 1, []float64{2}, []float64{1})}}
	expect.NoError(t, results.Publish(page))
	for _, unfit := range []Setup{{Quick: true}, {Source: "a file"}} {
		if (&Results{Setup: unfit}).Publish(page) == nil {
			t.Errorf("published %+v", unfit)
		}
	}
	plain := Results{Rows: []Row{row("a", Seconds, 0, []float64{2}, []float64{1})}}
	for name, want := range map[string]string{"page.md": "before\n" + beginResults + "\n" + plain.Markdown() + "\n" + endResults + "after\n", "page.svg": plain.SVG()} {
		if got, _ := os.ReadFile(filepath.Join(dir, name)); string(got) != want || strings.Contains(strings.ToLower(want), "target") {
			t.Errorf("%s holds\n%s", name, got)
		}
	}
}

func TestAPageLeadsWithTheHeadline(t *testing.T) {
	results := Results{Rows: []Row{row("a", Seconds, 1, nil, nil), row(headline[1], Seconds, 1, nil, nil), row(headline[0], Bytes, 1, nil, nil)}}
	rows := results.forUsers().Rows
	expect.Equal(t, "order", []string{rows[0].ID, rows[1].ID, rows[2].ID}, []string{headline[0], headline[1], "a"})
	expect.Equal(t, "the headline has its own table", rows[1].Section != rows[2].Section, true)
}
