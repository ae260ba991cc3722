// Package gate lets a test hold up the goroutines that pass a point.
package gate

import (
	"context"
	"sync"
)

// Gate is open unless somebody holds it. Holds may overlap.
type Gate struct {
	mu     sync.Mutex // guards the fields below
	holds  int
	opened chan struct{} // nil while open
}

// Hold shuts the gate. Calling release more than once is harmless.
func (g *Gate) Hold() (release func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.holds++; g.holds == 1 {
		g.opened = make(chan struct{})
	}
	return sync.OnceFunc(func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		if g.holds--; g.holds == 0 {
			close(g.opened)
			g.opened = nil
		}
	})
}

// Pass waits until the gate is open. If ctx ends first, it returns its error.
func (g *Gate) Pass(ctx context.Context) error {
	g.mu.Lock()
	opened := g.opened
	g.mu.Unlock()
	if opened == nil {
		return nil
	}
	select {
	case <-opened:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
