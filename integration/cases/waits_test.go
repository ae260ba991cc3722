package cases

import (
	"context"
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

func shortStoreTimeout(s *settings.Settings) { s.StoreTimeout = time.Second }

// logged returns the lines, at default verbosity, that name the scene's resource and contain every one of parts.
func (s *scene) logged(parts ...string) []string {
	return testenv.Logged(append(parts, fmt.Sprintf("%q", s.pods.Config.GroupResource.Resource))...)
}

// rangeKind picks out some of a store's reads of etcd.
type rangeKind func(request *pb.RangeRequest, sent int) bool

func revisionReads(r *pb.RangeRequest, _ int) bool { return len(r.RangeEnd) == 0 }
func valueScans(r *pb.RangeRequest, _ int) bool    { return len(r.RangeEnd) > 0 && !r.KeysOnly }
func keyScans(r *pb.RangeRequest, _ int) bool      { return len(r.RangeEnd) > 0 && r.KeysOnly }

// trouble is a kind of call that etcd does not serve.
type trouble struct {
	reads rangeKind // nil for the creation of watches
	err   error     // nil for no answer at all
}

// start returns the number of calls affected so far. A call that hangs goes on hanging after
// mend, so the store has to give it up by itself.
func (tr trouble) start(s *scene) (calls *atomic.Int32, mend func()) {
	calls = new(atomic.Int32)
	refuse := func(ctx context.Context) error {
		if calls.Add(1); tr.err != nil {
			return tr.err
		}
		<-ctx.Done()
		return ctx.Err()
	}
	if tr.reads == nil {
		s.proxy.InterceptWatches(func(ctx context.Context, _ *pb.WatchCreateRequest) error { return refuse(ctx) })
		return calls, func() { s.proxy.InterceptWatches(nil) }
	}
	s.proxy.InterceptRanges(func(ctx context.Context, request *pb.RangeRequest, sent int) error {
		if tr.reads(request, sent) {
			return refuse(ctx)
		}
		return nil
	})
	return calls, func() { s.proxy.InterceptRanges(nil) }
}

// awaitExplained waits until the store has given up a call and made another, the log names the
// trouble, and the status view has a cause. Only a rebuild may make the cache Ready meanwhile.
func (s *scene) awaitExplained(r replica, tr trouble, calls *atomic.Int32) {
	s.t.Helper()
	cause := "etcd did not answer"
	if tr.err != nil {
		cause = rpctypes.ErrorDesc(tr.err)
	}
	testenv.Eventually(s.t, func() error {
		n, status := calls.Load(), r.status()
		if n > 0 && status.State == cacher.StateReady && status.Rebuilds == 0 {
			s.t.Fatalf("the cache is Ready after %d calls that etcd did not serve", n)
		}
		if n < 2 || len(s.logged(cause)) == 0 || status.Cause == "" && status.Rebuilds == 0 {
			return fmt.Errorf("after %d calls the cache is %s, with the cause %q and the log %q", n, status.State, status.Cause, s.logged())
		}
		return nil
	})
}

// https://github.com/etcd-io/etcd/pull/13985
func TestFillThatEtcdLeavesWaiting(t *testing.T) {
	for name, tr := range map[string]trouble{
		"watch unconfirmed":   {},
		"revision unanswered": {reads: revisionReads},
		"scan unanswered":     {reads: valueScans},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			s.etcd.Seed(s.pods, testenv.ManyPods("ns", 10, 0))
			calls, mend := tr.start(s)
			r := s.start(shortStoreTimeout)
			s.awaitExplained(r, tr, calls)
			expect.Equal(t, "state", r.status().State, cacher.StateFilling)
			expect.Contains(t, "cause", r.status().Cause, "etcd")
			if r.ReadinessCheck() == nil || r.cacher.ReadyzCheck().Check(nil) == nil {
				t.Error("a readiness check passes")
			}
			_, err := r.WatchPods(t.Context(), testenv.Query{})
			testenv.ExpectStatus(t, err, http.StatusTooManyRequests)

			mend()
			// On a busy machine a call that etcd does answer can miss the short timeout too.
			list := firstAnswer(t, r.WaitReady(t))
			expect.NoError(t, testenv.StateOf(list).Equal(s.state()))
			r.MustWatch(t, testenv.From(testenv.Revision(list))).Expect(t, watch.Added, s.direct().MustCreate(t, testenv.Pod("ns/new")))
			testenv.Eventually(t, func() error {
				_, err := r.UpdatePod(t.Context(), "ns/new", testenv.Touch)
				if !apierrors.IsTimeout(err) {
					expect.NoError(t, err)
				}
				return err
			})
		})
	}
}

func TestResumptionThatEtcdLeavesWaiting(t *testing.T) {
	for name, tr := range map[string]trouble{
		"watch unconfirmed":       {},
		"revision unanswered":     {reads: revisionReads},
		"confirmation unanswered": {reads: keyScans},
		"confirmation failing":    {reads: keyScans, err: rpctypes.ErrGRPCTimeout},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			s.etcd.Seed(s.pods, testenv.ManyPods("ns", 10, 0))
			r := s.open(shortStoreTimeout, noHeartbeat)
			informer := testenv.NewServer(r.Store).StartInformer(t, testenv.Query{})
			informer.Await(t, s.state())

			calls, mend := tr.start(s)
			s.proxy.CutWatches()
			s.direct().MustCreate(t, testenv.Pod("ns/missed"))
			s.awaitExplained(r, tr, calls)

			mend()
			informer.Await(t, s.state())
			awaitState(t, r, cacher.StateReady)
			expect.Equal(t, "cause of a Ready cache", r.status().Cause, "")
		})
	}
}

func TestConfirmationThatCanNeverSucceed(t *testing.T) {
	s := newScene(t)
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", 10, 0))
	r := s.open(shortStoreTimeout)
	stream := r.watchNow(t, testenv.Query{})

	trouble{reads: keyScans, err: rpctypes.ErrGRPCPermissionDenied}.start(s)
	s.proxy.CutWatches()
	s.direct().MustCreate(t, testenv.Pod("ns/missed"))
	const cause = "permission denied"
	expect.Contains(t, "the watcher's error", stream.ExpectError(t, http.StatusGone).Message, cause)
	expect.NoError(t, testenv.StateOf(firstAnswer(t, r.WaitReady(t))).Equal(s.state()))
	expect.Equal(t, "rebuilds", r.status().Rebuilds, 1)
	expect.Equal(t, "log lines that explain the rebuild", len(s.logged("rebuilding", cause)), 1)
}
