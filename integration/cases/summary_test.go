package cases

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestSummaryHasWhatEtcdStores(t *testing.T) {
	s := newScene(t)
	pods := testenv.ManyPods("a", 20, 3000)
	s.etcd.Seed(s.pods, pods)
	release := s.proxy.HoldScans()
	r := s.start()
	expect.Equal(t, "healthy during the fill", r.cacher.Status().Summary.Healthy, false)
	expect.Equal(t, "stored objects during the fill", r.status().StoredObjects, nil)
	release()
	r.WaitReady(t)
	r.MustDelete(t, testenv.ID(pods[0]))
	r.MustUpdate(t, testenv.ID(pods[1]), testenv.SetLabels("longer", "now"))
	r.MustList(t, testenv.Query{})

	stored, err := s.etcd.Client.Get(t.Context(), s.pods.EtcdKey("a"), clientv3.WithPrefix())
	expect.NoError(t, err)
	var bytes int64
	for _, kv := range stored.Kvs {
		bytes += int64(len(kv.Value))
	}
	status := r.cacher.Status()
	expect.Equal(t, "problems", status.Summary.Problems, nil)
	expect.Equal(t, "objects and their bytes", []int64{status.Summary.Objects, status.Summary.StoredBytes}, []int64{19, bytes})
	expect.Equal(t, "stored objects", status.Resources[0].StoredObjects, new(int64(19)))
}

// view returns what the status view answers to a query.
func view(t *testing.T, replica *crowsnest.Replica, query string) string {
	response := httptest.NewRecorder()
	replica.StatusHandler().ServeHTTP(response, httptest.NewRequestWithContext(t.Context(), http.MethodGet, cacher.StatusPath+query, nil))
	expect.Equal(t, "the view's status", response.Code, http.StatusOK)
	return response.Body.String()
}

func TestViewHasAnUncachedResourceOnceWithItsCount(t *testing.T) {
	for name, opts := range map[string][]cacher.Option{"etcd": nil, "a backend": {crowsnest.OverStock}} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			replica := crowsnest.NewReplica(t, opts...)
			// As with events, two stores have the same objects, and the server counted them before there were any.
			replica.OpenUncached(s.pods)
			_, err := replica.OpenUncached(s.pods).Stats(t.Context())
			expect.NoError(t, err)
			s.etcd.Seed(s.pods, testenv.ManyPods("a", 995, 0))

			before := s.proxy.Counts()
			var status cacher.Status
			expect.NoError(t, json.Unmarshal([]byte(view(t, replica, "")), &status))
			after := s.proxy.Counts()
			expect.Equal(t, "counts and scans of etcd", []int{after.KeyScans - before.KeyScans, after.Scans - before.Scans}, []int{1, 0})
			expect.Equal(t, "rows", len(status.Resources), 1)
			expect.Equal(t, "the count", status.Resources[0].StoredObjects, new(int64(995)))
			expect.Contains(t, "the text", view(t, replica, "?format=text"), s.pods.Config.GroupResource.String()+": 995")
		})
	}
}

func TestViewKeepsTheLastCountWhileEtcdHangs(t *testing.T) {
	s := newScene(t)
	s.etcd.Seed(s.pods, testenv.ManyPods("a", 3, 0))
	replica := crowsnest.NewReplica(t)
	store := replica.OpenUncached(s.pods)
	expect.Equal(t, "the count at first", replica.Status().Resources[0].StoredObjects, nil)
	_, err := store.Stats(t.Context())
	expect.NoError(t, err)
	s.proxy.InterceptRanges(func(ctx context.Context, _ *pb.RangeRequest, _ int) error {
		<-ctx.Done()
		return ctx.Err()
	})
	expect.Contains(t, "the text", view(t, replica, "?format=text"), s.pods.Config.GroupResource.String()+": 3")
}
