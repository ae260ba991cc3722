package informer

import (
	"context"
	"errors"
	"sync"
	"time"

	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/worker"
)

// doneChecker is a cache.DoneChecker.
type doneChecker struct {
	name string
	done chan struct{}
}

func (c doneChecker) Name() string          { return c.name }
func (c doneChecker) Done() <-chan struct{} { return c.done }

// listener calls one handler, on a goroutine of its own. It is also the handler's registration.
type listener struct {
	handler  cache.ResourceEventHandler
	logger   klog.Logger
	unpacker *unpacker
	// resync is zero for none.
	resync time.Duration
	synced doneChecker
	// stop is set when the goroutine starts, and ended is closed when there is none any more.
	stop  context.CancelFunc
	ended chan struct{}
	woken worker.Signal

	mu    sync.Mutex // guards queue
	queue queue
}

func (l *listener) HasSynced() bool                     { return cache.IsDone(l.synced) }
func (l *listener) HasSyncedChecker() cache.DoneChecker { return l.synced }

// ShutdownChan is what cache.ShutDownEventHandler waits for.
func (l *listener) ShutdownChan() <-chan struct{} { return l.ended }

// push never waits for the handler.
func (l *listener) push(n notification) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.queue.push(n)
	l.woken.Send()
}

func (l *listener) pop() (notification, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.queue.pop()
}

// run calls resync when it is time to queue every object again. It does so only when the queue is empty, so that a
// slow handler is not buried under them.
func (l *listener) run(ctx context.Context, resync func()) {
	defer close(l.ended)
	var due <-chan time.Time
	for ctx.Err() == nil {
		if n, ok := l.pop(); ok {
			l.deliver(n)
			continue
		}
		if due == nil && l.resync > 0 {
			due = time.After(l.resync)
		}
		select {
		case <-ctx.Done():
		case <-l.woken:
		case <-due:
			due = nil
			resync()
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.queue = queue{}
}

// deliver treats a panic as client-go does, which by default ends the process.
func (l *listener) deliver(n notification) {
	defer utilruntime.HandleCrashWithLogger(l.logger)
	var old, obj any
	var oldErr, err error
	if n.Old.exists() {
		old, oldErr = l.unpacker.unpack(n.Old, n.deletedAt)
	}
	if obj = old; n.New.exists() && n.New != n.Old {
		obj, err = l.unpacker.unpack(n.New, 0)
	}
	switch err = errors.Join(oldErr, err); {
	case err != nil:
		l.logger.Error(err, "A handler misses a change, as the informer's transform has failed on an object that it took before")
	case n.Old.exists() && n.New.exists():
		l.handler.OnUpdate(old, obj)
	case n.New.exists():
		l.handler.OnAdd(obj, n.initial)
	case n.deletedAt != 0:
		l.handler.OnDelete(old)
	case n.Old.exists():
		l.handler.OnDelete(cache.DeletedFinalStateUnknown{Key: n.Key, Obj: old})
	default:
		close(l.synced.done)
	}
}
