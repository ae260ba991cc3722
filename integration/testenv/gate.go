package testenv

import (
	"context"
	"sync"

	"google.golang.org/grpc/status"
)

// gate is open unless somebody holds it. Holds may overlap.
type gate struct {
	mu     sync.Mutex
	holds  int
	opened chan struct{} // nil while open
}

// hold shuts the gate. Calling release more than once is harmless.
func (g *gate) hold() (release func()) {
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

func (g *gate) pass(ctx context.Context) error {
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
		return status.FromContextError(ctx.Err()).Err()
	}
}
