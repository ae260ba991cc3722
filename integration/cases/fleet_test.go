package cases

import (
	"fmt"
	"slices"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// fleet is a replica with many resources, as a server with many custom resources is.
type fleet struct {
	*crowsnest.Replica
	t         *testing.T
	etcd      *testenv.Etcd
	transport storagebackend.TransportConfig

	stores  []*testenv.Store
	streams []testenv.Stream
}

func newFleet(t *testing.T, etcd *testenv.Etcd, transport storagebackend.TransportConfig, opts ...cacher.Option) *fleet {
	return &fleet{Replica: crowsnest.NewReplica(t, opts...), t: t, etcd: etcd, transport: transport}
}

func (s *scene) fleet(opts ...cacher.Option) *fleet {
	return newFleet(s.t, s.etcd, s.proxy.Transport(), opts...)
}

func (f *fleet) nextResource() *testenv.Resource {
	return testenv.NewResource(fmt.Sprint("fleet-", len(f.stores)), f.transport)
}

// addCaches opens n more cached resources, and returns them when they are ready.
func (f *fleet) addCaches(n int) []*testenv.Store {
	f.t.Helper()
	for range n {
		f.stores = append(f.stores, f.Start(f.nextResource()))
	}
	added := f.stores[len(f.stores)-n:]
	for _, store := range added {
		store.WaitReady(f.t)
	}
	return added
}

// addWatchedCaches is addCaches with one watch on each.
func (f *fleet) addWatchedCaches(n int) {
	f.t.Helper()
	added := f.addCaches(n)
	now := testenv.From(f.etcd.Revision())
	for _, store := range added {
		f.streams = append(f.streams, store.MustWatch(f.t, now))
	}
}

// addUncachedWatches opens one more resource, without a cache, and n watches on it.
func (f *fleet) addUncachedWatches(n int) {
	f.t.Helper()
	store, now := f.OpenUncached(f.nextResource()), testenv.From(f.etcd.Revision())
	f.stores = append(f.stores, store)
	for range n {
		f.streams = append(f.streams, store.MustWatch(f.t, now))
	}
}

// expectDelivery creates an object in every resource, and waits for it on every watch.
func (f *fleet) expectDelivery(id string) {
	f.t.Helper()
	const maxOpsInTransaction = 100
	value := runtime.EncodeOrDie(testenv.ProtobufCodec, testenv.Pod(id))
	for stores := range slices.Chunk(f.stores, maxOpsInTransaction) {
		var puts []clientv3.Op
		for _, store := range stores {
			puts = append(puts, clientv3.OpPut(store.Resource.EtcdKey(id), value))
		}
		_, err := f.etcd.Client.Txn(f.t.Context()).Then(puts...).Commit()
		expect.NoError(f.t, err)
	}
	for i, stream := range f.streams {
		event, err := stream.NextChange()
		if err != nil {
			f.t.Fatalf("watch %d of %d, waiting for %s: %v", i+1, len(f.streams), id, err)
		}
		if event.Type != watch.Added || testenv.ID(event.Pod) != id {
			f.t.Fatalf("watch %d of %d got %v, want %s added", i+1, len(f.streams), event, id)
		}
	}
}

// awaitAllReady waits until every cache is Ready, and checks that none was rebuilt to get there.
func (f *fleet) awaitAllReady() {
	f.t.Helper()
	testenv.Eventually(f.t, func() error {
		for _, r := range f.Status().Resources {
			if r.State != cacher.StateReady && r.State != cacher.StateUncached || r.Rebuilds > 0 {
				return fmt.Errorf("%s is %s after %d rebuilds: %s", r.Resource, r.State, r.Rebuilds, r.Cause)
			}
		}
		return nil
	})
}
