package robustness

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apiserver/pkg/storage/value"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/settings"
)

// requestTimeout is short, so that faults leave writes of unknown outcome.
const requestTimeout = 2 * time.Second

// profile is how a replica is configured.
type profile struct {
	// stock is the stock cacher, and backend is Crowsnest over the stock etcd store.
	stock, backend bool
	historyEvents  int
	memoryBudget   int64
}

var (
	roomy        = profile{historyEvents: 4000, memoryBudget: 64 << 20}
	shortHistory = profile{historyEvents: 16, memoryBudget: 64 << 20}
	modest       = profile{historyEvents: 200, memoryBudget: 512 << 10}
	tightBudget  = profile{historyEvents: 4000, memoryBudget: 64 << 10}
	overStock    = profile{backend: true, historyEvents: 4000, memoryBudget: 64 << 20}
	stockCacher  = profile{stock: true}
)

// apply also shortens the intervals, so that everything periodic happens many times in a round.
func (p profile) apply(s *settings.Settings) {
	s.MemoryBudget = p.memoryBudget
	s.HistoryMaxEvents = p.historyEvents
	s.HistoryMinEvents = min(s.HistoryMinEvents, p.historyEvents)
	s.HistoryWindow = 20 * time.Second
	s.EncodedIdle = time.Second
	s.BookmarkInterval = 100 * time.Millisecond
	s.Heartbeat = 200 * time.Millisecond
	s.FreshnessTimeout = 400 * time.Millisecond
	s.AuditInterval = 2 * time.Second
}

// process is a replica from one start to the next.
type process struct {
	*testenv.Store
	name      string
	cacher    *crowsnest.Replica // nil for stock
	backfills bool
	stopping  atomic.Bool
}

func (p *process) stop() {
	p.stopping.Store(true)
	p.Destroy()
}

// replica is one API server's storage. It reaches each member of etcd through a proxy of its own.
type replica struct {
	name    string
	profile profile
	// pinned keeps faults from restarting it.
	pinned  bool
	proxies []*testenv.Proxy
	process atomic.Pointer[process]
}

// restart does not wait for a Crowsnest replica's fill, so that requests meet it unready.
func (r *replica) restart(t *testing.T) { r.restartWith(t, nil, false) }

func (r *replica) restartWith(t *testing.T, transformer value.Transformer, backfill bool) {
	if old := r.process.Load(); old != nil {
		old.stop()
	}
	var endpoints []string
	for _, p := range r.proxies {
		endpoints = append(endpoints, p.Endpoint())
	}
	pods := testenv.Pods(testenv.TransportTo(endpoints...))
	pods.Config.Transformer = transformer
	next := &process{name: r.name, backfills: backfill && !r.profile.backend}
	if r.profile.stock {
		next.Store = testenv.OpenStock(t, pods)
	} else {
		options := []cacher.Option{r.profile.apply}
		if r.profile.backend {
			options = append(options, overStockStore())
		}
		if backfill {
			options = append(options, crowsnest.Backfill)
		}
		next.cacher = crowsnest.NewReplica(t, options...)
		next.Store = next.cacher.Start(pods)
	}
	r.process.Store(next)
}

// system outlives its rounds.
type system struct {
	t        *testing.T
	etcd     *testenv.Etcd
	witness  *witness
	replicas [2]*replica

	acknowledged atomic.Int64 // a revision that a write has returned
	stamps       atomic.Int64
	// compacting is held for reading by the requests that a profile says must avoid a compaction.
	compacting sync.RWMutex
	// These belong to the test's goroutine.
	compacted int64
	unknown   []*operation // the last round's writes of unknown outcome
}

func startSystem(t *testing.T, first, second profile) *system {
	members := 3
	if testenv.OnKine() {
		members = 1
	}
	s := &system{t: t, etcd: testenv.StartEtcd(t, testenv.WithMembers(members))}
	s.witness = startWitness(t, s.etcd.Client)
	for i, p := range []profile{first, second} {
		r := &replica{name: fmt.Sprintf("replica %d", i), profile: p, pinned: p.stock}
		for _, member := range s.etcd.Members {
			proxy := testenv.StartProxy(t, member)
			p.shieldFromKine(proxy)
			r.proxies = append(r.proxies, proxy)
		}
		r.restart(t)
		r.process.Load().WaitReady(t)
		s.replicas[i] = r
	}
	// kine begins with writes of its own, which must lie before the first round.
	s.awaitWitness(s.etcd.Revision())
	return s
}

// awaitWitness returns a ledger that has reached a revision.
func (s *system) awaitWitness(revision int64) (l ledger) {
	testenv.Eventually(s.t, func() error {
		if l = s.witness.read(); l.last().number < revision {
			return fmt.Errorf("the watch on etcd itself has not reached revision %d", revision)
		}
		return nil
	})
	return l
}

// hasWideRevisions reports whether a revision may change several keys. The stock cacher shows part
// of such a revision, and kine has none.
func (s *system) hasWideRevisions() bool {
	return !s.replicas[0].profile.stock && !s.replicas[1].profile.stock && !testenv.OnKine()
}

// anyReplica returns one that is not excluded. There is always one.
func (s *system) anyReplica(rng *rand.Rand, excluded func(*replica) bool) *replica {
	return pick(rng, slices.DeleteFunc(slices.Clone(s.replicas[:]), excluded)...)
}

func (s *system) anyUnpinned(rng *rand.Rand) *replica {
	return s.anyReplica(rng, func(r *replica) bool { return r.pinned })
}

func (s *system) anyCrowsnest(rng *rand.Rand) *replica {
	return s.anyReplica(rng, func(r *replica) bool { return r.profile.stock })
}

// reached returns a revision that etcd has committed.
func (s *system) reached() int64 { return max(s.acknowledged.Load(), s.witness.read().last().number) }

// writeDirectly commits one revision past the replicas. On kine it takes one put at most.
func (s *system) writeDirectly(ops ...clientv3.Op) (int64, error) {
	ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
	defer cancel()
	sentAt := strconv.FormatInt(now(), 10)
	if testenv.OnKine() {
		key, value := directKey, sentAt
		if len(ops) > 0 {
			key, value = string(ops[0].KeyBytes()), string(ops[0].ValueBytes())
			s.witness.announce(key, value, sentAt)
		}
		return s.etcd.Write(ctx, key, value)
	}
	response, err := s.etcd.Client.Txn(ctx).Then(append(ops, clientv3.OpPut(directKey, sentAt))...).Commit()
	if err != nil {
		return 0, err
	}
	return response.Header.Revision, nil
}

// mustWriteDirectly is for the test's goroutine, and for writes that may be repeated.
func (s *system) mustWriteDirectly(ops ...clientv3.Op) (revision int64) {
	testenv.Eventually(s.t, func() (err error) {
		revision, err = s.writeDirectly(ops...)
		return err
	})
	return revision
}

func pick[T any](rng *rand.Rand, choices ...T) T { return choices[rng.IntN(len(choices))] }

// rest sleeps for a random time below the limit, and reports whether ctx lasted.
func rest(ctx context.Context, rng *rand.Rand, limit time.Duration) bool {
	select {
	case <-time.After(time.Duration(rng.Int64N(int64(limit)))):
		return true
	case <-ctx.Done():
		return false
	}
}
