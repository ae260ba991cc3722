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
func (l *streamRouter) intercept(ctx context.Context, desc *grpc.StreamDesc, own *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	conn, release, err := l.take(own)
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
func (l *streamRouter) take(own *grpc.ClientConn) (*grpc.ClientConn, func(), error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return nil, nil, status.Error(codes.Canceled, "the connection to etcd is closed")
	}
	client := firstWithRoom(l.streams, l.limit.get())
	if client == len(l.streams) {
		extra, err := l.dial()
		if err != nil {
			return nil, nil, err
		}
		l.streams, l.extra = append(l.streams, 0), append(l.extra, extra)
	}
	conn := own
	if client > 0 {
		conn = l.extra[client-1].ActiveConnection()
	}
	l.streams[client]++
	return conn, sync.OnceFunc(func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.streams[client]--
	}), nil
}

func (l *streamRouter) close() {
	l.mu.Lock()
	l.closed = true
	l.mu.Unlock()
	for _, extra := range l.extra {
		_ = extra.Close()
	}
}
