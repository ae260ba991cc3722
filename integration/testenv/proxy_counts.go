package testenv

import (
	"context"

	"google.golang.org/grpc/stats"
)

// Counts is what a Proxy has seen. A scan is a Range or RangeStream call over a key range,
// as opposed to one key.
type Counts struct {
	Connections      int // open now
	Dials            int // connections so far
	Messages         int // all that clients have sent: calls, and requests on watch streams
	Statuses         int // Status calls
	Gets             int // Range calls for one key
	Txns             int // transactions, which is how stores write
	Scans            int // scans that return values
	StreamedScans    int // those of Scans that were RangeStream calls
	KeyScans         int // scans that return only keys or a count
	ActiveScans      int // those of Scans that are under way now
	PeakScans        int // the highest ActiveScans so far
	WatchStreams     int // open now
	WatchesCreated   int
	ProgressRequests int
	Oversized        int // responses refused for their size
}

// trafficCounter keeps the counts that do not depend on the method.
type trafficCounter struct{ proxy *Proxy }

func (c trafficCounter) HandleConn(_ context.Context, event stats.ConnStats) {
	c.proxy.locked(func() {
		switch counts := &c.proxy.counts; event.(type) {
		case *stats.ConnBegin:
			counts.Connections++
			counts.Dials++
		case *stats.ConnEnd:
			counts.Connections--
		}
	})
}

func (c trafficCounter) HandleRPC(_ context.Context, event stats.RPCStats) {
	if _, received := event.(*stats.InPayload); received {
		c.proxy.locked(func() { c.proxy.counts.Messages++ })
	}
}

func (trafficCounter) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (trafficCounter) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
