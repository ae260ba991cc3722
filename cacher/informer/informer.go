package informer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/sharding"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/cacher/internal/reflector"
	"github.com/crowsnest/crowsnest/internal/worker"
)

// minResyncPeriod is client-go's.
const minResyncPeriod = time.Second

var (
	errStarted = errors.New("the informer has already started")
	errStopped = errors.New("the informer has stopped already")
)

// informer is a cache.SharedIndexInformer. A change goes into the store and every queue under one hold of
// store.writing. So a new handler gets each object either in its initial list or as a change.
type informer struct {
	config Config
	store  *store
	synced doneChecker
	// revision is the last that the reflector has passed on.
	revision atomic.Int64
	// handlers waits for the listeners' goroutines.
	handlers sync.WaitGroup

	mu sync.Mutex // guards the fields below; it is taken after store.writing
	// running is nil until the start. From then on shard and onError do not change.
	running   context.Context
	stopped   bool
	listeners map[*listener]struct{}
	shard     sharding.Selector
	onError   cache.WatchErrorHandlerWithContext
}

func (c Config) selection() reflector.Selection {
	return reflector.Selection{Namespace: c.Namespace, Labels: c.Labels, Fields: c.Fields}
}

func newInformer(config Config) *informer {
	i := &informer{
		config: config, listeners: map[*listener]struct{}{},
		synced: doneChecker{name: fmt.Sprintf("SharedIndexInformer %T", config.Object), done: make(chan struct{})},
	}
	i.store = &store{
		unpacker: &unpacker{config: &i.config}, items: map[string]item{}, indexers: maps.Clone(config.Indexers), indexes: newIndexes(),
		version: cache.NewThreadSafeStore(nil, nil, cache.WithThreadSafeStoreMetrics(config.Name.WithResource(config.Resource), nil)),
	}
	return i
}

func (i *informer) Run(stop <-chan struct{}) { i.RunWithContext(wait.ContextForChannel(stop)) }

func (i *informer) RunWithContext(ctx context.Context) {
	logger := klog.FromContext(ctx).WithValues("informer", i.config.Resource.GroupResource().String())
	ctx = klog.NewContext(ctx, logger)
	err := i.beforeStart(func() {
		i.running = ctx
		for l := range i.listeners {
			i.start(l)
		}
	})
	if err != nil {
		logger.Info("An informer can be run only once")
		return
	}
	r := &reflector.Reflector{
		Source:    &reflector.Source{Cacher: i.config.Cacher, Resource: i.config.Resource, Check: i.config.checkStorage},
		Selection: i.config.selection(), Store: (*feeder)(i),
	}
	if i.onError != nil {
		// A handler may ask it for its name and type.
		named := cache.NewNamedReflector(i.config.Resource.String(), &cache.ListWatch{}, i.config.Object, nil, 0)
		r.OnError = func(ctx context.Context, err error) { i.onError(ctx, named, err) }
	}
	r.Run(ctx)

	i.mu.Lock()
	i.stopped = true
	i.mu.Unlock()
	i.handlers.Wait()
}

func (i *informer) beforeStart(do func()) error {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.running != nil {
		return errStarted
	}
	do()
	return nil
}

// start needs mu.
func (i *informer) start(l *listener) {
	ctx, stop := context.WithCancel(i.running)
	l.stop = stop
	i.handlers.Go(func() {
		defer stop()
		l.run(ctx, func() { i.resync(l) })
	})
}

func (i *informer) resync(l *listener) {
	i.store.writing.Lock()
	defer i.store.writing.Unlock()
	for key, it := range i.store.items {
		l.push(notification{Change: reflector.Change[item]{Key: key, Old: it, New: it}})
	}
}

// notify needs store.writing.
func (i *informer) notify(n notification) {
	i.mu.Lock()
	defer i.mu.Unlock()
	for l := range i.listeners {
		l.push(n)
	}
}

