package robustness

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// The faults in this file strike at what a replica's clients share: its connections, its
// dispatch and its storage.

// limitStreams leaves a replica few streams on each connection, and clients who want more than all of them.
func (r *round) limitStreams(rng *rand.Rand) {
	const limit, watches = 4, 24
	replica := r.anyCrowsnest(rng)
	for _, p := range replica.proxies {
		p.LimitStreams(limit)
		defer p.LimitStreams(0)
	}
	process := replica.process.Load()
	others := process.cacher.OpenUncached(testenv.NewResource("others", process.Resource.Config.Transport))
	defer others.Destroy()
	for range watches {
		_, err := others.WatchPods(r.t.Context(), testenv.From(r.reached()))
		expect.NoError(r.t, err)
	}
	r.cutStreams(replica)
	r.awaitFollowing(process)
}

// awaitFollowing waits until a replica's cache is Ready, and has a write made after the call.
func (r *round) awaitFollowing(p *process) {
	revision := r.mustWriteDirectly()
	testenv.Eventually(r.t, func() error {
		for _, status := range p.cacher.Status().Resources {
			if status.State != cacher.StateUncached && (status.State != cacher.StateReady || status.Revision < revision) {
				return fmt.Errorf("%s is %s at revision %d, want Ready at %d: %s", p.name, status.State, status.Revision, revision, status.Cause)
			}
		}
		return nil
	})
}

// deleteInBulk removes every Pod in one revision, which has more events than a watcher's channel holds.
func (r *round) deleteInBulk(rng *rand.Rand) {
	const transactions = 2
	for i := range transactions {
		var puts []clientv3.Op
		for j := range maxBacklog/transactions + 10 {
			id := fmt.Sprintf("bulk/p%d-%d", i, j)
			puts = append(puts, clientv3.OpPut(etcdKey(id), string(content{"bulk", pick(rng, colors...), nodes[0]}.encode(id))))
		}
		r.mustWriteDirectly(puts...)
	}
	r.mustWriteDirectly(clientv3.OpDelete(etcdKey(""), clientv3.WithPrefix()))
}

// replaceStorage does what a server does when a definition changes.
func (r *round) replaceStorage(rng *rand.Rand) {
	replica := r.anyUnpinned(rng)
	old, before := replica.process.Load(), r.reached()
	r.mustWriteDirectly() // the edit of the definition
	if rng.IntN(2) == 0 {
		old.stop()
	}
	next := &process{Store: old.cacher.Start(old.Resource), name: old.name, cacher: old.cacher, backfills: old.backfills}
	replica.process.Store(next)
	old.stop()
	if next.backfills {
		return // Its owner has vouched for what values mean.
	}

	var stream testenv.Stream
	testenv.Eventually(r.t, func() (err error) {
		stream, err = next.WatchPods(r.t.Context(), testenv.From(before))
		return err
	})
	defer stream.Stop()
	stream.ExpectError(r.t, http.StatusGone)
}

// watchHostilely has a client with a huge selector watch an object with a great many labels.
// Its watch is recorded and checked like any other.
func (r *round) watchHostilely(rng *rand.Rand) {
	const id, terms, labels, updates = "hostile/p", 2000, 500, 5
	absent := make([]string, terms)
	for i := range absent {
		absent[i] = fmt.Sprint("!absent-", i)
	}
	q := testenv.Query{Namespace: "hostile", Labels: strings.Join(absent, ","), RV: testenv.RV(r.reached())}
	c, p := client{r, rand.New(rand.NewPCG(rng.Uint64(), 0))}, r.anyCrowsnest(rng).process.Load()
	var watching sync.WaitGroup
	defer watching.Wait()
	watching.Go(func() { c.watch(p, &stream{query: q}, faultTime) })

	pod := testenv.Pod(id)
	for i := range labels {
		testenv.SetLabels(fmt.Sprintf("present-%d=x", i))(pod)
	}
	for range updates {
		testenv.Touch(pod)
		r.mustWriteDirectly(clientv3.OpPut(etcdKey(id), runtime.EncodeOrDie(testenv.ProtobufCodec, pod)))
		rest(r.t.Context(), rng, faultTime/updates)
	}
	r.mustWriteDirectly(clientv3.OpPut(etcdKey(id), runtime.EncodeOrDie(testenv.ProtobufCodec, testenv.Pod(id))))
}
