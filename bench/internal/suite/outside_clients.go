package suite

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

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
	// Insistent clients start over after any failure but a wrong answer.
	Insistent bool
}

// Read runs the clients at once, and fails unless each gets what it should.
func (o *Outside) Read(c Clients, _ *None) error {
	return parallel(c.Count, func(int) error {
		connection := c.Server.Connect()
		defer connection.Close()
		for i, request := range c.Requests {
			got, err := connection.Read(o.ctx, request)
			for deadline := time.Now().Add(2 * time.Minute); err != nil && c.Insistent && time.Now().Before(deadline) && o.ctx.Err() == nil; {
				time.Sleep(50 * time.Millisecond)
				got, err = connection.Read(o.ctx, request)
			}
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

// Followers describes watch-lists on real sockets, each on a connection of its own.
type Followers struct {
	Count   int
	Server  client.Server
	Request client.Request
	// Events is how many each is to get after its initial ones.
	Events int
}

type followers struct {
	leave   context.CancelFunc
	running sync.WaitGroup
	// Each sends one of these: the tally of its events, or why it has none.
	results chan followed
}

type followed struct {
	tally check.Tally
	err   error
}

// Follow returns once all have had their initial events. The contender must call Leave.
func (o *Outside) Follow(f Followers, _ *None) error {
	ctx, leave := context.WithCancel(o.ctx)
	crowd := &followers{leave: leave, results: make(chan followed, f.Count)}
	o.mu.Lock()
	o.crowd = crowd
	o.mu.Unlock()
	// Stock keeps each watch-list waiting for 100 ms, so they open many at a time.
	const atOnce = 50
	var opening sync.WaitGroup
	for i := range f.Count {
		if i%atOnce == 0 {
			opening.Wait()
		}
		opening.Add(1)
		crowd.running.Go(func() {
			connection := f.Server.Connect()
			defer connection.Close()
			var report sync.Once
			markSynced := sync.OnceFunc(opening.Done)
			err := connection.Follow(ctx, f.Request, func(since check.Tally) {
				if markSynced(); since.Count >= f.Events {
					report.Do(func() { crowd.results <- followed{tally: since} })
				}
			})
			report.Do(func() { crowd.results <- followed{err: err} })
			markSynced()
		})
	}
	opening.Wait()
	return nil
}

func (o *Outside) followers() *followers {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.crowd
}

// Deliver makes the writes, and fails unless each follower gets them in order.
func (o *Outside) Deliver(w Writes, _ *None) error {
	var stamps []check.Stamp
	err, results := o.Write(w, &stamps), o.followers().results
	overdue := time.After(time.Minute)
	for i := 0; err == nil && i < cap(results); i++ {
		select {
		case got := <-results:
			err = errors.Join(got.err, got.tally.SameOrder(check.TallyOf(stamps...)))
		case <-overdue:
			err = fmt.Errorf("only %d of %d watches got every event", i, cap(results))
		}
	}
	return err
}

// Leave ends the watches.
func (o *Outside) Leave(_ None, _ *None) error {
	crowd := o.followers()
	crowd.leave()
	crowd.running.Wait()
	return nil
}
