package conformance

import (
	"testing"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
)

func TestMain(m *testing.M) {
	testenv.SetParallelism(8)
	testenv.Main(m)
}

type opener func(testing.TB, *testenv.Resource) *testenv.Store

// layer is one of the library's two implementations of storage.Interface, with its stock counterpart.
type layer struct {
	name        string
	cached      bool
	open, stock opener
}

var (
	etcd3Layer = layer{
		name:  "etcd3",
		open:  func(t testing.TB, r *testenv.Resource) *testenv.Store { return crowsnest.OpenUncached(t, r, nil) },
		stock: testenv.OpenStockUncached,
	}
	cacherLayer = layer{
		name:   "cacher",
		cached: true,
		open:   func(t testing.TB, r *testenv.Resource) *testenv.Store { return crowsnest.Open(t, r) },
		stock:  testenv.OpenStock,
	}
	// backendLayer is the cache over the stock etcd store. It runs the cacher's part of upstream's tests.
	backendLayer = layer{name: "backend", cached: true}
	layers       = []layer{etcd3Layer, cacherLayer}
)

// onBothLayers makes t parallel, and runs a parallel subtest for each layer.
func onBothLayers(t *testing.T, test func(*testing.T, layer)) {
	t.Parallel()
	for _, l := range layers {
		t.Run(l.name, func(t *testing.T) {
			t.Parallel()
			test(t, l)
		})
	}
}

// startProxied returns an etcd, a proxy for it, and the Pods behind that proxy.
func startProxied(t *testing.T) (*testenv.Etcd, *testenv.Proxy, *testenv.Resource) {
	etcd := testenv.StartEtcd(t)
	proxy := testenv.StartProxy(t, etcd.Members[0])
	return etcd, proxy, testenv.Pods(proxy.Transport())
}
