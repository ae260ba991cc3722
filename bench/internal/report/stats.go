package report

import (
	"math"
	"slices"
)

// Percentile returns the smallest value that at least p percent of values do not exceed.
// It sorts values, which must not be empty.
func Percentile(values []float64, p float64) float64 {
	slices.Sort(values)
	return values[max(int(math.Ceil(p*float64(len(values))/100)), 1)-1]
}

type spread struct{ median, low, high float64 }

func (s Series) spread() (spread, bool) {
	n := len(s.Values)
	if n == 0 || s.Void != "" {
		return spread{}, false
	}
	sorted := slices.Sorted(slices.Values(s.Values))
	return spread{median: (sorted[(n-1)/2] + sorted[n/2]) / 2, low: sorted[0], high: sorted[n-1]}, true
}

// ratio is stock's cost over ours, by medians. Its range sets our worst repetition against stock's
// best, and our best against stock's worst.
func (r Row) ratio() (spread, bool) {
	above, haveStock := r.Series[Stock].spread()
	below, haveOurs := r.Series[Crowsnest].spread()
	if !haveStock || !haveOurs || r.Unit == Times || above.low <= 0 || below.low <= 0 {
		return spread{}, false
	}
	if r.Unit == PerSecond {
		above, below = below, above
	}
	return spread{median: above.median / below.median, low: above.low / below.high, high: above.high / below.low}, true
}

func (r Row) absolute() bool { return r.Absolute || r.Unit == Times }

type verdict string

const (
	unjudged verdict = ""
	met      verdict = "met"
	missed   verdict = "**missed**"
	void     verdict = "**void**"
)

func (r *Results) verdict(row Row) verdict {
	if row.Series[Stock].Void != "" || row.Series[Crowsnest].Void != "" {
		return void
	}
	figure, known := row.ratio()
	holds := figure.median >= row.Target
	if row.absolute() {
		figure, known = row.Series[Crowsnest].spread()
		holds = figure.median <= row.Target
		if row.Unit == PerSecond {
			holds = figure.median >= row.Target
		}
	}
	switch {
	case !known || row.Target == 0 || r.Setup.Quick:
		return unjudged
	case holds:
		return met
	default:
		return missed
	}
}

// Median returns the series' figure, if it has one that counts.
func (s Series) Median() (float64, bool) {
	figure, ok := s.spread()
	return figure.median, ok
}
