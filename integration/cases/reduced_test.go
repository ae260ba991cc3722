package cases

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"k8s.io/component-base/metrics/legacyregistry"
	"k8s.io/component-base/metrics/testutil"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

// reducedModes returns the modes that crowsnest_reduced shows for a resource.
func reducedModes(t *testing.T, resource string) string {
	t.Helper()
	families, err := legacyregistry.DefaultGatherer.Gather()
	expect.NoError(t, err)
	var modes []string
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			if family.GetName() != "crowsnest_reduced" || metric.GetGauge().GetValue() == 0 || !testutil.LabelsMatch(metric, map[string]string{"resource": resource}) {
				continue
			}
			for _, label := range metric.GetLabel() {
				if label.GetName() == "mode" {
					modes = append(modes, label.GetValue())
				}
			}
		}
	}
	return strings.Join(modes, ",")
}

func TestReducedModesAreShown(t *testing.T) {
	t.Parallel()
	etcd := testenv.StartEtcd(t, testenv.WithMutualTLS())
	etcd.RestrictTo("/registry/")
	for name, c := range map[string]struct {
		arrange     func(*scene)
		mode, cause string
		option      cacher.Option
	}{
		"whole":    {arrange: func(*scene) {}},
		"old-etcd": {arrange: func(s *scene) { s.proxy.ReportVersion("3.5.12") }, mode: "no_progress", cause: "runs etcd 3.5.12"},
		"status":   {arrange: func(s *scene) { s.proxy.DenyStatus() }, mode: "no_progress", cause: "permission denied"},
		"compaction": {arrange: func(s *scene) { s.pods.Config.CompactionInterval = time.Hour }, mode: "no_compaction",
			cause: "compact_rev_key: etcdserver: permission denied"},
		"unpacked": {arrange: func(*scene) {}, option: cacher.WithPacking(false), mode: "unpacked", cause: "turned off"},
	} {
		t.Run(name, func(t *testing.T) {
			proxy, resource := testenv.StartProxy(t, etcd.Members[0]), "reduced-"+name
			s := &scene{t: t, etcd: etcd, proxy: proxy, pods: testenv.NewResource(resource, proxy.Transport())}
			c.arrange(s)
			r := s.open(c.option, func(s *settings.Settings) { s.Heartbeat = 50 * time.Millisecond })
			testenv.Eventually(t, func() error {
				reduced, modes := r.status().Reduced, reducedModes(t, resource)
				if modes != c.mode || !strings.Contains(reduced, c.cause) || (reduced == "") != (c.mode == "") {
					return fmt.Errorf("the metric shows %q and the status %q, want %q and %q", modes, reduced, c.mode, c.cause)
				}
				return nil
			})
		})
	}
}
