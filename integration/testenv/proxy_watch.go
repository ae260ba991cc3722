package testenv

import (
	"context"
	"strings"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// WatchFilter returns what the client gets in place of one of etcd's watch responses: nothing
// to drop it, or several to add to it or to let out one kept back earlier. key is the start of
// the range that the stream watches. Calls never overlap, and must not call the Proxy.
type WatchFilter func(key string, response *pb.WatchResponse) []*pb.WatchResponse

// WatchInterceptor sees the request that creates a watch before it goes to etcd. It may block
// until ctx, which is the stream's, ends. An error ends the stream. Calls may overlap.
type WatchInterceptor func(ctx context.Context, request *pb.WatchCreateRequest) error

// InterceptWatches applies an interceptor to the watches created from now on. Nil removes it.
func (p *Proxy) InterceptWatches(f WatchInterceptor) { p.locked(func() { p.onWatch = f }) }

// IsProgress reports whether a watch response is a progress notification.
func IsProgress(r *pb.WatchResponse) bool {
	return len(r.Events) == 0 && !r.Created && !r.Canceled && r.CompactRevision == 0
}

// DropProgress is a WatchFilter for an etcd that never answers progress requests.
func DropProgress(_ string, response *pb.WatchResponse) []*pb.WatchResponse {
	if IsProgress(response) {
		return nil
	}
	return []*pb.WatchResponse{response}
}

// FilterWatches applies a filter to all watch streams, open and future. Nil removes it.
func (p *Proxy) FilterWatches(filter WatchFilter) { p.locked(func() { p.filter = filter }) }

// HoldWatches delays all watch responses until release is called. None is lost.
func (p *Proxy) HoldWatches() (release func()) { return p.watchGate.Hold() }

// HoldNewWatches delays the watch streams opened from now on until release is called.
func (p *Proxy) HoldNewWatches() (release func()) { return p.newWatchGate.Hold() }

// CutWatches breaks the open watch streams, losing what is held, and returns how many there were.
func (p *Proxy) CutWatches() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	for stream := range p.watches {
		stream.end(status.Error(codes.Unavailable, "the proxy cut the stream"))
	}
	return len(p.watches)
}

// InjectWatch sends a response, past any filter or hold, on each open stream that watches a key
// with the given prefix, and returns how many got it.
func (p *Proxy) InjectWatch(prefix string, response *pb.WatchResponse) int {
	var streams []*watchStream
	p.locked(func() {
		for stream := range p.watches {
			if stream.key != "" && strings.HasPrefix(stream.key, prefix) {
				streams = append(streams, stream)
			}
		}
	})
	sent := 0
	for _, stream := range streams {
		if stream.send(p, response) == nil {
			sent++
		}
	}
	return sent
}

type watchStream struct {
	key string // guarded by Proxy.mu
	end context.CancelCauseFunc

	sending sync.Mutex
	client  grpc.ServerStream
}

func (s *watchStream) send(p *Proxy, response *pb.WatchResponse) error {
	s.sending.Lock()
	defer s.sending.Unlock()
	return p.send(s.client, response)
}

func (p *Proxy) serveWatch(ctx context.Context, client grpc.ServerStream) error {
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	etcd, err := pb.NewWatchClient(p.backend).Watch(ctx)
	if err != nil {
		return err
	}
	stream := &watchStream{end: end, client: client}
	p.locked(func() {
		p.watches[stream] = struct{}{}
		p.counts.WatchStreams++
	})
	defer p.locked(func() {
		delete(p.watches, stream)
		p.counts.WatchStreams--
	})

	if p.newWatchGate.Pass(ctx) != nil {
		return context.Cause(ctx)
	}
	// Returning from this handler fails the receive that this goroutine waits in.
	go p.relayWatchRequests(ctx, stream, etcd)
	err = p.relayWatchResponses(ctx, stream, etcd)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

func (p *Proxy) relayWatchRequests(ctx context.Context, stream *watchStream, etcd pb.Watch_WatchClient) {
	for {
		request := new(pb.WatchRequest)
		if stream.client.RecvMsg(request) != nil {
			return
		}
		create := request.GetCreateRequest()
		var intercept WatchInterceptor
		p.locked(func() {
			if create != nil {
				intercept = p.onWatch
				stream.key = string(create.Key)
				p.counts.WatchesCreated++
			} else if request.GetProgressRequest() != nil {
				p.counts.ProgressRequests++
			}
		})
		if intercept != nil {
			if err := intercept(ctx, create); err != nil {
				stream.end(err)
				return
			}
		}
		if etcd.Send(request) != nil {
			return
		}
	}
}

func (p *Proxy) relayWatchResponses(ctx context.Context, stream *watchStream, etcd pb.Watch_WatchClient) error {
	for {
		response, err := etcd.Recv()
		if err != nil {
			return err
		}
		if err := p.watchGate.Pass(ctx); err != nil {
			return err
		}
		responses := []*pb.WatchResponse{response}
		p.locked(func() {
			if p.filter != nil {
				responses = p.filter(stream.key, response)
			}
		})
		for _, response := range responses {
			if ctx.Err() != nil {
				return ctx.Err()
			}
			if err := stream.send(p, response); err != nil {
				return err
			}
		}
	}
}
