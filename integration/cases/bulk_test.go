package cases

import (
	"context"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// etcd measures a fragment anew after each event that it adds, so cutting a large revision into
// fragments takes it quadratic time.
func TestBulkDeletionIsCutIntoFragments(t *testing.T) {
	// The keys alone come to more than the 2 MiB of a fragment.
	const objects, namespaceLength = 3000, 800
	s := newScene(t)
	namespace := strings.Repeat("n", namespaceLength)
	before := s.etcd.Seed(s.pods, testenv.ManyPods(namespace, objects, 0))
	s.proxy.InterceptWatches(func(_ context.Context, request *pb.WatchCreateRequest) error {
		if request.Fragment {
			t.Errorf("the watch on %s asks for fragments", request.Key)
		}
		return nil
	})
	live := s.open(patient)
	streams := map[string]testenv.Stream{
		"cached":   live.MustWatch(t, testenv.From(before)),
		"uncached": crowsnest.OpenUncached(t, s.pods, nil).MustWatch(t, testenv.From(before)),
	}

	deletion, err := s.etcd.Client.Delete(t.Context(), s.pods.EtcdKey(namespace), clientv3.WithPrefix())
	expect.NoError(t, err)
	for revision := before; revision == before; {
		list := live.MustList(t, testenv.Query{RV: "0", Fields: "metadata.name=pod-02999"})
		revision = testenv.Revision(list)
		expect.Equal(t, "the last object is listed", len(list.Items) == 1, revision == before)
	}
	next := s.etcd.Seed(s.pods, []*example.Pod{testenv.Pod("ns/next")})
	streams["backfilled"] = s.open(patient, crowsnest.Backfill).MustWatch(t, testenv.From(before))

	for name, stream := range streams {
		state := s.etcd.State(s.pods, before)
		for range objects + 1 {
			event, err := stream.Next()
			if err != nil {
				t.Fatalf("the %s watch, with %d objects left: %v", name, len(state), err)
			}
			expect.NoError(t, state.Apply(event))
			if event.Type == watch.Deleted && testenv.Revision(event.Pod) != deletion.Header.Revision {
				t.Fatalf("the %s watch got %v, want revision %d", name, event, deletion.Header.Revision)
			}
		}
		expect.NoError(t, state.Equal(testenv.State{"ns/next": next}))
	}
}
