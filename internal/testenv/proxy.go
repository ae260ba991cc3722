package testenv

import (
	"cmp"
	"context"
	"errors"
	"io"
	"math"
	"net"
	"sync"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/crowsnest/crowsnest/internal/expect"
)

// Proxy stands between a store and one etcd member. It passes everything on unchanged until
// told otherwise, and counts what it sees. It is safe for concurrent use.
type Proxy struct {
	address string
	backend *grpc.ClientConn

	scanGate, watchGate, newWatchGate gate

	mu             sync.Mutex // guards the rest
	counts         Counts
	watches        map[*watchStream]struct{}
	filter         WatchFilter
	maxMessageSize int
	noRangeStream  bool
	version        string
}

// Counts is what a Proxy has seen. A scan is a Range or RangeStream call over a key range,
// as opposed to one key.
type Counts struct {
	Connections      int // open now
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

// StartProxy starts a proxy for a member that does not use TLS.
func StartProxy(t testing.TB, member *Member) *Proxy {
	t.Helper()
	backend, err := grpc.NewClient("passthrough:///"+member.clientAddress, reconnectQuickly,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)))
	expect.NoError(t, err)
	p := &Proxy{address: ReserveAddress(t), backend: backend, watches: map[*watchStream]struct{}{}}
	listener := bind(t, func() (net.Listener, error) { return net.Listen("tcp", p.address) })
	server := grpc.NewServer(grpc.UnknownServiceHandler(p.serve), grpc.StatsHandler(connectionCounter{p}), grpc.WaitForHandlers(true))
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) })
	t.Cleanup(func() {
		server.Stop()
		serving.Wait()
		_ = backend.Close()
	})
	return p
}

// Endpoint returns the URL to use in place of the member's.
func (p *Proxy) Endpoint() string { return "http://" + p.address }

// Transport returns what a store needs to reach etcd through the proxy.
func (p *Proxy) Transport() storagebackend.TransportConfig { return TransportTo(p.Endpoint()) }

// Counts returns the counts so far.
func (p *Proxy) Counts() Counts {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.counts
}

// HoldScans makes scans that return values wait, counted as active, until release is called.
func (p *Proxy) HoldScans() (release func()) { return p.scanGate.hold() }

// CapMessageSize fails each call whose response exceeds a size, as gRPC's own limit does.
// Zero lifts the cap.
func (p *Proxy) CapMessageSize(bytes int) { p.locked(func() { p.maxMessageSize = bytes }) }

// DisableRangeStream answers RangeStream with Unimplemented, as etcd before 3.7 does.
func (p *Proxy) DisableRangeStream() { p.locked(func() { p.noRangeStream = true }) }

// ReportVersion makes Status calls give another version than etcd's own.
func (p *Proxy) ReportVersion(version string) { p.locked(func() { p.version = version }) }

func (p *Proxy) locked(f func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	f()
}

func (p *Proxy) serve(_ any, client grpc.ServerStream) error {
	method, _ := grpc.MethodFromServerStream(client)
	md, _ := metadata.FromIncomingContext(client.Context())
	ctx, cancel := context.WithCancel(metadata.NewOutgoingContext(client.Context(), md))
	defer cancel()

	switch method {
	case pb.Watch_Watch_FullMethodName:
		return p.serveWatch(ctx, client)
	case pb.KV_Range_FullMethodName, pb.KV_RangeStream_FullMethodName:
		return p.serveRange(ctx, method, client)
	case pb.Maintenance_Status_FullMethodName:
		return p.serveStatus(ctx, client)
	case pb.KV_Txn_FullMethodName:
		p.locked(func() { p.counts.Txns++ })
	}
	// Empty keeps the fields that it does not know, so it carries any message. Every other
	// call that a store makes has a single request.
	request := new(emptypb.Empty)
	if err := client.RecvMsg(request); err != nil {
		return err
	}
	return p.forward(ctx, method, request, client)
}

func (p *Proxy) serveStatus(ctx context.Context, client grpc.ServerStream) error {
	request := new(pb.StatusRequest)
	if err := client.RecvMsg(request); err != nil {
		return err
	}
	response, err := pb.NewMaintenanceClient(p.backend).Status(ctx, request)
	if err != nil {
		return err
	}
	p.locked(func() { response.Version = cmp.Or(p.version, response.Version) })
	return client.SendMsg(response)
}

func (p *Proxy) serveRange(ctx context.Context, method string, client grpc.ServerStream) error {
	request := new(pb.RangeRequest)
	if err := client.RecvMsg(request); err != nil {
		return err
	}
	streamed := method == pb.KV_RangeStream_FullMethodName
	var refused, scan bool
	p.locked(func() {
		switch c := &p.counts; {
		case streamed && p.noRangeStream:
			refused = true
		case len(request.RangeEnd) == 0:
			c.Gets++
		case request.KeysOnly || request.CountOnly:
			c.KeyScans++
		default:
			scan = true
			c.Scans++
			c.ActiveScans++
			c.PeakScans = max(c.PeakScans, c.ActiveScans)
			if streamed {
				c.StreamedScans++
			}
		}
	})
	if refused {
		return status.Error(codes.Unimplemented, "unknown method RangeStream for service etcdserverpb.KV")
	}
	if scan {
		defer p.locked(func() { p.counts.ActiveScans-- })
		if err := p.scanGate.pass(ctx); err != nil {
			return err
		}
	}
	return p.forward(ctx, method, request, client)
}

func (p *Proxy) forward(ctx context.Context, method string, request proto.Message, client grpc.ServerStream) error {
	etcd, err := p.backend.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, method)
	if err != nil {
		return err
	}
	if err := etcd.SendMsg(request); err != nil {
		return err
	}
	for {
		response := new(emptypb.Empty)
		if err := etcd.RecvMsg(response); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := p.send(client, response); err != nil {
			return err
		}
	}
}

func (p *Proxy) send(client grpc.ServerStream, response proto.Message) (err error) {
	size := proto.Size(response)
	p.locked(func() {
		if p.maxMessageSize > 0 && size > p.maxMessageSize {
			p.counts.Oversized++
			err = status.Errorf(codes.ResourceExhausted, "grpc: trying to send message larger than max (%d vs. %d)", size, p.maxMessageSize)
		}
	})
	if err != nil {
		return err
	}
	return client.SendMsg(response)
}

type connectionCounter struct{ proxy *Proxy }

func (c connectionCounter) HandleConn(_ context.Context, event stats.ConnStats) {
	switch event.(type) {
	case *stats.ConnBegin:
		c.proxy.locked(func() { c.proxy.counts.Connections++ })
	case *stats.ConnEnd:
		c.proxy.locked(func() { c.proxy.counts.Connections-- })
	}
}

func (connectionCounter) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context {
	return ctx
}
func (connectionCounter) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context { return ctx }
func (connectionCounter) HandleRPC(context.Context, stats.RPCStats)                       {}
