package suite

import (
	"fmt"

	"github.com/crowsnest/crowsnest/bench/internal/check"
	"github.com/crowsnest/crowsnest/bench/internal/client"
)

// Clients describes clients on real sockets. Each makes all the requests in turn, on a connection of its own.
type Clients struct {
	Count    int
	Server   client.Server
	Requests []client.Request
	// Want has a tally for each request.
	Want []check.Tally
}

// Read runs the clients at once, and fails unless each gets what it should.
func (o *Outside) Read(c Clients, _ *None) error {
	return parallel(c.Count, func(int) error {
		connection := c.Server.Connect()
		defer connection.Close()
		for i, request := range c.Requests {
			got, err := connection.Read(o.ctx, request)
			if err != nil {
				return err
			}
			if err := got.SameVersions(c.Want[i]); err != nil {
				return fmt.Errorf("GET %s as %s: %w", request.Target, request.Accept, err)
			}
		}
		return nil
	})
}
