//go:build kube

package kube

import (
	"testing"

	"github.com/crowsnest/crowsnest/integration/testenv"
)

// TestSameAsStock drives a stock server and one on Crowsnest with kubectl, and compares all that it prints.
func TestSameAsStock(t *testing.T) {
	t.Parallel()
	keys := newKeyring(t, oldKey)
	flags := append(keys.flags(), "--event-ttl=3s", "--service-node-port-range=30000-30001")
	p := pair{
		stock:     newServer(t, stock, testenv.StartEtcd(t), flags...).start(t),
		crowsnest: newServer(t, crowsnest, testenv.StartEtcd(t), flags...).start(t),
	}
	secrets := storeSecrets(t, p)
	// The servers take up to a minute to notice this, which the other scripts make use of.
	keys.set(t, newKey, oldKey)

	t.Run("kubectl", func(t *testing.T) {
		for namespace, script := range map[string]func(*testing.T, pair){
			"services":         testServices,
			"pods":             testPods,
			"events":           testEvents,
			"rbac":             testRBAC,
			"paging":           testPaging,
			"custom-resources": testCustomResources,
		} {
			t.Run(namespace, func(t *testing.T) {
				t.Parallel()
				script(t, p.in(t, namespace))
			})
		}
	})
	t.Run("a new definition", func(t *testing.T) { testDefineAwaitsTheCache(t, p.stock) })
	t.Run("metrics of watches", func(t *testing.T) { testWatchMetrics(t, p) })
	if !t.Run("key rotation", func(t *testing.T) { testKeyRotation(t, secrets, keys) }) {
		return
	}
	p.stock.stop(t)
	t.Run("bytes", func(t *testing.T) {
		testSameBytes(t, newServer(t, stock, p.crowsnest.etcd, flags...).start(t), p.crowsnest)
	})
	p.crowsnest.stop(t)
}
