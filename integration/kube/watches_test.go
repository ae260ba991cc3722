//go:build kube

package kube

import (
	"fmt"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/crowsnest/crowsnest/integration/testenv/program"
	"github.com/crowsnest/crowsnest/internal/expect"
)

var watchSeries = regexp.MustCompile(`(?m)^apiserver_((request_total|response_sizes_count|request_duration_seconds_count)\{.*"(beacons|podtemplates|csinodes|endpoints)".*"WATCH"|requested_deprecated_apis\{.*"endpoints").*`)

// testWatchMetrics has a watch on each kind of route. Crowsnest records most of them in the router's place.
func testWatchMetrics(t *testing.T, p pair) {
	const custom, query = "/apis/kube.example.com/v1", "?watch=true&timeoutSeconds=1"
	const byName = query + "&fieldSelector=metadata.name%3Done"
	paths := []string{
		"/api/v1/podtemplates" + query, "/api/v1/namespaces/default/podtemplates" + byName, "/api/v1/watch/namespaces/default/podtemplates/one" + query,
		"/apis/storage.k8s.io/v1/csinodes" + byName, "/api/v1/namespaces/default/endpoints" + query, // deprecated
		custom + "/beacons" + query, custom + "/namespaces/default/beacons" + query, custom + "/namespaces/default/beacons" + byName,
	}
	p.same(t, "the series of watches", func(s *server) (series string) {
		expect.NoError(t, s.Define(patience(t), beacon))
		var watches sync.WaitGroup
		for _, path := range paths {
			watches.Go(func() {
				if _, err := s.Get(t.Context(), path); err != nil {
					t.Error(err)
				}
			})
		}
		watches.Wait()
		program.Eventually(t, func() error {
			series = strings.Join(watchSeries.FindAllString(string(s.get(t, "/metrics")), -1), "\n")
			if n := strings.Count(series, "apiserver_request_total"); n != len(paths) {
				return fmt.Errorf("%d watches are recorded, want %d:\n%s", n, len(paths), series)
			}
			return nil
		})
		return series
	})
}
