package dropin

import (
	"testing"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestABusyNeighbourStarvesNoWatchList(t *testing.T) {
	// It is not parallel: under the race detector, its writes would outlast the watch on a share of a core.
	const budget, count, rewritten = 16 << 20, 400, 400_000
	for _, b := range []backend{crowsnest, wrapOnly} {
		t.Run(string(b), func(t *testing.T) {
			etcd := testenv.StartEtcd(t)
			seedPods(etcd, noisyPods(count, 40_000))
			s := startPods(t, b, etcd.Transport(), withCache(cacher.WithMemoryBudget(budget))).filled(t)
			w := s.watch(t, get(podsIn("a")+watchList))
			w.expect(t, "ADDED pod-00000")
			s.must(t, put(newPod("a", "own", 0)))
			for range 2 * budget / rewritten {
				neighbour := noisyPods(1, rewritten)
				neighbour[0].Namespace = "busy"
				seedPods(etcd, neighbour)
			}
			s.must(t, get(podsIn("none")))
			for range count - 1 {
				expect.Equal(t, "an initial event", w.next(t).Type, watch.Added)
			}
			w.expect(t, "BOOKMARK", "ADDED own")
		})
	}
}
