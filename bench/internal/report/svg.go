package report

import (
	"fmt"
	"html"
	"math"
	"strings"
)

const (
	chartWidth = 1000
	plotLeft   = 440
	plotRight  = 960
	plotTop    = 84
	barHeight  = 11
	rowGap     = 7

	ink       = "#1f2328"
	gridColor = "#d0d7de"
	lossColor = "#cf222e"
)

// shapeColors names the shapes that the chart shows.
var shapeColors = map[string]string{"typed": "#0969da", "unstructured": "#e69f00"}

type bar struct {
	Row
	spread
}

// SVG draws each ratio as a bar from 1, on a logarithmic scale. It paints its own background, so
// that it reads the same on a light page and a dark one.
func (r *Results) SVG() string {
	var groups [][]bar
	low, high := 0.1, 10.0
	for _, row := range r.Rows {
		ratio, ok := row.ratio()
		if !ok || shapeColors[row.Shape] == "" {
			continue
		}
		if len(groups) == 0 || groups[len(groups)-1][0].Title != row.Title {
			groups = append(groups, nil)
		}
		groups[len(groups)-1] = append(groups[len(groups)-1], bar{row, ratio})
		low, high = min(low, ratio.low/2), max(high, ratio.high*1.2)
	}
	x := func(ratio float64) float64 {
		return plotLeft + (plotRight-plotLeft)*math.Log(ratio/low)/math.Log(high/low)
	}

	var bars, b canvas
	y := float64(plotTop)
	for i, group := range groups {
		height := float64(len(group)*(barHeight+1) + rowGap)
		if i%2 == 0 {
			b.rect(8, y, chartWidth-16, height, "#f3f5f7")
		}
		bars.text(plotLeft-10, y+height/2+4, 12, "end", ink, group[0].Title)
		for j, one := range group {
			bars.bar(one, x, y+rowGap/2.0+float64(j*(barHeight+1)))
		}
		y += height
	}
	for exponent := int(math.Ceil(math.Log10(low) - 1e-9)); math.Pow10(exponent) <= high; exponent++ {
		tick, color := math.Pow10(exponent), gridColor
		if exponent == 0 {
			color = ink
		}
		b.rect(x(tick)-0.5, plotTop-4, 1, y-plotTop+4, color)
		b.text(x(tick), plotTop-8, 11, "middle", ink, fmt.Sprintf("%g×", tick))
	}
	b.text(16, 28, 16, "start", ink, "Stock's cost ÷ Crowsnest's")
	b.text(16, 48, 12, "start", ink, "Right of 1× Crowsnest is better; left of it, with the figure in red, stock is. Thin lines span the repetitions.")
	for i, key := range []struct{ shape, name string }{{"typed", "built-in kind"}, {"unstructured", "custom resource"}} {
		b.rect(float64(16+i*110), 60, 12, barHeight, shapeColors[key.shape])
		b.text(float64(32+i*110), 70, 12, "start", ink, key.name)
	}

	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%.0[2]f" viewBox="0 0 %[1]d %.0[2]f" font-family="Helvetica, Arial, sans-serif" role="img">
<title>Crowsnest beside the stock watch cache</title>
<rect width="%[1]d" height="%.0[2]f" rx="8" fill="#ffffff"/>
%[3]s%[4]s</svg>
`, chartWidth, y+12, b.String(), bars.String())
}

type canvas struct{ strings.Builder }

func (c *canvas) bar(b bar, x func(float64) float64, y float64) {
	c.rect(min(x(1), x(b.median)), y, math.Abs(x(b.median)-x(1)), barHeight, shapeColors[b.Shape])
	c.rect(x(b.low), y+barHeight/2.0-0.5, x(b.high)-x(b.low), 1, ink)
	if b.median < 1 {
		c.text(x(b.low)-5, y+barHeight-2, 10, "end", lossColor, number(b.median))
	} else {
		c.text(x(b.high)+5, y+barHeight-2, 10, "start", ink, number(b.median))
	}
}

func (c *canvas) rect(x, y, width, height float64, color string) {
	_, _ = fmt.Fprintf(c, `<rect x="%.1f" y="%.1f" width="%.1f" height="%.1f" fill="%s"/>`+"\n", x, y, width, height, color)
}

func (c *canvas) text(x, y float64, size int, anchor, color, text string) {
	_, _ = fmt.Fprintf(c, `<text x="%.1f" y="%.1f" font-size="%d" text-anchor="%s" fill="%s">%s</text>`+"\n", x, y, size, anchor, color, html.EscapeString(text))
}
