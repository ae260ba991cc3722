// Package report keeps the benchmark's figures and renders them.
package report

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
)

// A Contender is a way to serve the same data.
type Contender string

const (
	// Stock is the cacher of k8s.io/apiserver.
	Stock Contender = "stock"
	// Crowsnest is this module's cacher.
	Crowsnest Contender = "crowsnest"
)

// Contenders lists every contender, in the order of the table's columns.
var Contenders = []Contender{Stock, Crowsnest}

// A Unit says what a figure counts. Less is better.
type Unit string

// The units.
const (
	Seconds Unit = "s"
	Bytes   Unit = "B"
	// Times marks a figure that compares a contender with itself, not with stock.
	Times Unit = "x"
)

// Results is the content of results.json.
type Results struct {
	Setup Setup `json:"setup"`
	Rows  []Row `json:"rows"`
}

// Setup says where and at which size the figures were taken.
type Setup struct {
	Objects int `json:"objects"`
	// Source, unless empty, is the user's file from which they were made.
	Source string `json:"source,omitempty"`
	// Quick runs shorten the work, so their figures mean nothing.
	Quick    bool   `json:"quick,omitempty"`
	Hardware string `json:"hardware"`
	Versions string `json:"versions"`
}

// A Row is one piece of work on one shape of object.
type Row struct {
	ID      string `json:"id"`
	Shape   string `json:"shape"`
	Section string `json:"section"`
	Title   string `json:"title"`
	Unit    Unit   `json:"unit"`
	// Order is the row's place in the table.
	Order  int                  `json:"order"`
	Series map[Contender]Series `json:"series"`
}

// A Series holds one figure for each repetition.
type Series struct {
	Values []float64 `json:"values,omitempty"`
	// Detail gives the terms of the last figure, where that is a quotient or has parts.
	Detail string `json:"detail,omitempty"`
	// Void, unless empty, is why a repetition failed. Values has nothing of that one.
	Void string `json:"void,omitempty"`
	// Taken is the time and source revision of the run.
	Taken string `json:"taken"`
}

// Find returns a row, which has no series if the results lack it.
func (r *Results) Find(id, shape string) Row {
	for _, row := range r.Rows {
		if row.ID == id && row.Shape == shape {
			return row
		}
	}
	return Row{}
}

// Set replaces one contender's series in a row, and keeps those of the others.
func (r *Results) Set(row Row, contender Contender, series Series) {
	row.Series = map[Contender]Series{}
	at := slices.IndexFunc(r.Rows, func(old Row) bool { return old.ID == row.ID && old.Shape == row.Shape })
	if at >= 0 {
		row.Series = r.Rows[at].Series
		r.Rows = slices.Delete(r.Rows, at, at+1)
	}
	row.Series[contender] = series
	r.Rows = append(r.Rows, row)
	slices.SortStableFunc(r.Rows, func(a, b Row) int { return cmp.Compare(a.Order, b.Order) })
}

// Load reads results.json in dir.
func Load(dir string) (*Results, error) {
	path := filepath.Join(dir, "results.json")
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	r := &Results{}
	if err := json.Unmarshal(text, r); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return r, nil
}

// Save writes results.json, results.md and results.svg in dir. An interrupted call damages none.
func (r *Results) Save(dir string) error {
	text, err := json.MarshalIndent(r, "", " ")
	if err != nil {
		return err
	}
	for extension, content := range map[string]string{"json": string(text) + "\n", "md": r.Markdown(), "svg": r.SVG()} {
		path := filepath.Join(dir, "results."+extension)
		if err := os.WriteFile(path+".tmp", []byte(content), 0o644); err != nil {
			return err
		}
		if err := os.Rename(path+".tmp", path); err != nil {
			return err
		}
	}
	return nil
}
