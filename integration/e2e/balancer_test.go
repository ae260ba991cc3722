//go:build e2e

package e2e

import (
	"context"
	"io"
	"net"
	"slices"
	"sync"
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
)

// balancer does a Service's job: each new connection goes to the next ready
// replica, and stays there even when that replica is taken out.
type balancer struct {
	listener net.Listener

	mu    sync.Mutex
	ready []string
	turn  int
}

func startBalancer(t *testing.T) *balancer {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	b := &balancer{listener: listener}
	var running sync.WaitGroup
	running.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			running.Go(func() { b.forward(t.Context(), client) })
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		running.Wait()
	})
	return b
}

func (b *balancer) port() int { return b.listener.Addr().(*net.TCPAddr).Port }

func (b *balancer) add(address string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.ready = append(b.ready, address)
}

func (b *balancer) remove(address string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.ready = slices.DeleteFunc(b.ready, func(a string) bool { return a == address })
}

func (b *balancer) pick() (address string, ok bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.ready) == 0 {
		return "", false
	}
	b.turn++
	return b.ready[b.turn%len(b.ready)], true
}

// forward copies both ways until the replica hangs up or ctx ends.
func (b *balancer) forward(ctx context.Context, client net.Conn) {
	defer func() { _ = client.Close() }()
	address, ok := b.pick()
	if !ok {
		return
	}
	replica, err := net.Dial("tcp", address)
	if err != nil {
		return
	}
	hangUp := func() { _, _ = client.Close(), replica.Close() }
	defer context.AfterFunc(ctx, hangUp)()
	var upstream sync.WaitGroup
	upstream.Go(func() {
		_, _ = io.Copy(replica, client)
		_ = replica.(*net.TCPConn).CloseWrite()
	})
	_, _ = io.Copy(client, replica)
	hangUp()
	upstream.Wait()
}
