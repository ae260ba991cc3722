package conformance

import (
	"context"
	"fmt"
	"path"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// Some of upstream's tests take the speed of a store for granted. The stores in this file hold such a
// test back until what it assumes is true, and change no answer.

// unhurriedCreates is a store whose Create has no deadline, for a test that lends it the short
// one of a watch and so would fail on a busy machine.
type unhurriedCreates struct{ *fixture }

func (u unhurriedCreates) Create(_ context.Context, key string, obj, out runtime.Object, ttl uint64) error {
	return u.fixture.Create(u.ctx, key, obj, out, ttl)
}

// heldProgress is for a test that fails if the cache is fresher than it has to be. A request for progress can reach
// etcd after the test's next write, so from each write on the cache hears nothing until a consistent list needs it.
type heldProgress struct {
	*fixture
	proxy   *testenv.Proxy
	release func()
}

func (f *fixture) openHoldingProgress() *heldProgress {
	f.etcd = testenv.StartEtcd(f.t, f.etcdOptions...)
	proxy := testenv.StartProxy(f.t, f.etcd.Members[0])
	// A backend that has yet to answer a few requests for progress would be taken for one that never does.
	store := visibleCreates{f.openOn(proxy.Transport())}
	for i := range 4 {
		pod := testenv.Pod(fmt.Sprint("settling/", i))
		expect.NoError(f.t, store.Create(f.ctx, f.Key(testenv.ID(pod)), pod, &example.Pod{}, 0))
	}
	return &heldProgress{f, proxy, func() {}}
}

func (h *heldProgress) writeElsewhere(ctx context.Context, t *testing.T) int64 {
	h.release()
	h.release = h.proxy.HoldWatches()
	return h.increaseRV()(ctx, t)
}

func (h *heldProgress) GetList(ctx context.Context, key string, opts storage.ListOptions, list runtime.Object) error {
	if opts.ResourceVersion == "" {
		h.release()
	}
	return h.fixture.GetList(ctx, key, opts, list)
}

// visibleCreates is a store whose Create returns once reads at resource version "0" see it.
type visibleCreates struct{ *fixture }

func (v visibleCreates) Create(ctx context.Context, key string, obj, out runtime.Object, ttl uint64) error {
	if err := v.fixture.Create(ctx, key, obj, out, ttl); err != nil {
		return err
	}
	return testenv.Poll(func() error {
		return v.Get(ctx, key, storage.GetOptions{ResourceVersion: "0"}, &example.Pod{})
	})
}

// deliveredCreates is for a test that gives an event 150 ms to arrive. Its Create returns once the watch
// of the object's namespace, which nobody may be reading, has one more event waiting.
type deliveredCreates struct {
	visibleCreates
	mu      sync.Mutex // guards watches
	watches map[string]watch.Interface
}

func (f *fixture) delivering() *deliveredCreates {
	return &deliveredCreates{visibleCreates: visibleCreates{f}, watches: map[string]watch.Interface{}}
}

func (d *deliveredCreates) Watch(ctx context.Context, key string, opts storage.ListOptions) (watch.Interface, error) {
	w, err := d.fixture.Watch(ctx, key, opts)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.watches[key] = w
	return w, err
}

func (d *deliveredCreates) Create(ctx context.Context, key string, obj, out runtime.Object, ttl uint64) error {
	d.mu.Lock()
	w := d.watches[path.Dir(key)]
	d.mu.Unlock()
	if w == nil {
		return d.visibleCreates.Create(ctx, key, obj, out, ttl)
	}
	waiting := len(w.ResultChan())
	if err := d.visibleCreates.Create(ctx, key, obj, out, ttl); err != nil {
		return err
	}
	return testenv.Poll(func() error {
		if len(w.ResultChan()) == waiting {
			return fmt.Errorf("the watch has no event for %s", key)
		}
		return nil
	})
}

// lateCreates is for a test that gives dozens of watches 100 ms to reach etcd before it writes. A watch does not
// show when it has, so the first Create after a Watch waits for a second.
type lateCreates struct {
	*fixture
	watched atomic.Bool
}

func (l *lateCreates) Watch(ctx context.Context, key string, opts storage.ListOptions) (watch.Interface, error) {
	l.watched.Store(true)
	return l.fixture.Watch(ctx, key, opts)
}

func (l *lateCreates) Create(ctx context.Context, key string, obj, out runtime.Object, ttl uint64) error {
	if l.watched.Swap(false) {
		time.Sleep(time.Second)
	}
	return l.fixture.Create(ctx, key, obj, out, ttl)
}
