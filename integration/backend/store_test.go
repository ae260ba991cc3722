package backend

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
	"k8s.io/client-go/tools/cache"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
)

func TestMain(m *testing.M) {
	testenv.CaptureLogs()
	testenv.Main(m)
}

// progress is what a store does when it is asked for progress.
type progress int

const (
	answers progress = iota
	refuses
	ignores // returns nil, and sends nothing
)

// memStore has only what a read-only store must provide. Its Pods change through write.
type memStore struct {
	storage.Interface // nil; the cache must call nothing else
	progress          progress

	mu        sync.Mutex // guards the fields below
	revision  int64
	compacted int64
	log       []watch.Event
	watches   []*watch.RaceFreeFakeWatcher
	// spoilList changes each page. With hangUp, watches end after one event, and with noWatch
	// they cannot be opened. With down, every call fails.
	spoilList             func(*example.PodList)
	hangUp, noWatch, down bool
}

var errDown = errors.New("connection refused")

func (s *memStore) with(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

func revisionOf(e watch.Event) int64 { return testenv.Revision(e.Object.(*example.Pod)) }

// write sets the Pods in one revision, and returns its events without sending them.
func (s *memStore) write(ids ...string) (events []watch.Event) {
	s.with(func() {
		s.revision++
		for _, id := range ids {
			kind, pod := watch.Added, testenv.Pod(id)
			if _, exists := s.podsAt(s.revision)[id]; exists {
				kind = watch.Modified
			}
			pod.ResourceVersion = testenv.RV(s.revision)
			events = append(events, watch.Event{Type: kind, Object: pod})
		}
		s.log = append(s.log, events...)
	})
	return events
}

func (s *memStore) send(events ...watch.Event) {
	s.with(func() {
		for _, w := range s.watches {
			for _, e := range events {
				w.Action(e.Type, e.Object)
			}
		}
	})
}

func (s *memStore) put(id string) *example.Pod {
	events := s.write(id)
	s.send(events...)
	return events[0].Object.(*example.Pod)
}

func (s *memStore) endWatches() {
	for _, w := range s.watches {
		w.Stop()
	}
	s.watches = nil
}

func (s *memStore) podsAt(revision int64) map[string]*example.Pod {
	pods := map[string]*example.Pod{}
	for _, e := range s.log {
		if pod := e.Object.(*example.Pod); revisionOf(e) <= revision {
			pods[testenv.ID(pod)] = pod
		}
	}
	return pods
}

func (s *memStore) state() testenv.State {
	var list example.PodList
	s.with(func() {
		for _, pod := range s.podsAt(s.revision) {
			list.Items = append(list.Items, *pod)
		}
	})
	return testenv.StateOf(&list)
}

// GetList has continue tokens of its own making.
func (s *memStore) GetList(_ context.Context, key string, opts storage.ListOptions, out runtime.Object) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.down {
		return errDown
	}
	revision, from, list := s.revision, "", out.(*example.PodList)
	if token := opts.Predicate.Continue; token != "" {
		if _, err := fmt.Sscanf(token, "%d %s", &revision, &from); err != nil {
			return apierrors.NewResourceExpired("unknown token")
		}
	}
	pods := s.podsAt(revision)
	for _, id := range slices.Sorted(maps.Keys(pods)) {
		if matches, _ := opts.Predicate.Matches(pods[id]); !matches || id < from || !strings.HasPrefix("/pods/"+id, key) {
			continue
		}
		if limit := opts.Predicate.Limit; limit > 0 && len(list.Items) == int(limit) {
			list.Continue = fmt.Sprint(revision, " ", id)
			break
		}
		list.Items = append(list.Items, *pods[id].DeepCopy())
	}
	if list.ResourceVersion = testenv.RV(revision); s.spoilList != nil {
		s.spoilList(list)
	}
	return nil
}

func (s *memStore) Watch(_ context.Context, _ string, opts storage.ListOptions) (watch.Interface, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	after, err := strconv.ParseInt(opts.ResourceVersion, 10, 64)
	switch {
	case err != nil || s.down:
		return nil, cmp.Or(err, errDown)
	case s.noWatch:
		return nil, errors.ErrUnsupported
	case after < s.compacted:
		return nil, apierrors.NewResourceExpired("too old")
	}
	w := watch.NewRaceFreeFake()
	for _, e := range s.log {
		if revisionOf(e) > after && (!s.hangUp || len(w.ResultChan()) == 0) {
			w.Action(e.Type, e.Object)
		}
	}
	if s.watches = append(s.watches, w); s.hangUp {
		s.endWatches()
	}
	return w, nil
}

func bookmarkAt(resourceVersion string) watch.Event {
	return watch.Event{Type: watch.Bookmark, Object: &example.Pod{ObjectMeta: metav1.ObjectMeta{ResourceVersion: resourceVersion}}}
}

// RequestWatchProgress is honest only if all that was written has been sent.
func (s *memStore) RequestWatchProgress(context.Context) error {
	var bookmark watch.Event
	var does progress
	s.with(func() { bookmark, does = bookmarkAt(testenv.RV(s.revision)), s.progress })
	switch does {
	case refuses:
		return errors.ErrUnsupported
	case answers:
		s.send(bookmark)
	}
	return nil
}

func (s *memStore) GetCurrentResourceVersion(context.Context) (uint64, error) {
	return 0, errors.ErrUnsupported
}
func (s *memStore) EnableResourceSizeEstimation(storage.KeysFunc) error { return errors.ErrUnsupported }
func (s *memStore) Stats(context.Context) (storage.Stats, error) {
	return storage.Stats{}, nil
}
func (s *memStore) CompactRevision() int64 { return 0 }

func (s *memStore) open(*storagebackend.ConfigForResource, string, generic.CacheKeyFunc, storage.ReverseKeyFunc, func() runtime.Object, func() runtime.Object,
	storage.AttrFunc, storage.IndexerFuncs, *cache.Indexers,
) (storage.Interface, factory.DestroyFunc, error) {
	return s, nil, nil
}

// scene is a cache over a store with three Pods, on a clock that moves only when all wait.
type scene struct {
	*testenv.Store
	backend *memStore
	replica *crowsnest.Replica
}

func run(t *testing.T, name string, p progress, test func(*testing.T, scene)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			s := scene{backend: &memStore{progress: p, revision: 10}}
			s.backend.write("ns/a", "ns/b", "other/c")
			s.replica = crowsnest.NewReplica(t, cacher.WithBackend(s.backend.open))
			// There is no etcd.
			s.Store = s.replica.Open(testenv.Pods(testenv.TransportTo()))
			synctest.Wait()
			test(t, s)
		})
	})
}

func withEachProgress(t *testing.T, test func(*testing.T, scene)) {
	for name, p := range map[string]progress{"answers": answers, "refuses": refuses, "ignores": ignores} {
		run(t, name, p, test)
	}
}

func (s scene) status() cacher.ResourceStatus { return s.replica.Status().Resources[0] }

// expectCached waits until a list from the cache has what the store has.
func (s scene) expectCached(t *testing.T) {
	t.Helper()
	testenv.Eventually(t, func() error {
		list, err := s.ListPods(t.Context(), testenv.Query{RV: "0"})
		if err != nil {
			return err
		}
		return testenv.StateOf(list).Equal(s.backend.state())
	})
}
