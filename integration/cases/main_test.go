package cases

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"k8s.io/apiserver/pkg/apis/example"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/settings"
)

func TestMain(m *testing.M) {
	testenv.SetParallelism(6)
	testenv.Main(m)
}

// scene is an etcd and a resource that replicas reach through a proxy.
type scene struct {
	t     *testing.T
	etcd  *testenv.Etcd
	proxy *testenv.Proxy
	pods  *testenv.Resource
}

// newScene makes t parallel.
func newScene(t *testing.T) *scene {
	t.Parallel()
	return newSoloScene(t)
}

// newSoloScene is for a test that others would starve of CPU. The resource is named after t, to
// tell its logs and metrics from the rest.
func newSoloScene(t *testing.T) *scene {
	etcd := testenv.StartEtcd(t)
	proxy := testenv.StartProxy(t, etcd.Members[0])
	name := strings.ToLower(strings.ReplaceAll(t.Name(), "/", "-"))
	return &scene{t: t, etcd: etcd, proxy: proxy, pods: testenv.NewResource(name, proxy.Transport())}
}

// replica is a store with the cacher that it belongs to.
type replica struct {
	*testenv.Store
	cacher *cacher.Cacher
}

// start returns a new replica that may still be filling.
func (s *scene) start(opts ...cacher.Option) replica {
	// History must not age out just because the machine is slow.
	ageless := func(s *settings.Settings) { s.HistoryWindow = time.Hour }
	r := crowsnest.NewReplica(s.t, append([]cacher.Option{ageless}, opts...)...)
	return replica{r.Start(s.pods), r.Cacher}
}

// open returns a new replica that is ready.
func (s *scene) open(opts ...cacher.Option) replica {
	s.t.Helper()
	r := s.start(opts...)
	r.WaitReady(s.t)
	return r
}

// direct returns an uncached store that goes around the proxy, as another server's would.
func (s *scene) direct() *testenv.Store {
	pods := *s.pods
	pods.Config.Transport = s.etcd.Transport()
	return crowsnest.OpenUncached(s.t, &pods, nil)
}

// state is what etcd holds now.
func (s *scene) state() testenv.State { return s.etcd.State(s.pods, 0) }

// informerThatHasSeen starts an informer on the store, and returns once it has had a new Pod by watch, at the revision seen.
func (s *scene) informerThatHasSeen(store *testenv.Store, id string) (_ *testenv.Server, _ *testenv.Informer, seen int64) {
	server := testenv.NewServer(store)
	informer := server.StartInformer(s.t, testenv.Query{})
	informer.Await(s.t, s.state())
	seen = testenv.Revision(store.MustCreate(s.t, testenv.Pod(id)))
	informer.Await(s.t, s.state())
	return server, informer, seen
}

// watchNow opens a watch for what happens next, on a cache that has caught up.
func (r replica) watchNow(t *testing.T, q testenv.Query) testenv.Stream {
	t.Helper()
	q.RV = r.MustList(t, testenv.Query{Namespace: "none"}).ResourceVersion
	return r.MustWatch(t, q)
}

// firstAnswer retries a consistent list that fails, and returns the first that does not.
func firstAnswer(t *testing.T, store *testenv.Store) (list *example.PodList) {
	t.Helper()
	testenv.Eventually(t, func() (err error) {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		list, err = store.ListPods(ctx, testenv.Query{})
		return err
	})
	return list
}

// awaitCached waits, without prompting it, until the cache has reached a revision.
func awaitCached(t *testing.T, store *testenv.Store, revision int64) {
	t.Helper()
	testenv.Eventually(t, func() error {
		list, err := store.ListPods(t.Context(), testenv.Query{Namespace: "none", RV: "0"})
		if err == nil && testenv.Revision(list) < revision {
			err = fmt.Errorf("the cache is at revision %s, want %d", list.ResourceVersion, revision)
		}
		return err
	})
}

// ownWatches is how many watches a replica with one resource keeps on etcd, with compaction off.
const ownWatches = 1

func awaitOwnWatches(t *testing.T, s *scene) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if created := s.proxy.Counts().WatchesCreated; created < ownWatches {
			return fmt.Errorf("the replica has started %d watches", created)
		}
		return nil
	})
}

func quickHeartbeat(s *settings.Settings) { s.Heartbeat = 50 * time.Millisecond }
func noHeartbeat(s *settings.Settings)    { s.Heartbeat = time.Hour }
func quickBookmarks(s *settings.Settings) { s.BookmarkInterval = 50 * time.Millisecond }

// patient is for tests that count reads of etcd: on a busy machine a read must not time out and fall back.
func patient(s *settings.Settings) { s.FreshnessTimeout = testenv.Timeout }

func freshnessTimeout(d time.Duration) cacher.Option {
	return func(s *settings.Settings) { s.FreshnessTimeout = d }
}

func historyWindow(d time.Duration) cacher.Option {
	return func(s *settings.Settings) { s.HistoryWindow, s.HistoryMinEvents = d, 0 }
}

func historyEvents(n int) cacher.Option {
	return func(s *settings.Settings) { s.HistoryMaxEvents = n }
}

// impatient is for values that will never be readable.
func impatient(s *settings.Settings) { s.DecodePatience = 0 }
