package report

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// The generated part of a page lies between these lines.
const (
	beginResults = "<!-- begin results: written by make bench-publish -->\n"
	endResults   = "<!-- end results -->\n"
)

// PublishedObjects is the size of a run that can be published. The words of the headlines assume it.
const PublishedObjects = 10_000

// A headline is a row of the short table, in a user's words.
type headline struct{ id, shape, words string }

var headlines = []headline{
	{"cluster-memory", "typed", "Memory in use, in a running cluster of 334 nodes and 10,000 Pods"},
	{"cluster-rss", "typed", "Peak RSS in that cluster"},
	{"cluster-cpu", "typed", "CPU per second in that cluster"},
	{"cluster-large-memory", "typed", "Memory in use, with 1,000 nodes and 30,000 Pods"},
	{"cluster-small-memory", "typed", "Memory in use, with 17 nodes and 500 Pods"},
	{"kube-rss", "typed", "Peak RSS while clients list and watch 10,000 Pods"},
	{"kube-rss", "unstructured", "Peak RSS while clients list and watch 10,000 custom resources"},
	{"worst-rss", "typed", "Peak RSS after Tables, old revisions, `curl` and YAML, with 5,000 Pods"},
	{"kube-lists", "typed", "CPU when 5 clients list 10,000 Pods"},
	{"kube-watchlists-proto", "typed", "CPU when 5 informers of those Pods start"},
	{"kube-table", "typed", "CPU of `kubectl get pods -A`"},
	{"kube-get", "typed", "CPU of a get of one Pod"},
	{"kube-first-proto", "typed", "CPU of the first list of Pods after a start, in protobuf"},
	{"kube-first-watchlist", "unstructured", "CPU for the first informer of custom resources after a start"},
	{"kube-quiet", "typed", "CPU of a watch's first event after a quiet time"},
	{"list-repeated", "typed", "CPU of a list of Pods with `cacher.Wrap` alone, which shares no bytes"},
	{"backend-ready", "typed", "Time until the cache of Pods is ready, over another store"},
}

// Publish puts the short table into a Markdown page, and the chart beside it under the same name. The file
// named rest gets all that the page lacks: the other rows, and the ranges of the page's.
func (r *Results) Publish(page, rest string) error {
	if r.Setup.Quick || r.Setup.Source != "" || r.Setup.Objects != PublishedObjects {
		return fmt.Errorf("only a full run on %d of the built-in objects can be published", PublishedObjects)
	}
	others := &Results{Setup: r.Setup, Rows: slices.Clone(r.Rows)}
	var figures, ranges [][]string
	for _, h := range headlines {
		at := slices.IndexFunc(others.Rows, func(row Row) bool { return row.ID == h.id && row.Shape == h.shape })
		if at < 0 {
			return fmt.Errorf("the results lack %s for the shape %s", h.id, h.shape)
		}
		row := others.Rows[at]
		others.Rows = slices.Delete(others.Rows, at, at+1)
		ratio, ok := row.ratio()
		if !ok {
			return fmt.Errorf("%s for the shape %s lacks a valid figure of each cache", h.id, h.shape)
		}
		stock, _ := row.Series[Stock].Median()
		ours, _ := row.Series[Crowsnest].Median()
		figures = append(figures, []string{h.words, row.Unit.Format(stock), row.Unit.Format(ours), number(ratio.median)})
		if ratio.low != ratio.high {
			ranges = append(ranges, []string{row.label(), row.Shape, row.Series[Stock].rangeCell(row.Unit), row.Series[Crowsnest].rangeCell(row.Unit), ratio.span(1)})
		}
	}

	text, err := os.ReadFile(page)
	if err != nil {
		return err
	}
	before, marked, _ := strings.Cut(string(text), beginResults)
	_, after, found := strings.Cut(marked, endResults)
	if !found {
		return fmt.Errorf("%s lacks the lines %q and %q", page, beginResults, endResults)
	}
	link, err := filepath.Rel(filepath.Dir(rest), page)
	if err != nil {
		return err
	}
	short := fmt.Sprintf("\n%s\n%s Measured on %s, with %s.\n\n",
		table([]string{"Work", "Stock", "Crowsnest", "Ratio"}, figures), ratioLegend, r.Setup.Hardware, r.Setup.Versions)
	long := fmt.Sprintf("# Benchmark results\n\n`make bench-publish` writes this file. It has the rows that [the short table](%s) leaves out. "+
		"[The method](method.md) explains each.\n\n%s", link, others.Markdown())
	if len(ranges) > 0 {
		long += "\n## Ranges of the short table's figures\n\nIts other figures were taken once.\n\n" + table(columns, ranges)
	}
	for path, content := range map[string]string{
		page: before + beginResults + short + endResults + after,
		rest: long,
		strings.TrimSuffix(page, filepath.Ext(page)) + ".svg": r.SVG(),
	} {
		if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
			return err
		}
	}
	return nil
}

func (s Series) rangeCell(unit Unit) string {
	figure, _ := s.spread()
	scale, suffix := unit.scale(figure.median)
	return fmt.Sprintf("%s%s (n=%d)", figure.span(scale), suffix, len(s.Values))
}
