package wiring

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"k8s.io/apiserver/pkg/server/options"
)

func TestWhichInformersHoldNoCopy(t *testing.T) {
	for want, test := range map[string]struct {
		etcd     options.EtcdOptions
		loopback []string
	}{
		"[nodes pods secrets] <nil>": {etcd: options.EtcdOptions{EnableWatchCache: true, WatchCacheSizes: []string{"events#0", "pods#100"}}},
		"[] <nil>":                   {},
		"[pods] <nil>":               {etcd: options.EtcdOptions{EnableWatchCache: true, WatchCacheSizes: []string{"secrets#0"}}, loopback: []string{"nodes"}},
		`but not of "Pods"`:          {loopback: []string{"Pods"}},
	} {
		resources, err := chosen(&test.etcd, test.loopback)
		if got := fmt.Sprint(slices.Sorted(maps.Keys(resources)), err); !strings.HasSuffix(got, want) {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
