// Package ports finds loopback ports for servers that open their own listeners.
package ports

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net"
)

// A Reservation holds an address, even while nothing listens on it, until it is closed.
type Reservation struct {
	Address *net.TCPAddr
	io.Closer
}

// Reserve picks a free port below the range that kernels give to outgoing connections and to listeners
// on port 0. A UDP socket of the same number keeps other callers off it, in any process.
func Reserve() (_ *Reservation, err error) {
	const first, count = 15000, 15000
	for range 100 {
		var r *Reservation
		if r, err = reserve(first + rand.IntN(count)); err == nil {
			return r, nil
		}
	}
	return nil, fmt.Errorf("found no free loopback port: %w", err)
}

func reserve(port int) (*Reservation, error) {
	claim, err := net.ListenUDP("udp", &net.UDPAddr{IP: loopback, Port: port})
	if err != nil {
		return nil, err
	}
	address, err := Probe(port)
	if err != nil {
		_ = claim.Close()
		return nil, err
	}
	return &Reservation{address, claim}, nil
}

var loopback = net.IPv4(127, 0, 0, 1)

// Probe returns the loopback address with the port, if a server could listen there now.
func Probe(port int) (*net.TCPAddr, error) {
	address := &net.TCPAddr{IP: loopback, Port: port}
	listener, err := net.ListenTCP("tcp", address)
	if err != nil {
		return nil, err
	}
	return address, listener.Close()
}
