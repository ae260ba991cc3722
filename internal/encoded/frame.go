package encoded

import (
	"bytes"
	"context"
	"io"
	"iter"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/internal/gzipjoin"
)

const (
	// maxFrames bounds the frames of one object, plain or deflated, as clients choose the encodings. Further ones are
	// made for each client.
	maxFrames = 16
	// maxSetWeight bounds a FrameSet, of which a client that stops reading holds the one that it is in,
	// and the last in its channel.
	maxSetWeight = 1 << 20
)

// Event names the frame of one event.
type Event struct {
	Slot    *Slot
	Encoder runtime.Identifier
	// Deleted says that it is the event which removes the object.
	Deleted bool
}

// WriteFrame writes an event, which render produces if no frame is at hand. A frame goes out in a single
// Write, because framers and websockets make a message of each. relay is nil unless the watch is compressed.
func (s *Store) WriteFrame(e Event, render func(io.Writer) error, w io.Writer, relay *Relay) error {
	plain, deflated := asFrame, asDeflatedFrame
	if e.Deleted {
		plain, deflated = asDeletedFrame, asDeflatedDeletedFrame
	}
	count := s.config.FrameHits
	frame, err := s.frame(e, plain, func() (*chunk, error) {
		var buf bytes.Buffer
		count = s.config.FrameMisses
		err := render(&buf)
		return &chunk{data: buf.Bytes()}, err
	})
	if count.Add(1); err != nil {
		return err
	}
	if relay != nil {
		small, _ := s.frame(e, deflated, func() (*chunk, error) { return &chunk{block: gzipjoin.Deflate(nil, frame.data)}, nil })
		relay.passing.Store(&relayed{plain: frame.data, deflated: small.block})
		defer relay.passing.Store(nil)
	}
	_, err = w.Write(frame.data)
	return err
}

// frame finds a chunk or has it built. That happens in memory, so that those who wait for it never wait for a socket.
func (s *Store) frame(e Event, role role, build func() (*chunk, error)) (frame *chunk, err error) {
	if frame = s.load(e.Slot.find(string(e.Encoder), role)); frame != nil {
		return frame, nil
	}
	c := newCachedChunk(string(e.Encoder), role)
	if other := s.claim(e.Slot, c, 0); other != nil {
		// If the other client fails, that may be of its own making.
		if frame, _ = s.await(context.Background(), other); frame != nil {
			return frame, nil
		}
	}
	defer func() { s.complete(c, frame, nil) }()
	if frame, err = build(); err != nil {
		return nil, err
	}
	return frame, nil
}

func (slot *Slot) frames() (n int) {
	for r := slot.refs.Load(); r != nil; r = r.next {
		if r.role.isFrame() {
			n++
		}
	}
	return n
}

// FrameSet is a few neighbours, for a consumer that asks for their frames one at a time. The frames of a
// whole collection would outweigh its objects several times, so these are made together and compressed.
type FrameSet struct {
	store   *Store
	Objects []Object

	// loaded keeps the frames from one object to the next, even if the budget has no room for them.
	loaded atomic.Pointer[loadedFrames]
}

type loadedFrames struct {
	id    runtime.Identifier
	items []item // nil if any could not be encoded
}

// FrameSets yields consecutive sets of the objects.
func (s *Store) FrameSets(objects iter.Seq[Object]) iter.Seq[*FrameSet] {
	return func(yield func(*FrameSet) bool) {
		for members := range split(objects, weigh, maxSetWeight, chunkLen) {
			if !yield(&FrameSet{store: s, Objects: members}) {
				return
			}
		}
	}
}

// CacheEncode is that of a runtime.CacheableObject, for one member. By that contract, encode is the
// same function whenever id is, so it serves the other members too. w gets a single Write.
func (fs *FrameSet) CacheEncode(member int, id runtime.Identifier, encode func(runtime.Object, io.Writer) error, w io.Writer) error {
	items := fs.load(id, encode)
	if items == nil {
		// The failure may have been another member's.
		return encode(fs.Objects[member].Object(), w)
	}
	r, buf := getReader(), GetBuffer()
	defer putReader(r)
	defer PutBuffer(buf)
	if err := r.read(items[member], buf); err != nil {
		return err
	}
	_, err := w.Write(buf.Bytes())
	return err
}

func (fs *FrameSet) load(id runtime.Identifier, encode func(runtime.Object, io.Writer) error) []item {
	if loaded := fs.loaded.Load(); loaded != nil && loaded.id == id {
		return loaded.items
	}
	loaded, encoded := &loadedFrames{id: id}, 0
	defer fs.loaded.Store(loaded)
	j := job{store: fs.store, role: asInitialFrame, runs: []encodedRun{{run: run{objects: fs.Objects}}}}
	j.Format = Format{ID: string(id), Encode: EncodeEach(func(obj runtime.Object, w io.Writer) error {
		encoded++
		return encode(obj, w)
	})}
	// Another encoder waits for no client, so there is no need to give up on it.
	if j.loadItems(context.Background(), false) == nil {
		loaded.items = j.runs[0].items
		fs.store.config.FrameHits.Add(float64(len(fs.Objects) - encoded))
		fs.store.config.FrameMisses.Add(float64(encoded))
	}
	return loaded.items
}
