package robustness

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage/value"

	"github.com/crowsnest/crowsnest/integration/testenv"
)

// The faults in this file change what a replica makes of the values in etcd.

// outageTime is several times the freshness timeout.
const outageTime = 3 * time.Second

var errKMS = errors.New("the KMS plugin dropped a call")

// requestKey marks the contexts of clients' requests.
type requestKey struct{}

func asRequest(ctx context.Context) context.Context {
	return context.WithValue(ctx, requestKey{}, true)
}

// flakyKMS leaves values as they are. It fails the cache's own reads: some, but no value twice, or
// all while it is away. No client may ever hear of it. A request's own read is spared: it would fail on stock too.
type flakyKMS struct {
	mu     sync.Mutex
	due    int
	failed map[string]bool
	away   bool
}

func (k *flakyKMS) TransformToStorage(_ context.Context, data []byte, _ value.Context) ([]byte, error) {
	return data, nil
}

func (k *flakyKMS) TransformFromStorage(ctx context.Context, data []byte, _ value.Context) ([]byte, bool, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if ctx.Value(requestKey{}) != nil || !k.away && (k.due == 0 || k.failed[string(data)]) {
		return data, false, nil
	}
	k.due = max(0, k.due-1)
	k.failed[string(data)] = true
	return nil, false, errKMS
}

// fail returns once n more calls have failed.
func (k *flakyKMS) fail(r *round, n int) {
	k.mu.Lock()
	k.due = n
	k.mu.Unlock()
	testenv.Eventually(r.t, func() error {
		k.mu.Lock()
		defer k.mu.Unlock()
		if k.due > 0 {
			return fmt.Errorf("%d calls of the KMS are still to fail", k.due)
		}
		return nil
	})
}

func (k *flakyKMS) setAway(away bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.away = away
}

// giveKMS restarts a replica with one. One that always had it would never serve a consistent get from its cache.
func (r *round) giveKMS(rng *rand.Rand) (*flakyKMS, *process) {
	kms, replica := &flakyKMS{failed: map[string]bool{}}, r.anyUnpinned(rng)
	replica.restartWith(r.t, kms, false)
	r.awaitFollowing(replica.process.Load())
	return kms, replica.process.Load()
}

func (r *round) failTransformer(rng *rand.Rand) {
	kms, _ := r.giveKMS(rng)
	for range 3 {
		rest(r.t.Context(), rng, faultTime/4)
		kms.fail(r, 2)
	}
}

func (r *round) removeKMS(rng *rand.Rand) {
	kms, p := r.giveKMS(rng)
	kms.setAway(true)
	kms.fail(r, 1)
	time.Sleep(outageTime)
	kms.setAway(false)
	r.awaitFollowing(p)
}

// upgrade restarts a replica with a release that has a new default. That is for a resource of its own,
// as the checkers know one meaning of each Pod. No event tells of it, and its informer must learn of it all the same.
func (r *round) upgrade(rng *rand.Rand) {
	replica := r.anyUnpinned(rng)
	old := replica.process.Load()
	resource := testenv.NewResource(upgradedResource, old.Resource.Config.Transport)
	store := old.cacher.Open(resource)
	server := testenv.NewServer(store)
	ctx, stop := context.WithCancel(r.t.Context())
	defer stop()
	informer := server.StartInformerUntil(ctx, r.t, testenv.Query{})
	awaitInformer := func(id, stamp, hostname string) {
		testenv.Eventually(r.t, func() error {
			obj, _, _ := informer.GetStore().GetByKey(id)
			if pod, ok := obj.(*example.Pod); !ok || pod.Annotations[stampAnnotation] != stamp || pod.Spec.Hostname != hostname {
				return fmt.Errorf("the informer has %v, want the stamp %s and the hostname %q", obj, stamp, hostname)
			}
			return nil
		})
	}
	// The second comes by watch: client-go lists again anyway after a short watch without events.
	stamp := testenv.RV(r.stamps.Add(1))
	for _, id := range []string{"ns/first", "ns/second"} {
		r.mustWriteDirectly(clientv3.OpPut(resource.EtcdKey(id), string(content{stamp: stamp}.encode(id))))
		awaitInformer(id, stamp, "")
	}

	server.Serve(nil)
	store.Destroy()
	r.mustWriteDirectly()
	replica.restart(r.t)
	resource.Config.Codec = testenv.Defaulting{Codec: resource.Config.Codec}
	store = replica.process.Load().cacher.Open(resource)
	defer store.Destroy()
	server.Serve(store)
	awaitInformer("ns/first", stamp, testenv.DefaultHostname)
}
