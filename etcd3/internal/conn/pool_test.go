package conn

import (
	"testing"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apiserver/pkg/server/egressselector"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/crowsnest/crowsnest/internal/expect"
)

type tunnel struct{ dial utilnet.DialFunc }

func (t *tunnel) lookup(egressselector.NetworkContext) (utilnet.DialFunc, error) { return t.dial, nil }

// Behind two tunnels, one address names two clusters.
func TestEachEgressDialerHasItsOwnConnections(t *testing.T) {
	through := func(via *tunnel) storagebackend.TransportConfig {
		return storagebackend.TransportConfig{ServerList: []string{"https://etcd:2379"}, EgressLookup: via.lookup}
	}
	first, second := through(&tunnel{}), through(&tunnel{})
	copied := first
	expect.Equal(t, "two dialers share", keyOf(first) == keyOf(second), false)
	expect.Equal(t, "copies of one configuration share", keyOf(first) == keyOf(copied), true)
}
