package robustness

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/crowsnest/crowsnest/internal/testenv"
)

// faultTime is the most that a fault lasts. It lies on both sides of the freshness timeout.
const faultTime = time.Second

// fault strikes and heals before it returns. It runs on the test's goroutine.
type fault struct {
	name   string
	strike func(*system, *rand.Rand)
}

var faults = []fault{
	{"member stop", (*system).stopMember},
	{"leader change", func(s *system, _ *rand.Rand) { s.etcd.MoveLeader() }},
	{"held streams", (*system).holdStreams},
	{"cut streams", func(s *system, rng *rand.Rand) { s.cutStreams(pick(rng, s.replicas[:]...)) }},
	{"compaction", func(s *system, rng *rand.Rand) { s.compact(rng.Int64N(50)) }},
	{"compaction past a held stream", (*system).outrunStreams},
	{"replica restart", (*system).restartReplica},
}

func (s *system) stopMember(rng *rand.Rand) {
	member := pick(rng, s.etcd.Members...)
	member.Stop()
	rest(s.t.Context(), rng, faultTime)
	member.Start()
}

func (s *system) holdStreams(rng *rand.Rand) {
	for _, p := range pick(rng, s.replicas[:]...).proxies {
		defer p.HoldWatches()()
	}
	rest(s.t.Context(), rng, faultTime)
}

func (s *system) cutStreams(r *replica) {
	testenv.Eventually(s.t, func() error {
		cut := 0
		for _, p := range r.proxies {
			cut += p.CutWatches()
		}
		if cut == 0 {
			return errors.New(r.name + " has no stream to cut")
		}
		return nil
	})
}

// outrunStreams leaves a replica with a revision that it cannot resume from.
func (s *system) outrunStreams(rng *rand.Rand) {
	r := pick(rng, s.replicas[:]...)
	for _, p := range r.proxies {
		defer p.HoldWatches()()
	}
	rest(s.t.Context(), rng, faultTime/2)
	s.compact(0)
	s.cutStreams(r)
}

// compact keeps some revisions, and always those that the witness has yet to see.
func (s *system) compact(keep int64) {
	s.compacted = max(s.compacted, 1, s.witness.read().last().number-keep)
	s.mustWriteDirectly(clientv3.OpPut(compactKey, testenv.RV(s.compacted)))
	testenv.Eventually(s.t, func() error {
		ctx, cancel := context.WithTimeout(s.t.Context(), requestTimeout)
		defer cancel()
		if _, err := s.etcd.Client.Compact(ctx, s.compacted); !errors.Is(err, rpctypes.ErrCompacted) {
			return err
		}
		return nil
	})
}

func (s *system) restartReplica(rng *rand.Rand) {
	i := rng.IntN(2)
	if s.replicas[i].pinned {
		i = 1 - i
	}
	s.replicas[i].restart(s.t)
}
