package suite

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"

	"github.com/crowsnest/crowsnest/bench/internal/check"
)

// A watcher is a sink for a watch response. The handler writes each frame in one call.
type watcher struct {
	// initial ends the watch at the bookmark that closes the initial events.
	initial bool
	// onStart is called when the watch is established, and onFrame and onEvent inside the
	// handler's Write. Any may be nil.
	onStart func()
	onFrame func([]byte)
	onEvent func()

	tally  check.Tally
	header http.Header
	synced bool
	stop   context.CancelFunc
	// other is the last frame that held no object.
	other []byte
}

func (w *watcher) Header() http.Header { return w.header }
func (w *watcher) Flush()              {}

func (w *watcher) WriteHeader(status int) {
	if status == http.StatusOK && w.onStart != nil {
		w.onStart()
	}
}

func (w *watcher) Write(p []byte) (int, error) {
	const protobufLengthPrefix = 4
	if w.synced {
		return len(p), nil
	}
	if w.onFrame != nil {
		w.onFrame(p)
	}
	if len(p) == protobufLengthPrefix {
		return len(p), nil
	}
	if stamp, _, found := check.Cut(p); found {
		w.tally.Add(stamp)
		if w.onEvent != nil {
			w.onEvent()
		}
	} else if w.initial && check.EndsInitialEvents(p) {
		w.synced = true
		w.stop()
	} else {
		w.other = bytes.Clone(p[:min(len(p), 2048)])
	}
	return len(p), nil
}

// run returns when ctx ends or, if w.initial, the initial events do. Any other end is an error.
func (w *watcher) run(ctx context.Context, t *trial, query, format string) error {
	ctx, w.stop = context.WithCancel(ctx)
	defer w.stop()
	w.header = http.Header{}
	t.server.ServeHTTP(w, t.request(ctx, t.collectionPath()+query, format))
	if ctx.Err() == nil {
		return fmt.Errorf("the server ended a watch after %d events; last other frame: %q", w.tally.Count, w.other)
	}
	return nil
}

// A member is one watcher of a crowd.
type member struct {
	// selector is a label selector.
	selector string
	// matches picks the objects that the watcher must see; nil means all.
	matches func(index int) bool
}

// A crowd is a set of live watchers, and the writes that they are to see.
type crowd struct {
	members []member
	writes  Writes
}

// deliver starts the crowd's watchers, measures from the first write until each has all its events,
// and checks that these were the right ones in the right order.
func (t *trial) deliver(c crowd) (cost, error) {
	revision, err := t.revision()
	if err != nil {
		return cost{}, err
	}
	var running sync.WaitGroup
	ctx, fail := context.WithCancelCause(context.Background())
	stop := func() {
		fail(nil)
		running.Wait()
	}
	defer stop()

	started, complete := newCountdown(len(c.members)), newCountdown(len(c.members))
	watchers := make([]watcher, len(c.members))
	for i, m := range c.members {
		w, want := &watchers[i], 0
		for _, index := range c.writes.Indexes {
			if m.expects(index) {
				want++
			}
		}
		if want == 0 {
			complete.tick()
		}
		w.onStart = started.tick
		w.onEvent = func() {
			if w.tally.Count == want {
				complete.tick()
			}
		}
		query := "?watch=true&allowWatchBookmarks=true&resourceVersion=" + revision + "&labelSelector=" + m.selector
		running.Go(func() {
			if err := w.run(ctx, t, query, jsonFormat); err != nil {
				fail(err)
			}
		})
	}
	if err := started.wait(ctx); err != nil {
		return cost{}, err
	}

	var stamps []check.Stamp
	spent, err := t.measure("", func() error {
		c.writes.Dataset = t.Dataset
		if err := t.ask("Write", c.writes, &stamps); err != nil {
			return err
		}
		overdue := time.AfterFunc(time.Minute, func() { fail(errors.New("events were still missing a minute after the last write")) })
		defer overdue.Stop()
		return complete.wait(ctx)
	})
	stop()
	if cause := context.Cause(ctx); err == nil && !errors.Is(cause, context.Canceled) {
		err = cause
	}
	for i := 0; i < len(watchers) && err == nil; i++ {
		err = c.members[i].verify(watchers[i].tally, stamps)
	}
	return spent, err
}

func (m member) expects(index int) bool { return m.matches == nil || m.matches(index) }

func (m member) verify(got check.Tally, written []check.Stamp) error {
	var want check.Tally
	for _, s := range written {
		if m.expects(s.Index) {
			want.Add(s)
		}
	}
	return got.SameOrder(want)
}

// revision returns etcd's current revision, once the cache has reached it.
func (t *trial) revision() (string, error) {
	list, err := t.server.Store.List(context.Background(), &internalversion.ListOptions{Limit: 1})
	if err != nil {
		return "", err
	}
	return meta.NewAccessor().ResourceVersion(list)
}

type countdown struct {
	left atomic.Int64
	done chan struct{}
}

func newCountdown(n int) *countdown {
	c := &countdown{done: make(chan struct{})}
	c.left.Store(int64(n))
	return c
}

func (c *countdown) tick() {
	if c.left.Add(-1) == 0 {
		close(c.done)
	}
}

func (c *countdown) wait(ctx context.Context) error {
	select {
	case <-c.done:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
