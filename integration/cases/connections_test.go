package cases

import (
	"fmt"
	"testing"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// https://github.com/etcd-io/etcd/pull/13985
func TestStreamLimitSilencesCaches(t *testing.T) {
	for name, c := range map[string]struct {
		etcdLimit, proxyLimit uint32
		caches, uncached      int
	}{
		"etcd allows 100":    {etcdLimit: 100, caches: 1000, uncached: 500},
		"a proxy allows 100": {proxyLimit: 100, caches: 120, uncached: 120},
		// The watches fit exactly, and leave no stream for the scans that confirm them.
		"etcd allows 20": {etcdLimit: 20, caches: 19},
	} {
		t.Run(name, func(t *testing.T) {
			if c.caches < 1000 {
				t.Parallel()
			}
			etcd := testenv.StartEtcd(t, testenv.WithStreamLimit(c.etcdLimit))
			transport := etcd.Transport()
			if c.proxyLimit > 0 {
				proxy := testenv.StartProxy(t, etcd.Members[0])
				proxy.LimitStreams(c.proxyLimit)
				transport = proxy.Transport()
			}
			f := newFleet(t, etcd, transport, patient)
			f.addWatchedCaches(c.caches)
			f.addUncachedWatches(c.uncached)

			expectService := func(id string, objects int) {
				f.expectDelivery(id)
				f.awaitAllReady()
				// Only a progress notification can bring a cache to this revision.
				revision := etcd.WriteElsewhere(1)
				for _, store := range f.stores {
					list := store.MustList(t, testenv.Query{})
					expect.Equal(t, "revision of a consistent list", testenv.Revision(list), revision)
					expect.Equal(t, "objects", len(list.Items), objects)
				}
			}
			expectService("ns/before", 1)
			etcd.Restart()
			expectService("ns/after", 2)
		})
	}
}

// https://github.com/etcd-io/etcd/pull/13985
func TestUncachedWatchesTakeEveryStream(t *testing.T) {
	const limit = 10
	s := newScene(t)
	s.proxy.LimitStreams(limit)
	f := s.fleet(patient)
	f.addWatchedCaches(1)
	f.addUncachedWatches(10 * limit)
	f.expectDelivery("ns/a")

	// A fill, and then every resumption, competes with the clients' watches.
	f.addWatchedCaches(1)
	f.expectDelivery("ns/b")
	s.proxy.CutWatches()
	f.expectDelivery("ns/c")
	f.awaitAllReady()
}

func TestConnectionsStayFewWithoutALimit(t *testing.T) {
	t.Parallel()
	const perMember = 2
	etcd := testenv.StartEtcd(t, testenv.WithMembers(3))
	var proxies []*testenv.Proxy
	var endpoints []string
	for _, member := range etcd.Members {
		proxy := testenv.StartProxy(t, member)
		proxies, endpoints = append(proxies, proxy), append(endpoints, proxy.Endpoint())
	}
	f := newFleet(t, etcd, testenv.TransportTo(endpoints...))
	f.addWatchedCaches(150)
	f.addUncachedWatches(200)

	for _, id := range []string{"ns/before", "ns/after"} {
		f.expectDelivery(id)
		f.awaitAllReady()
		for _, proxy := range proxies {
			// Asking for a member's version takes a connection for a moment.
			testenv.Eventually(t, func() error {
				if open := proxy.Counts().Connections; open > perMember {
					return fmt.Errorf("%d connections to one member, want %d", open, perMember)
				}
				return nil
			})
		}
		for _, proxy := range proxies {
			proxy.CutWatches()
		}
	}
}
