package report

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// Markdown renders one table for each section.
func (r *Results) Markdown() string {
	var b strings.Builder
	fmt.Fprintf(&b, "%d objects. %s. %s.\n\n", r.Setup.Objects, r.Setup.Hardware, r.Setup.Versions)
	if r.Setup.Source != "" {
		fmt.Fprintf(&b, "The objects are copies of %s.\n\n", r.Setup.Source)
	}
	if r.Setup.Quick {
		b.WriteString("A quick run: the work is smaller than the rows say, and only validity counts.\n\n")
	}
	b.WriteString("Figures are medians, with the range and the number of repetitions in brackets; a figure without brackets was taken once. " +
		"The ratio is stock's cost ÷ Crowsnest's, so above 1 Crowsnest is better.\n")

	verdicts := map[verdict]int{}
	var sections []string
	for _, row := range r.Rows {
		verdicts[r.verdict(row)]++
		if !slices.Contains(sections, row.Section) {
			sections = append(sections, row.Section)
		}
	}
	for _, section := range sections {
		r.writeTable(&b, section)
	}
	if r.hasTargets() {
		fmt.Fprintf(&b, "\nTargets met: %d. Missed: %d. Void rows: %d.\n", verdicts[met], verdicts[missed], verdicts[void])
	}
	for _, row := range r.Rows {
		for _, contender := range Contenders {
			if reason := row.Series[contender].Void; reason != "" {
				fmt.Fprintf(&b, "\n- Void: `%s`, %s, %s: %s\n", row.ID, row.Shape, contender, reason)
			}
		}
	}
	return b.String()
}

// writeTable leaves out the columns that are empty throughout the section.
func (r *Results) writeTable(b *strings.Builder, section string) {
	header := []string{"Work", "Shape", "Stock", "Crowsnest", "Uncached etcd", "Limit", "Ratio", "Target", "Result"}
	lines := [][]string{header, slices.Repeat([]string{"---"}, len(header))}
	used := make([]bool, len(header))
	for _, row := range r.Rows {
		if row.Section != section {
			continue
		}
		line := r.cells(row)
		for i, cell := range line {
			used[i] = used[i] || cell != ""
		}
		lines = append(lines, line)
	}
	fmt.Fprintf(b, "\n### %s\n\n", section)
	for _, line := range lines {
		for i, cell := range line {
			if used[i] {
				fmt.Fprintf(b, "| %s ", cell)
			}
		}
		b.WriteString("|\n")
	}
}

func (r *Results) cells(row Row) []string {
	cells := []string{fmt.Sprintf("%s (`%s`)", row.Title, row.ID), row.Shape}
	for _, contender := range Contenders {
		cells = append(cells, row.Series[contender].cell(row.Unit))
	}
	var ratio, target string
	if s, ok := row.ratio(); ok {
		ratio = "**" + number(s.median) + "**"
		if s.low != s.high {
			ratio += " (" + number(s.low) + "–" + number(s.high) + ")"
		}
	}
	switch scale, suffix := row.Unit.scale(row.Target); {
	case row.Target == 0:
	case !row.absolute():
		target = fmt.Sprintf("≥ %g", row.Target)
	case row.Unit == PerSecond:
		target = fmt.Sprintf("≥ %g%s", row.Target/scale, suffix)
	default:
		target = fmt.Sprintf("≤ %g%s", row.Target/scale, suffix)
	}
	return append(cells, ratio, target, string(r.verdict(row)))
}

func (s Series) cell(unit Unit) string {
	if s.Void != "" {
		return "void"
	}
	figure, ok := s.spread()
	if !ok {
		return ""
	}
	text := unit.Format(figure.median)
	if len(s.Values) > 1 {
		scale, _ := unit.scale(figure.median)
		text += fmt.Sprintf(" (%s–%s, n=%d)", number(figure.low/scale), number(figure.high/scale), len(s.Values))
	}
	if s.Detail != "" {
		text += ": " + s.Detail
	}
	return text
}

// Format returns value with three significant digits and a fitting prefix.
func (u Unit) Format(value float64) string {
	scale, suffix := u.scale(value)
	return number(value/scale) + suffix
}

func (u Unit) scale(value float64) (float64, string) {
	switch {
	case u == Times:
		return 1, "×"
	case u == PerSecond:
		return 1, "/s"
	case u == Bytes && value >= 1e6:
		return 1e6, " MB"
	case u == Bytes && value >= 1e3:
		return 1e3, " KB"
	case u == Seconds && value < 1e-3:
		return 1e-6, " µs"
	case u == Seconds && value < 1:
		return 1e-3, " ms"
	default:
		return 1, " " + string(u)
	}
}

func number(value float64) string {
	decimals := 0
	if value > 0 {
		decimals = max(2-int(math.Floor(math.Log10(value))), 0)
	}
	return strconv.FormatFloat(value, 'f', decimals, 64)
}
