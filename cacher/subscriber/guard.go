package subscriber

import (
	"context"
	"fmt"
	"runtime/debug"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/cacher/internal/reflector"
)

// guard calls a handler, and logs if that panics or is slow.
type guard struct {
	logger    klog.Logger
	slowAfter time.Duration
	// watchdog fires during the call, so that a handler that never returns is reported too.
	watchdog *time.Timer
	current  atomic.Pointer[call]

	panics            int
	slowLog, panicLog rate.Sometimes
}

type call struct{ function, object string }

func newGuard(logger klog.Logger, slowAfter time.Duration) *guard {
	g := &guard{logger: logger, slowAfter: slowAfter}
	g.slowLog.Interval, g.panicLog.Interval = reflector.LogInterval, reflector.LogInterval
	return g
}

// run calls f, unless the subscription has ended.
func (g *guard) run(ctx context.Context, c call, f func()) {
	if ctx.Err() != nil {
		return
	}
	g.current.Store(&c)
	if g.watchdog == nil {
		g.watchdog = time.AfterFunc(g.slowAfter, g.reportSlow)
	} else {
		g.watchdog.Reset(g.slowAfter)
	}
	defer func() {
		g.watchdog.Stop()
		if cause := recover(); cause != nil {
			g.panics++
			g.panicLog.Do(func() {
				g.logger.Error(fmt.Errorf("%v", cause), "A subscriber's handler panicked; it goes on with the next event",
					"function", c.function, "object", c.object, "panics", g.panics, "stack", string(debug.Stack()))
			})
		}
	}()
	f()
}

func (g *guard) reportSlow() {
	c := g.current.Load()
	g.slowLog.Do(func() {
		g.logger.Info("A subscriber's handler is slow; its later events are waiting",
			"function", c.function, "object", c.object, "longerThan", g.slowAfter)
	})
}
