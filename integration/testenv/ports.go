package testenv

import (
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/crowsnest/crowsnest/integration/ports"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// ReserveAddress returns a loopback host:port that stays this test's own even while nothing
// listens on it, so that a server can stop and come back there.
func ReserveAddress(t testing.TB) string {
	t.Helper()
	reserved, err := ports.Reserve()
	expect.NoError(t, err)
	t.Cleanup(func() { _ = reserved.Close() })
	return reserved.Address.String()
}

// bind starts a server on reserved addresses. A closed listener can live on for a moment, in a
// child process that another test forked and that has not reached its exec yet.
func bind[T any](t testing.TB, start func() (T, error)) T {
	t.Helper()
	server, err := start()
	for deadline := time.Now().Add(10 * time.Second); errors.Is(err, syscall.EADDRINUSE) && time.Now().Before(deadline); {
		time.Sleep(20 * time.Millisecond)
		server, err = start()
	}
	expect.NoError(t, err)
	return server
}
