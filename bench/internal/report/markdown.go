package report

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

const ratioLegend = "The ratio is stock's cost ÷ Crowsnest's, so above 1 Crowsnest is better."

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
		ratioLegend + "\n")

	var sections []string
	lines := map[string][][]string{}
	for _, row := range r.Rows {
		if lines[row.Section] == nil {
			sections = append(sections, row.Section)
		}
		lines[row.Section] = append(lines[row.Section], row.cells())
	}
	for _, section := range sections {
		fmt.Fprintf(&b, "\n## %s\n\n%s", section, table([]string{"Work", "Shape", "Stock", "Crowsnest", "Ratio"}, lines[section]))
	}
	for _, row := range r.Rows {
		for _, contender := range Contenders {
			if reason := row.Series[contender].Void; reason != "" {
				fmt.Fprintf(&b, "\n- A void repetition of `%s`, %s, %s: %q\n", row.ID, row.Shape, contender, reason)
			}
		}
	}
	return b.String()
}

func table(header []string, lines [][]string) string {
	var b strings.Builder
	for _, line := range append([][]string{header, slices.Repeat([]string{"---"}, len(header))}, lines...) {
		fmt.Fprintf(&b, "| %s |\n", strings.Join(line, " | "))
	}
	return b.String()
}

func (r Row) cells() []string {
	var ratio string
	if s, ok := r.ratio(); ok {
		ratio = "**" + number(s.median) + "**"
		if s.low != s.high {
			ratio += " (" + s.span(1) + ")"
		}
	}
	return []string{fmt.Sprintf("%s (`%s`)", r.Title, r.ID), r.Shape, r.Series[Stock].cell(r.Unit), r.Series[Crowsnest].cell(r.Unit), ratio}
}

// span gives the range in multiples of scale.
func (s spread) span(scale float64) string { return number(s.low/scale) + "–" + number(s.high/scale) }

func (s Series) cell(unit Unit) string {
	figure, ok := s.spread()
	if !ok && s.Void != "" {
		return "void"
	} else if !ok {
		return ""
	}
	text := unit.Format(figure.median)
	if len(s.Values) > 1 {
		scale, _ := unit.scale(figure.median)
		text += fmt.Sprintf(" (%s, n=%d)", figure.span(scale), len(s.Values))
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
