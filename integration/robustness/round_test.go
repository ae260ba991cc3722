package robustness

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
)

const (
	// operationsPerFault must be answered before each fault. Counting them, and not time, gives a
	// busy machine as much of a test as an idle one.
	operationsPerFault = 150
	wholeRound         = time.Hour
)

// round is a stretch of traffic in which each fault strikes once.
type round struct {
	*system
	start int64
	// The round passes three points: traffic stops, the last writes are in, and stuck clients read.
	running, sealed, unstuck context.Context
	// opening is held for reading while a watch opens, so that none starts after the last writes.
	opening sync.RWMutex
	// lastWrites is where the last writes begin, and lastRevision follows them and changes no Pod.
	// Both are set before the round is sealed.
	lastWrites, lastRevision int64

	mu      sync.Mutex
	history history
}

// runRound adds what the round exercised to the tally, and fails the test if a guarantee broke.
func (s *system) runRound(seed uint64, exercised tally) {
	defer func() {
		if s.t.Failed() {
			s.t.Logf("the round with seed %d failed", seed)
		}
	}()
	h := s.record(seed, exercised)
	for _, c := range checkers {
		if err := c.check(h); err != nil {
			s.t.Errorf("%s: %v", c.guarantee, err)
		}
	}
	exercised.add(h)
	s.witness.forgetBefore(h.start)
}

func (s *system) record(seed uint64, exercised tally) *history {
	r := &round{system: s, start: s.witness.read().last().number}
	var stop, seal, unstick context.CancelFunc
	r.running, stop = context.WithCancel(context.Background())
	r.sealed, seal = context.WithCancel(context.Background())
	r.unstuck, unstick = context.WithCancel(context.Background())
	var requesters, watchers, stuckWatchers sync.WaitGroup
	// A failure on this goroutine must not leave clients that outlive the test.
	defer func() {
		stop()
		seal()
		unstick()
		requesters.Wait()
		watchers.Wait()
		stuckWatchers.Wait()
	}()

	rng := rand.New(rand.NewPCG(seed, 0))
	r.startClients(rng, &requesters, &watchers, &stuckWatchers)
	faults := s.faults()
	for _, i := range rng.Perm(len(faults)) {
		r.awaitOperations()
		faults[i].strike(r, rng)
		exercised[faults[i].name]++
	}
	r.awaitOperations()

	r.opening.Lock()
	stop()
	r.opening.Unlock()
	requesters.Wait()
	r.writeLast()
	seal()
	watchers.Wait()
	r.inspectReplicas()
	unstick()
	stuckWatchers.Wait()
	return r.close()
}

func (r *round) startClients(rng *rand.Rand, requesters, watchers, stuckWatchers *sync.WaitGroup) {
	start := func(group *sync.WaitGroup, run func(client)) {
		c := client{r, rand.New(rand.NewPCG(rng.Uint64(), 0))}
		group.Go(func() { run(c) })
	}
	repeat := func(request func(client), pause time.Duration) {
		start(requesters, func(c client) {
			for rest(c.running, c.rng, pause) {
				request(c)
			}
		})
	}
	for range 3 {
		repeat(client.write, requestPause)
		repeat(client.read, requestPause)
		start(watchers, func(c client) { c.watchAround(prompt, 300*time.Millisecond) })
		start(watchers, func(c client) { c.watchAround(prompt, 10*time.Second) })
		start(watchers, func(c client) { c.watchAround(prompt, wholeRound) })
		start(watchers, func(c client) { c.watchAround(slow, 6*time.Second) })
	}
	if r.hasWideRevisions() {
		repeat(client.transact, transactionPause)
	}
	for _, replica := range r.replicas {
		for _, q := range []testenv.Query{{}, {Labels: "color=red"}} {
			start(stuckWatchers, func(c client) {
				c.watch(replica.process.Load(), &stream{query: q.WatchList(), pace: stuck}, wholeRound)
			})
		}
	}
}

func (r *round) recordOperation(o *operation) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case !unanswered(o.response.Err):
		r.history.operations = append(r.history.operations, o)
	case !o.isRead():
		r.history.unknown = append(r.history.unknown, o)
	}
}

func (r *round) recordStream(s *stream) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.history.streams = append(r.history.streams, s)
}

func (r *round) awaitOperations() {
	answered := func() int {
		r.mu.Lock()
		defer r.mu.Unlock()
		return len(r.history.operations)
	}
	before := answered()
	testenv.Eventually(r.t, func() error {
		if n := answered() - before; n < operationsPerFault {
			return fmt.Errorf("only %d requests were answered with no fault in force", n)
		}
		return nil
	})
}

// writeLast gives each namespace a Pod of every color on every node. So each watch has an event to
// wait for, and one that has gone silent cannot pass for complete.
func (r *round) writeLast() {
	r.lastWrites = r.mustWriteDirectly() + 1
	for i := range podCount() {
		last := content{"last", colors[i%len(colors)], nodes[i/len(colors)%len(nodes)]}
		r.mustWriteDirectly(clientv3.OpPut(etcdKey(podID(i)), string(last.encode(podID(i)))))
	}
	r.lastRevision = r.mustWriteDirectly()
}

func (r *round) inspectReplicas() {
	for _, replica := range r.replicas {
		p := replica.process.Load().WaitReady(r.t)
		testenv.Eventually(r.t, func() error {
			ctx, cancel := context.WithTimeout(asRequest(r.t.Context()), requestTimeout)
			defer cancel()
			list, err := p.ListPods(ctx, testenv.Query{})
			if err == nil {
				r.history.final = append(r.history.final, list)
			}
			return err
		})
		if p := replica.process.Load(); p.cacher != nil {
			r.history.memory = append(r.history.memory, settledMemory(p.cacher.Cacher))
		}
	}
}

// settledMemory waits out the two seconds for which history keeps a bulk revision after its last reader.
// That is far less than the history window, so what stuck clients hold would still show.
func settledMemory(c *cacher.Cacher) cacher.MemoryStatus {
	for deadline := time.Now().Add(5 * time.Second); ; time.Sleep(50 * time.Millisecond) {
		if m := c.Status().Memory; m.History <= m.Budget || time.Now().After(deadline) {
			return m
		}
	}
}

// close completes the history, once all clients have returned.
func (r *round) close() *history {
	h := &r.history
	h.ledger = r.awaitWitness(r.mustWriteDirectly())
	h.start, h.compacted = r.start, r.compacted
	h.unknown, r.unknown = slices.Concat(r.unknown, h.unknown), h.unknown
	return h
}
