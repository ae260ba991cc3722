package conformance

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"
	storageerrors "k8s.io/apiserver/pkg/storage/errors"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

func TestRequestsBeforeTheCacheIsReady(t *testing.T) {
	t.Parallel()
	etcd := testenv.StartEtcd(t)
	pods := testenv.Pods(etcd.Transport())
	transformer := testenv.NewTransformer(testenv.Encryption(t, "k1"))
	pods.Config.Transformer = transformer
	writer := testenv.OpenStockUncached(t, pods)
	first := writer.MustCreate(t, testenv.Pod("ns/a"))
	writer.MustCreate(t, testenv.Pod("ns/b"))
	writer.MustCreate(t, testenv.Pod("slow/z"))

	// The fill cannot get past the last object, which none of the requests below needs.
	proceed := make(chan struct{})
	transformer.BeforeRead(func(key string) error {
		if key == pods.EtcdKey("slow/z") {
			select {
			case <-proceed:
			case <-t.Context().Done():
			}
		}
		return nil
	})
	replica := crowsnest.NewReplica(t, func(s *settings.Settings) { s.ReadyGrace = 10 * time.Millisecond })
	store := replica.Start(pods)

	for _, resourceVersion := range []string{"", "0", first.ResourceVersion} {
		got, err := store.GetPod(t.Context(), "ns/a", resourceVersion)
		expect.NoError(t, err)
		expect.Equal(t, "get at "+resourceVersion, got, first)
	}
	expect.Equal(t, "small list", store.MustList(t, testenv.Query{Namespace: "ns", Limit: 1}).Items, []example.Pod{*first})
	store.MustCreate(t, testenv.Pod("ns/c"))
	store.MustUpdate(t, "ns/c", testenv.Touch)
	store.MustDelete(t, "ns/b")

	expectRetry := func(what string, q testenv.Query, err error) {
		t.Helper()
		testenv.ExpectStatus(t, err, http.StatusTooManyRequests)
		if seconds, ok := apierrors.SuggestsClientDelay(err); !ok || seconds < 1 || seconds > 30 {
			t.Errorf("%s %+v: Retry-After is %d s, want 1 to 30", what, q, seconds)
		}
	}
	for _, q := range []testenv.Query{{}, {RV: "0"}, {RV: first.ResourceVersion}, {Limit: 1, Labels: "a=b"}, {Limit: 1, Fields: "spec.nodeName=n"}} {
		_, err := store.ListPods(t.Context(), q)
		expectRetry("list", q, err)
	}
	for _, q := range []testenv.Query{{}, {RV: "0"}, {RV: first.ResourceVersion}, testenv.Query{}.WatchList()} {
		_, err := store.WatchPods(t.Context(), q)
		expectRetry("watch", q, err)
	}
	if store.ReadinessCheck() == nil || replica.ReadyzCheck().Check(nil) == nil {
		t.Error("the store is ready before its fill has ended")
	}

	close(proceed)
	etcd.ExpectCurrent(t, store.WaitReady(t))
	expect.NoError(t, replica.ReadyzCheck().Check(nil))
}

func TestFutureRevisionGets504(t *testing.T) {
	t.Parallel()
	etcd := testenv.StartEtcd(t)
	store := crowsnest.Open(t, testenv.Pods(etcd.Transport()), func(s *settings.Settings) { s.FreshnessTimeout = 200 * time.Millisecond })
	store.MustCreate(t, testenv.Pod("ns/a"))
	future := etcd.Revision() + 1000

	expectTooLarge := func(what string, status metav1.Status) {
		t.Helper()
		if err := (&apierrors.StatusError{ErrStatus: status}); !storage.IsTooLargeResourceVersion(err) {
			t.Errorf("%s: %v lacks the cause that clients look for", what, err)
		}
	}
	_, err := store.GetPod(t.Context(), "ns/a", testenv.RV(future))
	expectTooLarge("get", testenv.ExpectStatus(t, err, http.StatusGatewayTimeout))
	for _, q := range []testenv.Query{testenv.From(future), testenv.At(future), {RV: testenv.RV(future), Limit: 1}} {
		_, err := store.ListPods(t.Context(), q)
		expectTooLarge(fmt.Sprintf("list %+v", q), testenv.ExpectStatus(t, err, http.StatusGatewayTimeout))
	}
	for _, q := range []testenv.Query{testenv.From(future), testenv.From(future).WatchList()} {
		expectTooLarge(fmt.Sprintf("watch %+v", q), store.MustWatch(t, q).ExpectError(t, http.StatusGatewayTimeout))
	}
}

func TestMalformedRequestGets400(t *testing.T) {
	onBothLayers(t, func(t *testing.T, l layer) {
		pods := testenv.Pods(testenv.StartEtcd(t).Transport())
		store := l.open(t, pods)
		store.MustCreate(t, testenv.Pod("ns/a"))
		store.MustCreate(t, testenv.Pod("ns/b"))
		token := store.MustList(t, testenv.Query{Limit: 1}).Continue
		climbing, err := storage.EncodeContinue("/pods/../secrets/a", "/pods/", 2)
		expect.NoError(t, err)
		for _, q := range []testenv.Query{
			{RV: "soon"}, {RV: "-1"}, {RV: "1.5", Match: metav1.ResourceVersionMatchExact}, {RV: "99999999999999999999"},
			{Limit: 1, Continue: "not base64"}, {Limit: 1, Continue: "e30"}, {Limit: 1, Continue: climbing},
			{Limit: 1, Continue: token, RV: "2"},
		} {
			t.Run(fmt.Sprintf("rv=%s,continue=%.12s", q.RV, q.Continue), func(t *testing.T) {
				_, err := store.ListPods(t.Context(), q)
				testenv.ExpectStatus(t, storageerrors.InterpretListError(err, pods.Config.GroupResource), http.StatusBadRequest)
			})
		}
	})
}

