package cases

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// These are about an etcd before 3.7, which has no range stream.

func TestAnUncachedPageIsOneCall(t *testing.T) {
	s := newScene(t)
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", 600, 0))
	s.proxy.DisableRangeStream()
	store := crowsnest.OpenUncached(t, s.pods, nil)
	store.MustList(t, testenv.Query{Limit: 1})
	before := s.proxy.Counts().Scans
	expect.Equal(t, "items", len(store.MustList(t, testenv.Query{Limit: 500}).Items), 500)
	expect.Equal(t, "calls", s.proxy.Counts().Scans-before, 1)
}

// That etcd loads the values of a page even if only its keys are asked for.
func TestAnAuditMakesEtcdLoadFewValuesAtOnce(t *testing.T) {
	const small, large, size = 500, 40, 256 << 10
	s := newScene(t)
	s.etcd.Seed(s.pods, testenv.ManyPods("a-small", small, 0))
	s.etcd.Seed(s.pods, testenv.ManyPods("b-large", large, size))
	s.proxy.DisableRangeStream()
	var pages atomic.Int64
	s.proxy.InterceptRanges(func(_ context.Context, r *pb.RangeRequest, sent int) error {
		if r.KeysOnly && sent == 0 && string(r.Key) == s.pods.EtcdKey("")+"/" {
			pages.Add(1)
			expect.AtMost(t, "large values in the first page", r.Limit-small, 4<<20/size)
		} else if r.KeysOnly && sent == 0 && r.Limit > large && string(r.Key) < s.pods.EtcdKey("b-large/pod-00020") {
			t.Errorf("a page of %d keys from %s", r.Limit, r.Key)
		}
		return nil
	})
	r := s.open(cacher.WithAuditInterval(50*time.Millisecond), quickHeartbeat)
	testenv.Eventually(t, func() error {
		if pages.Load() < 2 {
			return fmt.Errorf("%d audits have begun", pages.Load())
		}
		return nil
	})
	expect.Equal(t, "rebuilds", r.status().Rebuilds, 0)
}
