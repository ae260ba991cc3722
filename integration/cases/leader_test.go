package cases

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"k8s.io/apiserver/pkg/apis/example"
	stock "k8s.io/apiserver/pkg/storage/cacher/metrics"
	"k8s.io/component-base/metrics/testutil"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// seedRare writes n Pods, and returns the state of those, one in ten, that are labelled rare=true.
func seedRare(etcd *testenv.Etcd, pods *testenv.Resource, n int) testenv.State {
	all := testenv.ManyPods("ns", n, 0)
	var rare []*example.Pod
	for i := 0; i < n; i += 10 {
		testenv.SetLabels("rare=true")(all[i])
		rare = append(rare, all[i])
	}
	etcd.Seed(pods, all)
	state, want := etcd.State(pods, 0), testenv.State{}
	for _, pod := range rare {
		want[testenv.ID(pod)] = state[testenv.ID(pod)]
	}
	return want
}

// listInPages follows a list to its end, and compares all of it with a state.
func listInPages(ctx context.Context, store *testenv.Store, q testenv.Query, want testenv.State) error {
	all := &example.PodList{}
	for more := true; more; more = q.Continue != "" {
		page, err := store.ListPods(ctx, q)
		if err != nil {
			return err
		}
		all.Items, q.Continue = append(all.Items, page.Items...), page.Continue
	}
	if len(all.Items) != len(want) {
		return fmt.Errorf("listed %d objects, want %d", len(all.Items), len(want))
	}
	return testenv.StateOf(all).Equal(want)
}

func TestLeaderChangeFailsLists(t *testing.T) {
	const listers, changes = 8, 6
	etcd := testenv.StartEtcd(t, testenv.WithMembers(3))
	pods := testenv.Pods(etcd.Transport())
	want := seedRare(etcd, pods, 200)
	store := crowsnest.OpenUncached(t, pods, nil)

	var lists atomic.Int64
	for range listers {
		defer testenv.Repeat(t, 0, func(ctx context.Context) error {
			defer lists.Add(1)
			return listInPages(ctx, store, testenv.Query{Labels: "rare=true", Limit: 5}, want)
		})()
	}
	for range changes {
		before := lists.Load()
		testenv.Eventually(t, func() error {
			if done := lists.Load() - before; done < listers && !t.Failed() {
				return fmt.Errorf("%d lists have ended since the last change of leader", done)
			}
			return nil
		})
		etcd.MoveLeader()
	}
}

// failOnce fails one read of a kind, after it has had some responses, and returns a wait for that.
func (s *scene) failOnce(kind rangeKind, after int, err error) (await func()) {
	var failed atomic.Bool
	s.proxy.InterceptRanges(func(_ context.Context, request *pb.RangeRequest, sent int) error {
		if kind(request, sent) && sent == after && !failed.Swap(true) {
			return err
		}
		return nil
	})
	return func() {
		s.t.Helper()
		testenv.Eventually(s.t, func() error {
			if !failed.Load() {
				return fmt.Errorf("no read came to response %d", after)
			}
			return nil
		})
	}
}

func (s *scene) audits(status string) float64 {
	s.t.Helper()
	n, err := testutil.GetCounterMetricValue(stock.StorageConsistencyCheckTotal.WithLabelValues("", s.pods.Config.GroupResource.Resource, status))
	expect.NoError(s.t, err)
	return n
}

// The etcd client turns these errors into a type that has no gRPC status.
func TestScansGiveUpAtAPassingError(t *testing.T) {
	const objects = 500
	list := func(q testenv.Query) func(*scene, int, error) {
		return func(s *scene, after int, err error) {
			want := seedRare(s.etcd, s.pods, objects)
			await := s.failOnce(valueScans, after, err)
			expect.NoError(s.t, listInPages(s.t.Context(), crowsnest.OpenUncached(s.t, s.pods, nil), q, want))
			await()
		}
	}
	scans := map[string]func(s *scene, after int, err error){
		"list":       list(testenv.Query{Labels: "rare=true"}),
		"paged list": list(testenv.Query{Labels: "rare=true", Limit: 20}),
		"fill": func(s *scene, after int, err error) {
			seedRare(s.etcd, s.pods, objects)
			transformer, await := s.transform(), s.failOnce(valueScans, after, err)
			s.etcd.ExpectCurrent(s.t, s.open(patient).Store)
			await()
			expect.Equal(s.t, "values decoded", transformer.Reads.Load(), objects)
			expect.Equal(s.t, "log lines about a failed fill", s.logged("fill"), nil)
		},
		"audit": func(s *scene, after int, err error) {
			seedRare(s.etcd, s.pods, objects)
			await := s.failOnce(keyScans, after, err)
			r := s.open(cacher.WithAuditInterval(20*time.Millisecond), quickHeartbeat)
			await()
			before := s.audits("success")
			testenv.Eventually(s.t, func() error {
				if s.audits("success") == before {
					return fmt.Errorf("no audit has succeeded since %v", err)
				}
				return nil
			})
			expect.Equal(s.t, "audits without a verdict", s.audits("error"), 0)
			expect.Equal(s.t, "rebuilds", r.status().Rebuilds, 0)
		},
	}
	for scan, run := range scans {
		for name, c := range map[string]struct {
			after int
			err   error
		}{
			"leader changed at the start": {0, rpctypes.ErrGRPCLeaderChanged},
			"no leader in mid-stream":     {1, rpctypes.ErrGRPCNoLeader},
		} {
			t.Run(scan+"/"+name, func(t *testing.T) { run(newScene(t), c.after, c.err) })
		}
	}
}
