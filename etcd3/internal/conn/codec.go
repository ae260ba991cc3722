package conn

import (
	"bytes"
	"reflect"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
)

// Between these lengths a message is joined in one of our buffers. gRPC has pools of fixed sizes up to the first.
const minJoined, maxJoined = 1 << 20, 2 * PageBytes

// codec is gRPC's own, but for how it joins the frames of a large message. gRPC adds a buffer to its pool
// whenever the first that it finds is too short, and so a few scans leave tens of megabytes there.
type codec struct{ encoding.CodecV2 }

// codecOptions leaves alone a codec that the server has registered in the place of gRPC's, which may keep parts of its input.
func codecOptions(registered encoding.CodecV2) []grpc.CallOption {
	if t := reflect.TypeOf(registered); t == nil || t.Kind() != reflect.Pointer || t.Elem().PkgPath() != "google.golang.org/grpc/encoding/proto" {
		return nil
	}
	return []grpc.CallOption{grpc.ForceCodecV2(codec{registered})}
}

// Name is empty, so that the content type stays gRPC's default.
func (codec) Name() string { return "" }

var joined = sync.Pool{New: func() any { return new(bytes.Buffer) }}

func (c codec) Unmarshal(data mem.BufferSlice, message any) error {
	n := data.Len()
	if n <= minJoined {
		return c.CodecV2.Unmarshal(data, message)
	}
	buf := new(bytes.Buffer)
	if n <= maxJoined {
		buf = joined.Get().(*bytes.Buffer)
		defer joined.Put(buf)
	}
	buf.Grow(n)
	whole := buf.AvailableBuffer()[:n]
	data.CopyTo(whole)
	return c.CodecV2.Unmarshal(mem.BufferSlice{mem.SliceBuffer(whole)}, message)
}
