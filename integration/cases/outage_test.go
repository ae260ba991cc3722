package cases

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// https://github.com/kubernetes/kubernetes/issues/123074
func TestEtcdRestartDropsWatchersOfAQuietResource(t *testing.T) {
	t.Parallel()
	etcd := testenv.StartEtcd(t)
	pods := testenv.Pods(etcd.Transport())
	store := crowsnest.Open(t, pods, quickHeartbeat)
	stream := store.MustWatch(t, testenv.From(etcd.Revision()))
	for i := range 2 {
		head := etcd.WriteElsewhere(100)
		awaitCached(t, store, head)
		etcd.Compact(head - 10)
		etcd.Restart()
		expect.NoError(t, testenv.StateOf(firstAnswer(t, store)).Equal(etcd.State(pods, 0)))
		stream.Expect(t, watch.Added, store.MustCreate(t, testenv.Pod(fmt.Sprint("ns/after-", i))))
	}
}

func TestWatchesOutliveTroubleInTheCluster(t *testing.T) {
	t.Parallel()
	etcd := testenv.StartEtcd(t, testenv.WithMembers(3))
	pods := testenv.Pods(testenv.TransportTo())
	// Each member has a proxy, which shows whether the replica's feed comes from that member.
	var feeding atomic.Pointer[testenv.Member]
	for _, member := range etcd.Members {
		proxy := testenv.StartProxy(t, member)
		proxy.FilterWatches(func(key string, response *pb.WatchResponse) []*pb.WatchResponse {
			if strings.HasPrefix(key, pods.EtcdKey("")) && len(response.Events) > 0 {
				feeding.Store(member)
			}
			return []*pb.WatchResponse{response}
		})
		pods.Config.Transport.ServerList = append(pods.Config.Transport.ServerList, proxy.Endpoint())
	}
	store := crowsnest.Open(t, pods)
	stream := store.MustWatch(t, testenv.From(etcd.Revision()))

	// expectDelivery writes through a member that has a quorum, and waits for the event.
	expectDelivery := func(name string, avoid *testenv.Member) {
		t.Helper()
		healthy := etcd.Members[0]
		if healthy == avoid {
			healthy = etcd.Members[1]
		}
		writer := crowsnest.OpenUncached(t, testenv.Pods(testenv.TransportTo(healthy.Endpoint())), nil)
		defer writer.Destroy()
		var created *example.Pod
		testenv.Eventually(t, func() (err error) {
			// A write that fails during an election may have been made all the same.
			_, createErr := writer.CreatePod(t.Context(), testenv.Pod("ns/"+name))
			if created, err = writer.GetPod(t.Context(), "ns/"+name, ""); err != nil {
				return errors.Join(createErr, err)
			}
			return nil
		})
		stream.Expect(t, watch.Added, created)
		expect.Equal(t, "a consistent list after "+name, firstAnswer(t, store).Items, writer.MustList(t, testenv.Query{}).Items)
	}
	expectDelivery("start", nil)

	etcd.MoveLeader()
	expectDelivery("leader-change", nil)

	isolated := feeding.Load()
	rejoin := isolated.Isolate()
	expectDelivery("partition", isolated)
	rejoin()

	stopped := feeding.Load()
	stopped.Stop()
	expectDelivery("member-stop", stopped)
}

func TestUnavoidableRebuildIsExplained(t *testing.T) {
	s := newScene(t)
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", 10, 8<<10))
	r := s.open(noHeartbeat)
	stream := r.watchNow(t, testenv.Query{})

	// While the feed is away etcd compacts a change that it has not seen, and then no fill can succeed.
	release := s.proxy.HoldWatches()
	r.MustDelete(t, "ns/pod-00000")
	s.etcd.Compact(s.etcd.WriteElsewhere(2))
	s.proxy.CapMessageSize(4 << 10)
	s.proxy.CutWatches()
	release()
	expect.Contains(t, "the watcher's error", stream.ExpectError(t, http.StatusGone).Message, "compacted")

	const cause = "larger than max"
	began := time.Now()
	testenv.Eventually(t, func() error {
		if attempts := len(testenv.Logged(s.pods.Config.GroupResource.Resource, cause)); attempts < 4 {
			return fmt.Errorf("%d failed fills were logged", attempts)
		}
		return nil
	})
	// A slow machine only lengthens this, so it cannot fail a loop that does pause.
	if took := time.Since(began); took < 100*time.Millisecond {
		t.Errorf("four fills failed within %v", took)
	}
	_, err := r.WatchPods(t.Context(), testenv.Query{})
	expect.Contains(t, "the answer to a new watch", testenv.ExpectStatus(t, err, http.StatusTooManyRequests).Message, cause)

	s.proxy.CapMessageSize(0)
	s.etcd.ExpectCurrent(t, r.WaitReady(t))
	expectRebuilt(t, r, "compacted")
}
