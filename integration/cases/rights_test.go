package cases

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// newRestrictedScene is newScene with an etcd that lets replicas use the resource's keys and no others.
func newRestrictedScene(t *testing.T, opts ...testenv.EtcdOption) *scene {
	t.Parallel()
	etcd := testenv.StartEtcd(t, append(opts, testenv.WithMutualTLS())...)
	proxy := testenv.StartProxy(t, etcd.Members[0])
	pods := testenv.NewResource(strings.ToLower(strings.ReplaceAll(t.Name(), "/", "-")), proxy.Transport())
	etcd.RestrictTo(pods.EtcdKey("") + "/")
	return &scene{t: t, etcd: etcd, proxy: proxy, pods: pods}
}

// awaitProgress waits until etcd has told the resource's watch of a revision.
func (s *scene) awaitProgress(revision int64) {
	s.t.Helper()
	var notifications atomic.Int32
	s.proxy.FilterWatches(func(key string, response *pb.WatchResponse) []*pb.WatchResponse {
		if strings.HasPrefix(key, s.pods.EtcdKey("")) && testenv.IsProgress(response) && response.Header.Revision >= revision {
			notifications.Add(1)
		}
		return []*pb.WatchResponse{response}
	})
	testenv.Eventually(s.t, func() error {
		// The filter sees a response before it is sent, so it takes a second to show that the first was.
		if notifications.Load() < 2 {
			return fmt.Errorf("etcd has not sent progress to revision %d", revision)
		}
		return nil
	})
}

// https://github.com/kubernetes/kubernetes/issues/139220
func TestUserWithRightsUnderOnePrefix(t *testing.T) {
	t.Parallel()
	if testenv.Delegated(t) {
		return
	}
	for name, c := range map[string]struct {
		statusDenied, compacting bool
		denials                  int
	}{
		"status allowed":    {},
		"status denied":     {statusDenied: true, denials: 1},
		"compaction denied": {compacting: true, denials: 1},
	} {
		t.Run(name, func(t *testing.T) {
			s := newRestrictedScene(t, testenv.WithProgressInterval(100*time.Millisecond))
			denials := func() []string { return testenv.Logged(s.proxy.Endpoint(), "permission denied") }
			earlier := len(denials()) // of a test that had the same port
			if c.statusDenied {
				s.proxy.DenyStatus()
			}
			if c.compacting {
				s.pods.Config.CompactionInterval = time.Hour
			}
			var outside atomic.Int32
			note := func(key []byte) error {
				if !strings.HasPrefix(string(key), s.pods.EtcdKey("")+"/") {
					outside.Add(1)
				}
				return nil
			}
			s.proxy.InterceptRanges(func(_ context.Context, r *pb.RangeRequest, _ int) error { return note(r.Key) })
			s.proxy.InterceptWatches(func(_ context.Context, r *pb.WatchCreateRequest) error { return note(r.Key) })
			r := s.open()
			stream := r.watchNow(t, testenv.Query{})

			head := s.etcd.WriteElsewhere(10)
			s.awaitProgress(head)
			s.etcd.Compact(head)
			s.proxy.CutWatches()
			stream.Expect(t, watch.Added, r.MustCreate(t, testenv.Pod("ns/a")))
			s.etcd.WriteElsewhere(1)
			s.etcd.ExpectCurrent(t, r.Store)
			testenv.NewServer(r.Store).StartInformer(t, testenv.Query{}).Await(t, s.state())
			expect.Equal(t, "rebuilds", r.status().Rebuilds, 0)

			// A slow machine only lessens what is counted here.
			before, refused := s.proxy.Counts(), outside.Load()
			time.Sleep(3500 * time.Millisecond)
			after := s.proxy.Counts()
			expect.AtMost(t, "further dials", after.Dials-before.Dials, 1)
			expect.AtMost(t, "further Status calls", after.Statuses-before.Statuses, 1)
			expect.AtMost(t, "further requests outside the prefix", outside.Load()-refused, 1)
			if !c.compacting {
				expect.Equal(t, "requests outside the prefix with compaction off", outside.Load(), 0)
			}
			if lines := denials()[earlier:]; len(lines) != c.denials {
				t.Errorf("want %d log lines that name etcd and its refusal, got %q", c.denials, lines)
			}
		})
	}
}

// Resources share reads of etcd's revision, each of which names some key.
//
// https://github.com/kubernetes/kubernetes/issues/139220
func TestOneResourcesDenialReachesAnother(t *testing.T) {
	const readers, rounds = 4, 50
	s := newRestrictedScene(t)
	replica := crowsnest.NewReplica(t, patient, quickHeartbeat)
	forbidden := replica.Start(testenv.NewResource("forbidden", s.proxy.Transport()))
	allowed := replica.Open(s.pods)
	// While one read is slow, the callers of the next gather.
	s.proxy.InterceptRanges(func(context.Context, *pb.RangeRequest, int) error {
		time.Sleep(2 * time.Millisecond)
		return nil
	})

	for range readers {
		defer testenv.Repeat(t, 0, func(ctx context.Context) error {
			// Sharing a read that is allowed does no harm: a revision is no secret.
			if _, err := forbidden.GetCurrentResourceVersion(ctx); !errors.Is(err, rpctypes.ErrPermissionDenied) {
				return err
			}
			return nil
		})()
	}
	var group errgroup.Group
	for range readers {
		group.Go(func() (err error) {
			for i := 0; i < rounds && err == nil; i++ {
				_, err = allowed.ListPods(t.Context(), testenv.Query{})
			}
			return err
		})
	}
	expect.NoError(t, group.Wait())
	_, err := forbidden.WatchPods(t.Context(), testenv.Query{})
	expect.Contains(t, "the answer for the forbidden resource", fmt.Sprint(err), "permission denied")
}
