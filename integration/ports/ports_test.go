package ports

import (
	"errors"
	"net"
	"syscall"
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestAReservedPortIsOnlyForItsHolder(t *testing.T) {
	held, err := Reserve()
	expect.NoError(t, err)
	defer func() { expect.NoError(t, held.Close()) }()
	_, err = reserve(held.Address.Port)
	expect.Equal(t, "a second reservation is refused", errors.Is(err, syscall.EADDRINUSE), true)

	listener, err := net.ListenTCP("tcp", held.Address)
	expect.NoError(t, err)
	defer func() { expect.NoError(t, listener.Close()) }()
	_, err = Probe(held.Address.Port)
	expect.Equal(t, "a probe finds the listener", errors.Is(err, syscall.EADDRINUSE), true)
}
