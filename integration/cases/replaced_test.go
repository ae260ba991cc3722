package cases

import (
	"errors"
	"fmt"
	"net/http"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apiserver/pkg/apis/example"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// A server replaces a resource's storage when its definition changes, and with it what stored values mean.
func TestReplacedStorageHidesANewDefault(t *testing.T) {
	for name, overlapping := range map[string]bool{"overlapping": true, "after destruction": false} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			replica := crowsnest.NewReplica(t, patient)
			old := replica.Open(s.pods)
			server, informer, seen := s.informerThatHasSeen(old, "ns/first")

			s.etcd.WriteElsewhere(1) // the edit of the definition
			edited := *s.pods
			edited.Config.Codec = testenv.Defaulting{Codec: s.pods.Config.Codec}
			if !overlapping {
				server.Serve(nil)
				old.Destroy()
			}
			store := replica.Open(&edited)
			server.Serve(store)
			old.Destroy()
			store.MustCreate(t, testenv.Pod("ns/second"))

			store.MustWatch(t, testenv.From(seen)).ExpectError(t, http.StatusGone)
			informer.Await(t, s.state())
			for _, obj := range informer.GetStore().List() {
				got := obj.(*example.Pod)
				want, err := store.GetPod(t.Context(), testenv.ID(got), "")
				expect.NoError(t, err)
				expect.Equal(t, "the informer's object", got, want)
				expect.Equal(t, "the defaulted field", got.Spec.Hostname, testenv.DefaultHostname)
			}
		})
	}
}

// After a clean close a client resumes from its last event, and would miss the rest of that revision.
func TestUncachedStorageIsDestroyedUnderAWatch(t *testing.T) {
	const objects = 1000 // far more than a watch's channel holds
	for name, c := range map[string]struct {
		open func(*scene, *testenv.Store) testenv.Stream
		torn bool
	}{
		"in a revision": {torn: true, open: func(s *scene, store *testenv.Store) testenv.Stream {
			stream := store.MustWatch(s.t, testenv.From(s.etcd.Revision()))
			_, err := s.etcd.Client.Delete(s.t.Context(), s.pods.EtcdKey("ns"), clientv3.WithPrefix())
			expect.NoError(s.t, err)
			return stream
		}},
		"in the initial events": {torn: true, open: func(s *scene, store *testenv.Store) testenv.Stream {
			return store.MustWatch(s.t, testenv.Query{RV: "0"})
		}},
		"between revisions": {open: func(s *scene, store *testenv.Store) testenv.Stream {
			stream := store.MustWatch(s.t, testenv.From(s.etcd.Revision()))
			store.MustDelete(s.t, "ns/pod-00000")
			return stream
		}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			s.etcd.Seed(s.pods, testenv.ManyPods("ns", objects, 0))
			store := s.direct()
			stream := c.open(s, store)
			_, err := stream.Next()
			expect.NoError(t, err)

			store.Destroy()
			events := 0
			for ; err == nil; _, err = stream.Next() {
				events++
			}
			if c.torn {
				testenv.ExpectStatus(t, fmt.Errorf("after %d of %d events: %w", events, objects, err), http.StatusGone)
			} else if !errors.Is(err, testenv.ErrClosed) {
				t.Errorf("got %v, want the watch to end without an error, so that its client resumes", err)
			}
		})
	}
}
