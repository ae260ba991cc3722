package cases

import (
	"context"
	"net/http"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// https://github.com/kubernetes/kubernetes/issues/107457
func TestEtcdRestoredFromBackup(t *testing.T) {
	for name, c := range map[string]struct {
		options testenv.RestoreOptions
		cause   string
	}{
		"plain":  {testenv.RestoreOptions{}, "restored"},
		"bumped": {testenv.RestoreOptions{BumpRevision: 1_000_000}, "compacted"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			s.etcd.Seed(s.pods, testenv.ManyPods("kept", 10, 0))
			backup := s.etcd.Backup()
			r := s.open(noHeartbeat)
			for _, pod := range testenv.ManyPods("lost", 200, 0) {
				r.MustCreate(t, pod)
			}
			stream := r.watchNow(t, testenv.Query{})
			informer := testenv.NewServer(r.Store).StartInformer(t, testenv.Query{})
			informer.Await(t, s.state())

			s.etcd.Restore(backup, c.options)
			s.etcd.Seed(s.pods, []*example.Pod{testenv.Pod("kept/z")})
			expect.NoError(t, testenv.StateOf(firstAnswer(t, r.Store)).Equal(s.state()))
			expect.Contains(t, "the watcher's error", stream.ExpectError(t, http.StatusGone).Message, c.cause)
			informer.Await(t, s.state())

			r.WaitReady(t)
			r.watchNow(t, testenv.Query{}).Expect(t, watch.Added, r.MustCreate(t, testenv.Pod("kept/after")))
			expectRebuilt(t, r, c.cause)
		})
	}
}

// fork returns a backup of a history that parts from etcd's present one here.
func (s *scene) fork(write func()) testenv.Backup {
	common := s.etcd.Backup()
	write()
	other := s.etcd.Backup()
	s.etcd.Restore(common, testenv.RestoreOptions{})
	return other
}

// overtaken sets up a replica with a watcher, and a backup whose revision is beyond the replica's.
func (s *scene) overtaken(opts ...cacher.Option) (replica, testenv.Stream, testenv.Backup) {
	backup := s.fork(func() {
		s.etcd.Seed(s.pods, testenv.ManyPods("theirs", 5, 0))
		s.etcd.WriteElsewhere(50)
	})
	s.etcd.Seed(s.pods, testenv.ManyPods("ours", 5, 0))
	r := s.open(opts...)
	return r, r.watchNow(s.t, testenv.Query{}), backup
}

func TestNewClusterIDIsNoticedBeforeAnyRead(t *testing.T) {
	s := newScene(t)
	r, stream, backup := s.overtaken(noHeartbeat, cacher.WithAuditInterval(0))
	s.etcd.Restore(backup, testenv.RestoreOptions{NewClusterID: true})
	expect.NoError(t, testenv.StateOf(firstAnswer(t, r.Store)).Equal(s.state()))
	expect.Contains(t, "the watcher's error", stream.ExpectError(t, http.StatusGone).Message, "cluster")
}

// Neither the revision nor the cluster's ID gives this restore away, only the audit of the resumed stream.
func TestARestoreThatOvertookTheCacheIsNoticedBeforeAnyRead(t *testing.T) {
	s := newScene(t)
	r, stream, backup := s.overtaken(noHeartbeat, cacher.WithAuditInterval(0))
	s.etcd.Restore(backup, testenv.RestoreOptions{})
	expect.NoError(t, testenv.StateOf(firstAnswer(t, r.Store)).Equal(s.state()))
	expect.Contains(t, "the watcher's error", stream.ExpectError(t, http.StatusGone).Message, "diverge")
}

// The stream cannot resume, so all that the cache knows of this restore is that its stream broke.
func TestNoRequestTrustsACacheWhoseStreamIsBroken(t *testing.T) {
	// Each returns the object that it acted on, and may let etcd be restored while it decides.
	requests := map[string]func(*testing.T, replica, func()) *example.Pod{
		"update": func(t *testing.T, r replica, restore func()) *example.Pod {
			return r.MustUpdate(t, "ns/a", func(pod *example.Pod) {
				restore()
				testenv.Touch(pod)
			})
		},
		"delete": func(t *testing.T, r replica, restore func()) *example.Pod {
			deleted := &example.Pod{}
			validate := func(context.Context, runtime.Object) error {
				restore()
				return nil
			}
			expect.NoError(t, r.Delete(t.Context(), r.Key("ns/a"), deleted, nil, validate, nil, storage.DeleteOptions{}))
			return deleted
		},
		"get": func(t *testing.T, r replica, restore func()) *example.Pod {
			restore()
			pod, err := r.GetPod(t.Context(), "ns/a", "")
			expect.NoError(t, err)
			return pod
		},
	}
	for name, request := range requests {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			seed := func(history string) { s.etcd.Seed(s.pods, []*example.Pod{testenv.Pod("ns/a", "history="+history)}) }
			backup := s.fork(func() { seed("kept") })
			seed("lost")
			r := s.open(freshnessTimeout(200 * time.Millisecond))
			awaitOwnWatches(t, s)
			defer s.proxy.HoldNewWatches()()
			restore := sync.OnceFunc(func() {
				s.etcd.Restore(backup, testenv.RestoreOptions{})
				awaitState(t, r, cacher.StateResuming)
				// A write that finds etcd still out of reach would fail.
				testenv.Eventually(t, func() error {
					_, err := r.GetCurrentResourceVersion(t.Context())
					return err
				})
			})
			expect.Equal(t, "history of the object", request(t, r, restore).Labels["history"], "kept")
		})
	}
}

// The objects have the same revision in both histories, so etcd's own check would let a write
// that starts from the cached ones through.
func TestNoWriteIsDecidedOnStateFromBeforeARestore(t *testing.T) {
	s := newScene(t)
	seed := func(history string) { s.etcd.Seed(s.pods, testenv.ManyPods("ns", 3, 0, "history="+history)) }
	backup := s.fork(func() { seed("kept") })
	seed("lost")
	s.etcd.WriteElsewhere(50)
	r := s.open(quickHeartbeat)
	stream := r.watchNow(t, testenv.Query{})

	// The rebuild cannot finish, so the old objects are all that the cache could offer.
	defer s.proxy.HoldScans()()
	s.etcd.Restore(backup, testenv.RestoreOptions{})
	stream.ExpectError(t, http.StatusGone)

	expect.Equal(t, "updated object", r.MustUpdate(t, "ns/pod-00000", testenv.Touch).Labels["history"], "kept")
	expect.Equal(t, "deleted object", r.MustDelete(t, "ns/pod-00001").Labels["history"], "kept")
	r.MustUpdate(t, "ns/pod-00002", testenv.SetLabels("history=lost"))
	stored, err := s.direct().GetPod(t.Context(), "ns/pod-00002", "")
	expect.NoError(t, err)
	expect.Equal(t, "object after an update that the cache would call a no-op", stored.Labels["history"], "lost")
	if _, err := r.GetPod(t.Context(), "ns/pod-00001", "0"); !storage.IsNotFound(err) {
		t.Errorf("a get of the deleted object gave %v", err)
	}
}
