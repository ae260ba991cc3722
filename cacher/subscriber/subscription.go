package subscriber

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/cacher/internal/reflector"
)

const defaultSlowAfter = 5 * time.Second

// Config describes a subscription. The zero value is one to the whole resource.
type Config struct {
	// Name tells the subscription from others in the log.
	Name string
	// Selection is what the handler is told of.
	Selection Selection
	// SlowAfter is how long a call of the handler may take before it is logged. Zero means five seconds.
	SlowAfter time.Duration
}

// Subscription is a registered handler.
type Subscription struct {
	stop         context.CancelFunc
	ended        <-chan struct{}
	synced, done chan struct{}
}

// Subscribe registers a handler until ctx ends or Stop is called, and logs to ctx's logger. It does
// not wait for the cache. An error is about the arguments: later failures are logged and retried.
func (s *Source[T]) Subscribe(ctx context.Context, config Config, handler Handler[T]) (*Subscription, error) {
	return s.subscribe(ctx, config, handler.callbacks())
}

// AddEventHandler is Subscribe for a handler written for an informer.
//
// As with an informer, a deletion that was missed arrives as cache.DeletedFinalStateUnknown.
// There is no periodic resync.
func (s *Source[T]) AddEventHandler(ctx context.Context, config Config, handler cache.ResourceEventHandler) (*Subscription, error) {
	if handler == nil {
		return nil, errors.New("AddEventHandler was given a nil handler")
	}
	return s.subscribe(ctx, config, adapt[T](handler))
}

func (s *Source[T]) subscribe(ctx context.Context, config Config, handler callbacks[T]) (*Subscription, error) {
	if config.SlowAfter < 0 {
		return nil, fmt.Errorf("SlowAfter must not be negative, but is %s", config.SlowAfter)
	}
	b, err := s.source.Bind(ctx)
	if err != nil {
		return nil, err
	}
	if _, _, err := reflector.Selection(config.Selection).Request(b.Resource); err != nil {
		return nil, err
	}
	logger := klog.FromContext(ctx).WithValues("resource", s.name.String(), "subscriber", config.Name)
	ctx, stop := context.WithCancel(klog.NewContext(ctx, logger))
	sub := &Subscription{stop: stop, ended: ctx.Done(), synced: make(chan struct{}), done: make(chan struct{})}
	r := &reflector.Reflector{
		Source: s.source, Selection: reflector.Selection(config.Selection),
		Store: &reporter[T]{handler: handler, guard: newGuard(logger, cmp.Or(config.SlowAfter, defaultSlowAfter)), synced: sub.synced},
	}
	go func() {
		defer close(sub.done)
		defer stop()
		r.Run(ctx)
	}()
	return sub, nil
}

// HasSynced reports whether the handler has been told of all that existed at the start. It is a
// cache.InformerSynced.
func (s *Subscription) HasSynced() bool { return isClosed(s.synced) }

// WaitForSync returns nil once HasSynced is true, or an error if ctx or the subscription ends first.
func (s *Subscription) WaitForSync(ctx context.Context) error {
	var err error
	select {
	case <-s.synced:
	case <-ctx.Done():
		err = context.Cause(ctx)
	case <-s.ended:
		err = errors.New("the subscription was stopped before it had synced")
	}
	if s.HasSynced() {
		return nil
	}
	return err
}

// Stop ends the subscription. It does not wait for a call under way, so a handler may use it.
func (s *Subscription) Stop() { s.stop() }

// Done is closed once the subscription has ended and its handler has returned for the last time.
func (s *Subscription) Done() <-chan struct{} { return s.done }

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
