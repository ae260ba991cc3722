package conn

import (
	"context"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// streamRouter spreads streams over as many clients as the stream limit calls for.
//
// Client 0 is the one that makes the calls, and without a limit the only one. Streams take at most
// half of it, so that calls with a single answer never wait for a watch. Further clients are dialled
// as needed and filled whole; gRPC hangs up those that stay empty.
//
// A client has a connection to each member, but counts as one. So it still holds all its streams
// when a single member is left.
type streamRouter struct {
	limit *streamLimit
	// dial must not wait for the network.
	dial func() (*clientv3.Client, error)

	mu      sync.Mutex         // guards the fields below
	streams []int64            // open, by client
	extra   []*clientv3.Client // the clients from 1 on
	closed  bool
}

func newStreamRouter(limit *streamLimit, dial func() (*clientv3.Client, error)) *streamRouter {
	return &streamRouter{limit: limit, dial: dial, streams: []int64{0}}
}

// firstWithRoom returns len(streams) if every client is full.
func firstWithRoom(streams []int64, limit int64) int {
	for client, open := range streams {
		if open < limit/2 || client > 0 && open < limit {
			return client
		}
	}
	return len(streams)
}

// intercept is a grpc.StreamClientInterceptor that moves the stream to a client with room.
func (r *streamRouter) intercept(ctx context.Context, desc *grpc.StreamDesc, own *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	conn, release, err := r.take(own)
	if err != nil {
		return nil, err
	}
	stream, err := open(ctx, desc, conn, method, append([]grpc.CallOption{grpc.OnFinish(func(error) { release() })}, opts...)...)
	if err != nil {
		release()
	}
	return stream, err
}

// take returns a connection, and a function that gives the place back however often it is called.
func (r *streamRouter) take(own *grpc.ClientConn) (*grpc.ClientConn, func(), error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return nil, nil, status.Error(codes.Canceled, "the connection to etcd is closed")
	}
	client := firstWithRoom(r.streams, r.limit.get())
	if client == len(r.streams) {
		extra, err := r.dial()
		if err != nil {
			return nil, nil, err
		}
		r.streams, r.extra = append(r.streams, 0), append(r.extra, extra)
	}
	conn := own
	if client > 0 {
		conn = r.extra[client-1].ActiveConnection()
	}
	r.streams[client]++
	return conn, sync.OnceFunc(func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.streams[client]--
	}), nil
}

func (r *streamRouter) close() {
	r.mu.Lock()
	r.closed = true
	r.mu.Unlock()
	for _, extra := range r.extra {
		_ = extra.Close()
	}
}
