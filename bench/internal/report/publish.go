package report

import (
	"cmp"
	"errors"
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

// headline has the IDs of the rows that a page shows first, in a table of their own.
var headline = []string{"cluster-memory", "cluster-rss", "cluster-cpu", "cluster-watch", "kube-rss", "worst-rss", "kube-heap-read", "kube-lists", "kube-watchlists", "kube-changed", "kube-first"}

// Publish puts the tables into a Markdown page, and the chart beside it under the same name.
// The page is for users, so both leave out the targets.
func (r *Results) Publish(page string) error {
	if r.Setup.Quick || r.Setup.Source != "" {
		return errors.New("only a full run on the built-in objects can be published")
	}
	r = r.forUsers()
	text, err := os.ReadFile(page)
	if err != nil {
		return err
	}
	before, rest, _ := strings.Cut(string(text), beginResults)
	_, after, found := strings.Cut(rest, endResults)
	if !found {
		return fmt.Errorf("%s lacks the lines %q and %q", page, beginResults, endResults)
	}
	if err := os.WriteFile(page, []byte(before+beginResults+"\n"+r.Markdown()+"\n"+endResults+after), 0o644); err != nil {
		return err
	}
	return os.WriteFile(strings.TrimSuffix(page, filepath.Ext(page))+".svg", []byte(r.SVG()), 0o644)
}

func (r *Results) forUsers() *Results {
	rows := slices.Clone(r.Rows)
	for i := range rows {
		row := &rows[i]
		row.Target = 0
		if place := slices.Index(headline, row.ID); place >= 0 {
			row.Section, row.Order = "The rows that matter most", place-len(headline)
		}
	}
	slices.SortStableFunc(rows, func(a, b Row) int { return cmp.Compare(a.Order, b.Order) })
	return &Results{Setup: r.Setup, Rows: rows}
}

func (r *Results) hasTargets() bool {
	return slices.ContainsFunc(r.Rows, func(row Row) bool { return row.Target != 0 })
}
