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
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/gate"
)

// Proxy stands between a store and one etcd member. It passes everything on unchanged until
// told otherwise, and counts what it sees. It is safe for concurrent use.
type Proxy struct {
	t       testing.TB
	address string
	backend *grpc.ClientConn
	stop    func() // ends the server that listens now

	scanGate, watchGate, newWatchGate gate.Gate

	mu             sync.Mutex // guards the rest
	counts         Counts
	watches        map[*watchStream]struct{}
	filter         WatchFilter
	onRange        RangeInterceptor
	onWatch        WatchInterceptor
	statusDenied   bool
	maxMessageSize int
	noRangeStream  bool
	version        string
}

// RangeInterceptor sees a Range or RangeStream call before it goes to etcd, with sent at 0, and
// again before each response after the first, with the number sent so far. It may block until ctx
// ends. An error ends the call in place of what would have come next. Calls may overlap.
type RangeInterceptor func(ctx context.Context, request *pb.RangeRequest, sent int) error

// StartProxy starts a proxy for a member. It serves plain text, and shows a member that uses TLS
// the certificate of Etcd.Transport.
func StartProxy(t testing.TB, member *Member) *Proxy {
	t.Helper()
	security := insecure.NewCredentials()
	if certs := member.cluster.certs; certs != nil {
		security = credentials.NewTLS(certs.tlsConfig(t, certs.client))
	}
	backend, err := grpc.NewClient("passthrough:///"+member.clientAddress, reconnectQuickly,
		grpc.WithTransportCredentials(security),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)))
	expect.NoError(t, err)
	p := &Proxy{t: t, address: ReserveAddress(t), backend: backend, watches: map[*watchStream]struct{}{}}
	p.listen(0)
	t.Cleanup(func() {
		p.stop()
		_ = backend.Close()
	})
	return p
}

func (p *Proxy) listen(streamLimit uint32) {
	p.t.Helper()
	listener := bind(p.t, func() (net.Listener, error) { return net.Listen("tcp", p.address) })
	server := grpc.NewServer(grpc.UnknownServiceHandler(p.serve), grpc.StatsHandler(trafficCounter{p}),
		grpc.MaxConcurrentStreams(streamLimit), grpc.WaitForHandlers(true))
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) })
	p.stop = func() {
		server.Stop()
		serving.Wait()
	}
}

// LimitStreams restarts the proxy, which breaks its connections, and from then on allows n streams
// at once on each. Zero lifts the limit. It is for the test's goroutine only.
func (p *Proxy) LimitStreams(n uint32) {
	p.t.Helper()
	p.stop()
	p.listen(n)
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
func (p *Proxy) HoldScans() (release func()) { return p.scanGate.Hold() }

// CapMessageSize fails each call whose response exceeds a size, as gRPC's own limit does.
// Zero lifts the cap.
func (p *Proxy) CapMessageSize(bytes int) { p.locked(func() { p.maxMessageSize = bytes }) }

// DisableRangeStream answers RangeStream with Unimplemented, as etcd before 3.7 does.
func (p *Proxy) DisableRangeStream() { p.locked(func() { p.noRangeStream = true }) }

// ReportVersion makes Status calls give another version than etcd's own.
func (p *Proxy) ReportVersion(version string) { p.locked(func() { p.version = version }) }

// DenyStatus refuses Status calls, as etcd 3.6 does for a user who is not root.
func (p *Proxy) DenyStatus() { p.locked(func() { p.statusDenied = true }) }

// InterceptRanges applies an interceptor to the calls that start from now on. Nil removes it.
func (p *Proxy) InterceptRanges(f RangeInterceptor) { p.locked(func() { p.onRange = f }) }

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
	return p.forward(ctx, method, request, client, func(int) error { return nil })
}

func (p *Proxy) serveStatus(ctx context.Context, client grpc.ServerStream) error {
	request := new(pb.StatusRequest)
	if err := client.RecvMsg(request); err != nil {
		return err
	}
	var denied bool
	p.locked(func() {
		p.counts.Statuses++
		denied = p.statusDenied
	})
	if denied {
		return rpctypes.ErrGRPCPermissionDenied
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
	var intercept RangeInterceptor
	p.locked(func() {
		intercept = p.onRange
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
		if err := p.scanGate.Pass(ctx); err != nil {
			return err
		}
	}
	return p.forward(ctx, method, request, client, func(sent int) error {
		if intercept == nil {
			return nil
		}
		return intercept(ctx, request, sent)
	})
}

// forward calls proceed at the points that RangeInterceptor describes.
func (p *Proxy) forward(ctx context.Context, method string, request proto.Message, client grpc.ServerStream, proceed func(sent int) error) error {
	if err := proceed(0); err != nil {
		return err
	}
	etcd, err := p.backend.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, method)
	if err != nil {
		return err
	}
	if err := etcd.SendMsg(request); err != nil {
		return err
	}
	for sent := 0; ; sent++ {
		response := new(emptypb.Empty)
		if err := etcd.RecvMsg(response); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if sent > 0 {
			if err := proceed(sent); err != nil {
				return err
			}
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
