package report

import "slices"

type spread struct{ median, low, high float64 }

func (s Series) spread() (spread, bool) {
	n := len(s.Values)
	if n == 0 {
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
	return spread{median: above.median / below.median, low: above.low / below.high, high: above.high / below.low}, true
}

// Median returns the series' figure, if it has one that counts.
func (s Series) Median() (float64, bool) {
	figure, ok := s.spread()
	return figure.median, ok
}
