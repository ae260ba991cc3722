package testenv

import (
	"errors"
	"math/rand/v2"
	"net"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/crowsnest/crowsnest/internal/expect"
)

// ReserveAddress returns a loopback host:port that stays this test's own even while nothing
// listens on it, so that a server can stop and come back there.
//
// The port lies below the range that kernels give to outgoing connections, and a UDP socket
// of the same number, held until the test ends, keeps other test processes off it.
func ReserveAddress(t testing.TB) string {
	t.Helper()
	const first, count = 15000, 15000
	for range 100 {
		address := net.JoinHostPort("127.0.0.1", strconv.Itoa(first+rand.IntN(count)))
		claim, err := net.ListenPacket("udp", address)
		if err != nil {
			continue
		}
		probe, err := net.Listen("tcp", address)
		if err != nil {
			_ = claim.Close()
			continue
		}
		expect.NoError(t, probe.Close())
		t.Cleanup(func() { _ = claim.Close() })
		return address
	}
	t.Fatal("found no free loopback port")
	return ""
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