func TestPagesComeFromCacheWhileHistoryCoversThem(t *testing.T) {
	t.Parallel()
	const history = 100
	etcd, proxy, pods := startProxied(t)
	etcd.Seed(pods, testenv.ManyPods("ns", 30, 0))
	store := crowsnest.Open(t, pods, func(s *settings.Settings) { s.HistoryMaxEvents = history })
	stock := testenv.OpenStockUncached(t, testenv.Pods(etcd.Transport()))
	scans := proxy.Counts().Scans

	first := store.MustList(t, testenv.Query{Limit: 4})
	pageThrough := func() {
		t.Helper()
		for q := (testenv.Query{Limit: 4, Continue: first.Continue}); q.Continue != ""; {
			page := store.MustList(t, q)
			expect.Equal(t, "page", page, stock.MustList(t, q))
			q.Continue = page.Continue
		}
		exact := testenv.At(testenv.Revision(first))
		expect.Equal(t, "exact list", store.MustList(t, exact), stock.MustList(t, exact))
	}
	store.MustDelete(t, "ns/pod-00010")
	store.MustCreate(t, testenv.Pod("ns/pod-00010a"))
	store.MustUpdate(t, "ns/pod-00020", testenv.Touch)
	etcd.ExpectCurrent(t, store)
	pageThrough()
	expect.Equal(t, "scans of etcd while history covers the revision", proxy.Counts().Scans, scans)

	for range 3 * history {
		store.MustUpdate(t, "ns/pod-00020", testenv.Touch)
	}
	// History may be trimmed a little after it outgrows its cap. The pages must be right throughout.
	testenv.Eventually(t, func() error {
		if pageThrough(); proxy.Counts().Scans == scans {
			return fmt.Errorf("a history of %d events still covers %d", history, 3*history)
		}
		return nil
	})
}

func TestWritesStartFromTheCachedObject(t *testing.T) {
	t.Parallel()
	etcd, proxy, pods := startProxied(t)
	store := crowsnest.Open(t, pods, func(s *settings.Settings) { s.Heartbeat = time.Hour })
	const objects = 20
	etcd.Seed(pods, testenv.ManyPods("ns", 2*objects, 0))
	etcd.ExpectCurrent(t, store)

	before := proxy.Counts()
	for i := range objects {
		store.MustUpdate(t, fmt.Sprintf("ns/pod-%05d", i), testenv.Touch)
		store.MustDelete(t, fmt.Sprintf("ns/pod-%05d", objects+i))
	}
	after := proxy.Counts()
	expect.Equal(t, "transactions", after.Txns-before.Txns, 2*objects)
	want := 0
	if testenv.OnKine() {
		want = objects // one before each deletion; see TestKineDeletesNothingTwice
	}
	// A new store makes a read or two of its own.
	if gets := after.Gets - before.Gets; gets < want || gets >= want+objects/2 {
		t.Errorf("%d writes took %d reads of etcd, want about %d", 2*objects, gets, want)
	}
}

func TestWritesAreNotDecidedOnAStaleObject(t *testing.T) {
	t.Parallel()
	etcd, proxy, pods := startProxied(t)
	store := crowsnest.Open(t, pods, func(s *settings.Settings) { s.FreshnessTimeout = 100 * time.Millisecond })
	other := testenv.OpenStockUncached(t, testenv.Pods(etcd.Transport()))
	for _, id := range []string{"ns/changed", "ns/reverted", "ns/guarded", "ns/gone"} {
		store.MustCreate(t, testenv.Pod(id, "v=old"))
	}
	etcd.ExpectCurrent(t, store)

	defer proxy.HoldWatches()()
	other.MustUpdate(t, "ns/changed", testenv.SetLabels("v=new"))
	other.MustUpdate(t, "ns/reverted", testenv.SetLabels("v=new"))
	guarded := other.MustUpdate(t, "ns/guarded", testenv.SetLabels("v=new"))
	other.MustDelete(t, "ns/gone")
	other.MustCreate(t, testenv.Pod("ns/unseen"))

	expect.Equal(t, "label after another change", store.MustUpdate(t, "ns/changed", testenv.Touch).Labels["v"], "new")
	// To the cache this update changes nothing.
	reverted := store.MustUpdate(t, "ns/reverted", testenv.SetLabels("v=old"))
	expect.Equal(t, "revision of an update back to the cached state", testenv.Revision(reverted), etcd.Revision())
	expect.NoError(t, store.Delete(t.Context(), store.Key("ns/guarded"), &example.Pod{},
		&storage.Preconditions{ResourceVersion: &guarded.ResourceVersion}, storage.ValidateAllObjectFunc, nil, storage.DeleteOptions{}))
	store.MustUpdate(t, "ns/unseen", testenv.Touch)
	if _, err := store.UpdatePod(t.Context(), "ns/gone", func(*example.Pod) {}); !storage.IsNotFound(err) {
		t.Errorf("a no-op update of a deleted object gave %v", err)
	}
}