func (i *informer) AddEventHandler(handler cache.ResourceEventHandler) (cache.ResourceEventHandlerRegistration, error) {
	return i.AddEventHandlerWithOptions(handler, cache.HandlerOptions{})
}

func (i *informer) AddEventHandlerWithResyncPeriod(handler cache.ResourceEventHandler, period time.Duration) (cache.ResourceEventHandlerRegistration, error) {
	return i.AddEventHandlerWithOptions(handler, cache.HandlerOptions{ResyncPeriod: &period})
}

func (i *informer) AddEventHandlerWithOptions(handler cache.ResourceEventHandler, options cache.HandlerOptions) (cache.ResourceEventHandlerRegistration, error) {
	l := &listener{
		handler: handler, logger: klog.Background(), unpacker: i.store.unpacker, resync: i.config.ResyncPeriod,
		synced: doneChecker{name: fmt.Sprintf("%s + event handler %T", i.synced.name, handler), done: make(chan struct{})},
		ended:  make(chan struct{}), woken: worker.NewSignal(), queue: queue{limit: maxBacklog},
	}
	if options.Logger != nil {
		l.logger = *options.Logger
	}
	if options.ResyncPeriod != nil && l.resync > 0 {
		l.resync = *options.ResyncPeriod
	}
	if l.resync > 0 {
		l.resync = max(l.resync, minResyncPeriod)
	}

	i.store.writing.Lock()
	defer i.store.writing.Unlock()
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.stopped {
		return nil, errStopped
	}
	if i.listeners[l] = struct{}{}; i.running == nil {
		return l, nil
	}
	for key, it := range i.store.items {
		l.push(notification{Change: reflector.Change[item]{Key: key, New: it}, initial: true})
	}
	if i.HasSynced() {
		l.push(notification{})
	}
	i.start(l)
	return l, nil
}

func (i *informer) RemoveEventHandler(handle cache.ResourceEventHandlerRegistration) error {
	l, ok := handle.(*listener)
	if !ok {
		return fmt.Errorf("%T is not a registration of this informer", handle)
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	if _, registered := i.listeners[l]; !registered {
		return nil
	}
	if delete(i.listeners, l); l.stop != nil {
		l.stop()
	} else {
		close(l.ended)
	}
	return nil
}

func (i *informer) AddIndexers(indexers cache.Indexers) error {
	if i.IsStopped() {
		return errStopped
	}
	return i.store.AddIndexers(indexers)
}

func (i *informer) SetTransform(transform cache.TransformFunc) error {
	return i.beforeStart(func() { i.store.unpacker.setTransform(transform) })
}

func (i *informer) SetShardSelector(shard sharding.Selector) error {
	return i.beforeStart(func() { i.shard = shard })
}

func (i *informer) SetWatchErrorHandler(handler cache.WatchErrorHandler) error {
	return i.SetWatchErrorHandlerWithContext(func(_ context.Context, r *cache.Reflector, err error) { handler(r, err) })
}

func (i *informer) SetWatchErrorHandlerWithContext(handler cache.WatchErrorHandlerWithContext) error {
	return i.beforeStart(func() { i.onError = handler })
}

func (i *informer) IsStopped() bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.stopped
}

func (i *informer) LastSyncResourceVersion() string {
	if revision := i.revision.Load(); revision != 0 {
		return formatRevision(revision)
	}
	return ""
}

func (i *informer) GetStore() cache.Store               { return i.store }
func (i *informer) GetIndexer() cache.Indexer           { return i.store }
func (i *informer) HasSynced() bool                     { return cache.IsDone(i.synced) }
func (i *informer) HasSyncedChecker() cache.DoneChecker { return i.synced }
func (i *informer) GetController() cache.Controller     { return controller{i} }

// controller cannot be run, like that of client-go's informer.
type controller struct{ *informer }

func (controller) Run(<-chan struct{})            {}
func (controller) RunWithContext(context.Context) {}
