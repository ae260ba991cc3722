package subscriber_test

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"k8s.io/apiserver/pkg/apis/example"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/cacher/subscriber"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type (
	pod     = *example.Pod
	handler = subscriber.Handler[pod]
)

type fixture struct {
	etcd    *testenv.Etcd
	pods    *testenv.Resource
	replica *crowsnest.Replica
	store   *testenv.Store
	source  *subscriber.Source[pod]
}

func newFixture(t *testing.T, opts ...cacher.Option) *fixture {
	t.Helper()
	f := &fixture{etcd: testenv.StartEtcd(t), replica: crowsnest.NewReplica(t, opts...)}
	f.pods = testenv.Pods(f.etcd.Transport())
	f.store = f.replica.Open(f.pods)
	f.source = sourceOf(t, f.replica.Cacher, f.pods)
	return f
}

func sourceOf(t *testing.T, c *cacher.Cacher, r *testenv.Resource) *subscriber.Source[pod] {
	t.Helper()
	source, err := subscriber.For[pod](c, r.Config.GroupResource)
	expect.NoError(t, err)
	return source
}

// subscribe returns once the handler has synced.
func subscribe(t *testing.T, source *subscriber.Source[pod], config subscriber.Config, h handler) *subscriber.Subscription {
	t.Helper()
	s, err := source.Subscribe(t.Context(), config, h)
	expect.NoError(t, err)
	t.Cleanup(func() { <-s.Done() })
	expect.NoError(t, s.WaitForSync(t.Context()))
	return s
}

// calls is a record of what a handler was told, with each Pod as its ID and its label "v".
type calls chan string

func newCalls() calls { return make(calls, 1000) }

func show(p pod) string { return testenv.ID(p) + ":" + p.Labels["v"] }

func (c calls) handler() handler {
	return handler{
		OnAdd:    func(p pod) { c <- "add " + show(p) },
		OnUpdate: func(old, p pod) { c <- "update " + show(old) + " " + show(p) },
		OnDelete: func(p pod) { c <- "delete " + show(p) },
		OnSynced: func() { c <- "synced" },
	}
}

func (c calls) expect(t *testing.T, want ...string) {
	t.Helper()
	for _, call := range want {
		select {
		case got := <-c:
			if got != call {
				t.Fatalf("got %q, want %q", got, call)
			}
		case <-time.After(testenv.Timeout):
			t.Fatalf("got nothing, want %q", call)
		}
	}
}

// mirror rebuilds the state from a handler's calls, and fails the test on one that cannot follow the others.
type mirror struct {
	t     *testing.T
	mu    sync.Mutex
	state testenv.State
}

func newMirror(t *testing.T) *mirror { return &mirror{t: t, state: testenv.State{}} }

func (m *mirror) handler(before func()) handler {
	change := func(id string, valid func(known int64) bool, revision int64) {
		before()
		m.mu.Lock()
		defer m.mu.Unlock()
		if !valid(m.state[id]) {
			m.t.Errorf("%s cannot go from revision %d to %d in this way", id, m.state[id], revision)
		}
		if m.state[id] = revision; revision == 0 {
			delete(m.state, id)
		}
	}
	return handler{
		OnAdd: func(p pod) {
			change(testenv.ID(p), func(known int64) bool { return known == 0 }, testenv.Revision(p))
		},
		OnUpdate: func(old, p pod) {
			change(testenv.ID(p), func(known int64) bool { return known == testenv.Revision(old) && known < testenv.Revision(p) }, testenv.Revision(p))
		},
		OnDelete: func(p pod) { change(testenv.ID(p), func(known int64) bool { return known != 0 }, 0) },
	}
}

func (m *mirror) await(want testenv.State) {
	m.t.Helper()
	testenv.Eventually(m.t, func() error {
		m.mu.Lock()
		defer m.mu.Unlock()
		return m.state.Equal(want)
	})
}

func awaitLog(t *testing.T, parts ...string) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if len(testenv.Logged(parts...)) == 0 {
			return fmt.Errorf("no line of the log has %q", parts)
		}
		return nil
	})
}
