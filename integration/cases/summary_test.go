package cases

import (
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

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

func TestUncachedResourceShowsTheServersLastCount(t *testing.T) {
	s := newScene(t)
	replica := crowsnest.NewReplica(t)
	// As with events, two stores have the same objects.
	polled, written := replica.OpenUncached(s.pods), replica.OpenUncached(s.pods)
	poll := func() {
		_, err := polled.Stats(t.Context())
		expect.NoError(t, err)
	}
	expectCount := func(when string, want *int64) {
		t.Helper()
		scans := s.proxy.Counts().KeyScans
		for _, r := range replica.Status().Resources {
			expect.Equal(t, "the count "+when, r.StoredObjects, want)
			expect.Equal(t, "it has a time "+when, !r.CountedAt.IsZero(), want != nil)
		}
		expect.Equal(t, "counts that the view asked of etcd", s.proxy.Counts().KeyScans-scans, 0)
	}
	expectCount("before a poll", nil)
	poll()
	expectCount("of nothing", new(int64(0)))
	written.MustCreate(t, testenv.Pod("a/one"))
	expectCount("once 0 is untrue", nil)
	poll()
	written.MustCreate(t, testenv.Pod("a/two"))
	expectCount("after the next poll", new(int64(1)))
}
