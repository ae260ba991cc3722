package report

import (
	"fmt"
	"os"
	"path/filepath"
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
	{"heap-fill", "typed", "Heap of the cache alone, with 10,000 Pods"},
	{"heap-fill", "unstructured", "Heap of the cache alone, with 10,000 custom resources"},
	{"kube-rss", "typed", "Peak RSS while clients list and watch 10,000 Pods"},
	{"kube-rss", "unstructured", "Peak RSS while clients list and watch 10,000 custom resources"},
	{"worst-rss", "typed", "Peak RSS after Tables, old revisions, curl and YAML, with 5,000 Pods"},
	{"kube-lists", "typed", "CPU when 5 clients list 10,000 Pods"},
	{"kube-watchlists-proto", "typed", "CPU when 5 informers of those Pods start"},
	{"kube-table", "typed", "CPU of a Table of those Pods, as kubectl asks for"},
	{"kube-get", "typed", "CPU of a get of one Pod"},
	{"kube-first-table", "typed", "CPU of the first Table of Pods after a start"},
	{"kube-first-watchlist-proto", "typed", "CPU for the first informer of Pods after a start"},
	{"kube-first-watchlist", "unstructured", "CPU for the first informer of custom resources after a start"},
	{"kube-first", "typed", "CPU of the first list of Pods after a start, in JSON"},
	{"kube-first-proto", "typed", "CPU of the first list of Pods after a start, in protobuf"},
	{"kube-quiet", "typed", "CPU of a watch's first event after a quiet time"},
	{"list-repeated", "typed", "CPU of a list of Pods with Wrap alone, which shares no bytes"},
	{"backend-ready", "typed", "Time until the cache of Pods is ready, over another store"},
}

// Publish writes the full tables to one file, the short table into a Markdown page, and its chart beside
// the page under the same name. If the short table lacks figures, Publish writes all the rest and then fails.
func (r *Results) Publish(page, full string) error {
	if r.Setup.Quick || r.Setup.Source != "" || r.Setup.Objects != PublishedObjects {
		return fmt.Errorf("only a full run on %d of the built-in objects can be published", PublishedObjects)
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

	short := &Results{Setup: r.Setup}
	var lines [][]string
	var lacking []string
	for _, h := range headlines {
		row := r.Find(h.id, h.shape)
		row.Title = h.words
		short.Rows = append(short.Rows, row)
		line := []string{h.words, row.Series[Stock].shortCell(row.Unit), row.Series[Crowsnest].shortCell(row.Unit), ""}
		if ratio, ok := row.ratio(); ok {
			line[3] = number(ratio.median)
		} else {
			lacking = append(lacking, fmt.Sprintf("%s (%s)", h.id, h.shape))
		}
		lines = append(lines, line)
	}
	generated := fmt.Sprintf("\n%s\n%s Measured on %s, with %s.\n\n",
		table([]string{"Work", "Stock", "Crowsnest", "Ratio"}, lines), ratioLegend, r.Setup.Hardware, r.Setup.Versions)
	for path, content := range map[string]string{
		page: before + beginResults + generated + endResults + after,
		full: "# Benchmark results\n\n`make bench-publish` writes this file. [The method](method.md) explains each row.\n\n" + r.Markdown(),
		strings.TrimSuffix(page, filepath.Ext(page)) + ".svg": short.SVG(),
	} {
		if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
			return err
		}
	}
	if len(lacking) > 0 {
		return fmt.Errorf("published without %s: take these with -rows and -shapes, and publish again", strings.Join(lacking, ", "))
	}
	return nil
}

func (s Series) shortCell(unit Unit) string {
	if median, ok := s.Median(); ok {
		return unit.Format(median)
	}
	return "not measured"
}
