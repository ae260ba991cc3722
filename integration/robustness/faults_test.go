package robustness

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/crowsnest/crowsnest/integration/testenv"
)

// faultTime is the most that a fault lasts. It lies on both sides of the freshness timeout.
const faultTime = time.Second

// fault strikes and heals before it returns. It runs on the test's goroutine.
type fault struct {
	name   string
	strike func(*round, *rand.Rand)
}

// faults returns those that can strike the system.
func (s *system) faults() []fault {
	faults := []fault{
		{"member stop", (*round).stopMember},
		{"held streams", (*round).holdStreams},
		{"cut streams", func(r *round, rng *rand.Rand) { r.cutStreams(pick(rng, r.replicas[:]...)) }},
		{"compaction", func(r *round, rng *rand.Rand) { r.compact(rng.Int64N(50)) }},
		{"compaction past a held stream", (*round).outrunStreams},
		{"replica restart", func(r *round, rng *rand.Rand) { r.anyUnpinned(rng).restart(r.t) }},
		{"restart with backfill", func(r *round, rng *rand.Rand) { r.anyUnpinned(rng).restartWith(r.t, nil, true) }},
		{"restart under changed defaults", (*round).upgrade},
		{"KMS away", (*round).removeKMS},
		{"stream limit", (*round).limitStreams},
		{"transformer failures", (*round).failTransformer},
		{"replaced storage", (*round).replaceStorage},
		{"hostile selector", (*round).watchHostilely},
	}
	if !testenv.OnKine() {
		faults = append(faults, fault{"leader change", func(r *round, _ *rand.Rand) { r.etcd.MoveLeader() }})
	}
	if s.hasWideRevisions() {
		faults = append(faults, fault{"bulk deletion", (*round).deleteInBulk})
	}
	return faults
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
	s.compacting.Lock()
	defer s.compacting.Unlock()
	s.compacted = max(s.compacted, 1, s.witness.read().last().number-keep)
	s.mustWriteDirectly(clientv3.OpPut(testenv.CompactKey, testenv.RV(s.compacted)))
	testenv.Eventually(s.t, func() error {
		ctx, cancel := context.WithTimeout(s.t.Context(), requestTimeout)
		defer cancel()
		if _, err := s.etcd.Client.Compact(ctx, s.compacted); !errors.Is(err, rpctypes.ErrCompacted) {
			return err
		}
		return nil
	})
}
