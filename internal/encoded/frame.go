package encoded

import (
	"bytes"
	"context"
	"io"
	"iter"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/runtime"
)

const (
	// maxFrames bounds the frames of one object, as clients choose the encodings. Further ones are
	// made for each client.
	maxFrames = 16
	// maxSetWeight bounds a FrameSet, of which a client that stops reading holds the one that it is in,
	// and the last in its channel.
	maxSetWeight = 1 << 20
)

// WriteFrame writes an object's event, which render produces if no frame is at hand. deleted says
// that it is the event which removes the object. A frame goes out in a single Write, because framers
// and websockets make a message of each.
func (s *Store) WriteFrame(slot *Slot, id runtime.Identifier, deleted bool, render func(io.Writer) error, w io.Writer) (err error) {
	role := asFrame
	if deleted {
		role = asDeletedFrame
	}
	frame := s.load(slot.find(string(id), role))
	if frame != nil {
		s.config.FrameHits.Add(1)
	} else if frame, err = s.makeFrame(slot, newCached(string(id), role), render); err != nil {
		return err
	}
	_, err = w.Write(frame.data)
	return err
}

// makeFrame renders into memory, so that those who wait for the frame never wait for a socket.
func (s *Store) makeFrame(slot *Slot, c *cached, render func(io.Writer) error) (frame *chunk, err error) {
	if other := s.claim(slot, c, 0); other != nil {
		// If the other client fails, that may be of its own making.
		if frame, _ = s.await(context.Background(), other); frame != nil {
			s.config.FrameHits.Add(1)
			return frame, nil
		}
	}
	defer func() { s.complete(c, frame, nil) }()
	s.config.FrameMisses.Add(1)
	var buf bytes.Buffer
	if err := render(&buf); err != nil {
		return nil, err
	}
	return &chunk{data: buf.Bytes()}, nil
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
func (b *FrameSet) CacheEncode(member int, id runtime.Identifier, encode func(runtime.Object, io.Writer) error, w io.Writer) error {
	items := b.load(id, encode)
	if items == nil {
		// The failure may have been another member's.
		return encode(b.Objects[member].Object(), w)
	}
	r, buf := getReader(), getBuffer()
	defer putReader(r)
	defer putBuffer(buf)
	if err := r.read(items[member], buf); err != nil {
		return err
	}
	_, err := w.Write(buf.Bytes())
	return err
}

func (b *FrameSet) load(id runtime.Identifier, encode func(runtime.Object, io.Writer) error) []item {
	if loaded := b.loaded.Load(); loaded != nil && loaded.id == id {
		return loaded.items
	}
	loaded, encoded := &loadedFrames{id: id}, 0
	defer b.loaded.Store(loaded)
	j := job{store: b.store, role: asInitialFrame, parts: []part{{run: run{objects: b.Objects}}}}
	j.Format = Format{ID: string(id), Encode: EncodeEach(func(obj runtime.Object, w io.Writer) error {
		encoded++
		return encode(obj, w)
	})}
	// Another encoder waits for no client, so there is no need to give up on it.
	if j.loadItems(context.Background(), false) == nil {
		loaded.items = j.parts[0].items
		b.store.config.FrameHits.Add(float64(len(b.Objects) - encoded))
		b.store.config.FrameMisses.Add(float64(encoded))
	}
	return loaded.items
}
