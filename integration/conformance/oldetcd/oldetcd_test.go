package oldetcd

import (
	"testing"

	utilversion "k8s.io/apimachinery/pkg/util/version"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestUnsafeProgressIsNotTrusted(t *testing.T) {
	etcd := testenv.StartEtcd(t)
	proxy := testenv.StartProxy(t, etcd.Members[0])
	version := testenv.EtcdVersion(t)
	if version.AtLeast(utilversion.MustParseGeneric("3.4.31")) {
		version = utilversion.MustParseGeneric("3.4.23")
		proxy.ReportVersion(version.String())
		proxy.DisableRangeStream()
	}
	pods := testenv.Pods(proxy.Transport())
	etcd.Seed(pods, testenv.ManyPods("ns", 20, 0))
	replica := crowsnest.NewReplica(t)
	store := replica.Open(pods)
	replica.Open(testenv.NewResource("others", proxy.Transport()))

	t.Run("consistent reads go to etcd", func(t *testing.T) {
		defer proxy.HoldWatches()()
		store.MustDelete(t, "ns/pod-00000")
		etcd.WriteElsewhere(1)
		scans := proxy.Counts().Scans
		etcd.ExpectCurrent(t, store)
		if proxy.Counts().Scans == scans {
			t.Error("a consistent list did not read etcd")
		}
		if _, err := store.GetPod(t.Context(), "ns/pod-00000", ""); !storage.IsNotFound(err) {
			t.Errorf("a consistent get of a deleted object gave %v", err)
		}
	})

	t.Run("other reads and watches come from the cache", func(t *testing.T) {
		before := proxy.Counts()
		stream := store.MustWatch(t, testenv.From(etcd.Revision()))
		created := store.MustCreate(t, testenv.Pod("ns/new"))
		stream.Expect(t, watch.Added, created)
		for _, q := range []testenv.Query{{RV: "0"}, {RV: created.ResourceVersion}} {
			if err := testenv.StateOf(store.MustList(t, q)).Equal(etcd.State(pods, 0)); err != nil {
				t.Error(err)
			}
		}
		if after := proxy.Counts(); after.Scans != before.Scans || after.WatchesCreated != before.WatchesCreated {
			t.Errorf("etcd's work went from %+v to %+v", before, after)
		}
	})

	t.Run("informers fall back to list and watch", func(t *testing.T) {
		etcd.WriteElsewhere(1)
		informer := testenv.NewServer(store).StartInformer(t, testenv.Query{})
		informer.Await(t, etcd.State(pods, 0))
		store.MustUpdate(t, "ns/pod-00001", testenv.Touch)
		informer.Await(t, etcd.State(pods, 0))
		if lists, changes := informer.Lists.Load(), informer.Changes.Load(); lists != 1 || changes != 1 {
			t.Errorf("the informer made %d lists and saw %d changes, want 1 of each", lists, changes)
		}
	})

	if requests := proxy.Counts().ProgressRequests; requests > 0 {
		t.Errorf("etcd %v was asked for progress %d times", version, requests)
	}
	if lines := testenv.Logged(version.String(), proxy.Endpoint()); len(lines) != 1 {
		t.Errorf("want one log line that names the etcd and its version, got %q", lines)
	}
}
