package conn

import (
	"context"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// lanes spreads one client's streams over as many connections as the stream limit calls for.
//
// Lane 0 is the client's own connection, and without a limit the only one. Streams take at most
// half of it, so that calls with a single answer never wait for a watch. Further lanes are dialled
// as needed and filled whole; gRPC hangs up those that stay empty.
//
// A lane has a connection to each member, but counts as one. So it still holds all its streams
// when a single member is left.
type lanes struct {
	limit *streamLimit
	// dial must not wait for the network.
	dial func() (*clientv3.Client, error)

	mu      sync.Mutex         // guards the fields below
	streams []int64            // open, by lane
	extra   []*clientv3.Client // of the lanes from 1 on
	closed  bool
}

func newLanes(limit *streamLimit, dial func() (*clientv3.Client, error)) *lanes {
	return &lanes{limit: limit, dial: dial, streams: []int64{0}}
}

// firstWithRoom returns len(streams) if every lane is full.
func firstWithRoom(streams []int64, limit int64) int {
	for lane, open := range streams {
		if open < limit/2 || lane > 0 && open < limit {
			return lane
		}
	}
	return len(streams)
}

// intercept is a grpc.StreamClientInterceptor that moves the stream to a lane with room.
func (l *lanes) intercept(ctx context.Context, desc *grpc.StreamDesc, own *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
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
func (l *lanes) take(own *grpc.ClientConn) (*grpc.ClientConn, func(), error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return nil, nil, status.Error(codes.Canceled, "the connection to etcd is closed")
	}
	lane := firstWithRoom(l.streams, l.limit.get())
	if lane == len(l.streams) {
		client, err := l.dial()
		if err != nil {
			return nil, nil, err
		}
		l.streams, l.extra = append(l.streams, 0), append(l.extra, client)
	}
	conn := own
	if lane > 0 {
		conn = l.extra[lane-1].ActiveConnection()
	}
	l.streams[lane]++
	return conn, sync.OnceFunc(func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.streams[lane]--
	}), nil
}

func (l *lanes) close() {
	l.mu.Lock()
	l.closed = true
	l.mu.Unlock()
	for _, client := range l.extra {
		_ = client.Close()
	}
}
