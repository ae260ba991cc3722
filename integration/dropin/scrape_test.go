package dropin

import (
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
)

// samples maps each series of a scrape, spelled as in the text format, to its value.
type samples map[string]float64

func (s *server) scrape(t *testing.T) samples {
	t.Helper()
	all := samples{}
	for line := range strings.Lines(s.must(t, get("/metrics")).Body) {
		space := strings.LastIndexByte(line, ' ')
		if strings.HasPrefix(line, "#") || strings.Contains(line, "_bucket{") {
			continue
		}
		value, err := strconv.ParseFloat(strings.TrimSpace(line[space:]), 64)
		expect.NoError(t, err)
		all[line[:space]] = value
	}
	return all
}

// named returns the series whose beginning matches a pattern, in order.
func (s samples) named(pattern string) []string {
	re := regexp.MustCompile("^(?:" + pattern + ")")
	return slices.DeleteFunc(slices.Sorted(maps.Keys(s)), func(series string) bool { return !re.MatchString(series) })
}

func (s samples) sum(pattern string) (total float64) {
	for _, series := range s.named(pattern) {
		total += s[series]
	}
	return total
}
