// Package encoded is the one store of encoded bytes. It knows nothing of HTTP or of any encoding:
// whoever asks for bytes brings the encoder.
//
// Bytes are kept in chunks (chunk.go), each of a few objects in one format. There are three ways to ask:
//
//	Store.WriteFrame  one watch event, whose frame is a chunk of one, and another if it is deflated
//	FrameSet          the frames of some initial events, one at a time, from a compressed chunk
//	Sender            a whole list or watch-list, one Stage at a time
//
// A Sender first makes what a stage lacks, and then writes it. So nobody waits for another's socket,
// and a client that stops reading holds one stage. For a gzip client, each run (run.go) of neighbours
// becomes a block: a chunk that goes out as it is. Runs end at the same objects whoever asks, so a
// change spoils one block.
package encoded

import (
	"bytes"
	"io"
	"sync"

	"k8s.io/apimachinery/pkg/runtime"
)

// Object is one version of one object.
type Object interface {
	Key() string
	Revision() int64
	// Weight is roughly the bytes that the object takes, decoded or encoded.
	Weight() int
	// Object returns a decoded copy that the caller owns.
	Object() runtime.Object
	Slot() *Slot
}

// Format is one way to encode the objects of a resource.
type Format struct {
	// ID is equal for two formats only if they give every object the same bytes.
	ID string
	// Separator stands between two objects.
	Separator string
	Encode    Encoder
}

// Encoder returns the bytes of each object, which may be parts of scratch. It owns the objects,
// and is called concurrently.
type Encoder func(objects []runtime.Object, scratch *bytes.Buffer) ([][]byte, error)

// EncodeEach makes an Encoder of a function that encodes one object, and is called for one at a time.
func EncodeEach(encode func(runtime.Object, io.Writer) error) Encoder {
	var mu sync.Mutex // guards whatever buffers encode has
	return func(objects []runtime.Object, scratch *bytes.Buffer) ([][]byte, error) {
		mu.Lock()
		defer mu.Unlock()
		lengths := make([]int, len(objects))
		for i, obj := range objects {
			before := scratch.Len()
			if err := encode(obj, scratch); err != nil {
				return nil, err
			}
			lengths[i] = scratch.Len() - before
		}
		encoded := make([][]byte, len(objects))
		for i, n := range lengths {
			encoded[i] = scratch.Next(n)
		}
		return encoded, nil
	}
}
