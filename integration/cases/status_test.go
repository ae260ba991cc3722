package cases

import (
	"fmt"
	"testing"

	"k8s.io/component-base/metrics/legacyregistry"
	"k8s.io/component-base/metrics/testutil"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func (r replica) status() cacher.ResourceStatus { return r.cacher.Status().Resources[0] }

// budgeted is the memory that the budget bounds.
func budgeted(m cacher.MemoryStatus) int64 {
	return m.History + m.Frames + m.Shared + m.Indexes + m.Snapshots + m.Incoming
}

// awaitApplied waits until the writer is done with what it has read from etcd. Watchers can have a
// batch's events before it has made room for them.
func awaitApplied(t *testing.T, r replica) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if incoming := r.status().Memory.Incoming; incoming > 0 {
			return fmt.Errorf("%d bytes from etcd are still being applied", incoming)
		}
		return nil
	})
}

func awaitWatchers(t *testing.T, r replica, want int) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if got := r.status().Watchers; got != want {
			return fmt.Errorf("the cache has %d watchers, want %d", got, want)
		}
		return nil
	})
}

func awaitState(t *testing.T, r replica, want cacher.State) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if got := r.status().State; got != want {
			return fmt.Errorf("the cache is %s, want %s", got, want)
		}
		return nil
	})
}

// expectRebuilt checks that the status view, the log and the metrics each tell of one rebuild.
func expectRebuilt(t *testing.T, r replica, cause string) {
	t.Helper()
	r.WaitReady(t)
	resource := r.Resource.Config.GroupResource.Resource
	expect.Equal(t, "rebuilds", r.status().Rebuilds, 1)
	if len(testenv.Logged(fmt.Sprintf("%q", resource), "rebuilding", cause)) == 0 {
		t.Errorf("the log does not give %q as the cause of a rebuild: %q", cause, testenv.Logged(resource))
	}
	expect.Equal(t, "rebuilds counted as "+cause, r.metric(t, "crowsnest_rebuilds_total", "cause", cause), 1)
}

// metric adds up the resource's series of a counter or gauge in which a label has the given value.
func (r replica) metric(t *testing.T, name, label, value string) (sum float64) {
	t.Helper()
	families, err := legacyregistry.DefaultGatherer.Gather()
	expect.NoError(t, err)
	labels := map[string]string{"resource": r.Resource.Config.GroupResource.Resource, label: value}
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			if family.GetName() == name && testutil.LabelsMatch(metric, labels) {
				sum += metric.GetCounter().GetValue() + metric.GetGauge().GetValue()
			}
		}
	}
	return sum
}
