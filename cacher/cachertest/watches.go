package cachertest

import (
	"context"
	"errors"
	"slices"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/crowsnest/crowsnest/internal/gate"
)

// watches stands between etcd and its watch streams. A cache has a stream of its own with one watch, which
// is known here by the prefix of its keys. The zero value passes everything on.
type watches struct {
	mu      sync.Mutex // guards the fields below
	gates   map[string]*gate.Gate
	streams []*watchStream // those that have their watch
}

// hold delays the events and progress of the keys' watches, open and future. None is lost.
func (w *watches) hold(keys string) (release func()) { return w.gateOf(keys).Hold() }

func (w *watches) gateOf(keys string) *gate.Gate {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.gates == nil {
		w.gates = map[string]*gate.Gate{}
	}
	if w.gates[keys] == nil {
		w.gates[keys] = &gate.Gate{}
	}
	return w.gates[keys]
}

// expire ends the stores' open watches as etcd ends one that a compaction has overtaken. What is held is lost.
func (w *watches) expire(stores []*store, revision int64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, stream := range w.streams {
		if slices.ContainsFunc(stores, func(s *store) bool { return s.keys == stream.keys }) {
			stream.end(expiry{revision})
		}
	}
}

// expiry is the cause with which expire ends a stream.
type expiry struct{ revision int64 }

func (expiry) Error() string { return "the watch has expired" }

// intercept is a grpc.StreamServerInterceptor.
func (w *watches) intercept(server any, client grpc.ServerStream, info *grpc.StreamServerInfo, serve grpc.StreamHandler) error {
	if info.FullMethod != pb.Watch_Watch_FullMethodName {
		return serve(server, client)
	}
	first := new(pb.WatchRequest)
	if err := client.RecvMsg(first); err != nil {
		return err
	}
	stream := &watchStream{ServerStream: client, first: first, keys: string(first.GetCreateRequest().GetKey())}
	stream.gate = w.gateOf(stream.keys)
	stream.ctx, stream.end = context.WithCancelCause(client.Context())
	defer stream.end(nil)
	defer w.add(stream)()

	err := serve(server, stream)
	// etcd's handler has stopped sending by now.
	if cause, expired := errors.AsType[expiry](context.Cause(stream.ctx)); expired {
		return client.SendMsg(&pb.WatchResponse{Header: &pb.ResponseHeader{Revision: cause.revision}, Canceled: true, CompactRevision: cause.revision})
	}
	return err
}

func (w *watches) add(stream *watchStream) (remove func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.streams = append(w.streams, stream)
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.streams = slices.DeleteFunc(w.streams, func(other *watchStream) bool { return other == stream })
	}
}

// watchStream is a client's stream as etcd's handler sees it.
type watchStream struct {
	grpc.ServerStream
	ctx  context.Context
	end  context.CancelCauseFunc
	keys string
	gate *gate.Gate
	// first is the request that named the keys, until the handler has received it.
	first *pb.WatchRequest
}

func (s *watchStream) Context() context.Context { return s.ctx }

func (s *watchStream) RecvMsg(request any) error {
	if s.first == nil {
		return s.ServerStream.RecvMsg(request)
	}
	request.(*pb.WatchRequest).RequestUnion, s.first = s.first.RequestUnion, nil
	return nil
}

// SendMsg never holds the confirmation of a watch, so that a cache can be filled while its resource lags.
func (s *watchStream) SendMsg(response any) error {
	if !response.(*pb.WatchResponse).Created {
		if err := s.gate.Pass(s.ctx); err != nil {
			return err
		}
	}
	return s.ServerStream.SendMsg(response)
}
