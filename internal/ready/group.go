package ready

import (
	"bytes"
	"context"
	"io"
	"iter"
	"sync"
	"sync/atomic"
	"unique"

	"k8s.io/apimachinery/pkg/runtime"
)

// groupWeight bounds a group, and so what a client holds that stops reading in the middle of one.
const groupWeight = 1 << 20

// Group is a few neighbours, for a consumer that asks for their bytes one at a time and in a form
// that only it knows. Asking for one encodes all. Their packs are evicted when idle.
type Group struct {
	objects []Object
	meter   GroupMeter
	// loaded keeps the items from one object to the next, even if the budget has no room for them.
	loaded atomic.Pointer[loadedGroup]
}

type loadedGroup struct {
	id    runtime.Identifier
	items []item // nil if any could not be encoded
}

// GroupMeter follows the work of groups. It is called concurrently.
type GroupMeter interface {
	// Looked counts the objects of a group that had bytes, and those that had to be encoded.
	Looked(found, encoded int)
}

// Groups yields consecutive groups of the objects.
func Groups(objects iter.Seq[Object], meter GroupMeter) iter.Seq[*Group] {
	return func(yield func(*Group) bool) {
		for members := range groups(objects, weigh, groupWeight, packLen) {
			if !yield(&Group{objects: members, meter: meter}) {
				return
			}
		}
	}
}

// Objects returns the members, which must not be changed.
func (g *Group) Objects() []Object { return g.objects }

// lone is what it takes to read one item. The next is mostly from the same pack.
type lone struct {
	reader reader
	buf    bytes.Buffer
}

var lones = sync.Pool{New: func() any { return new(lone) }}

// CacheEncode is that of a runtime.CacheableObject, for one member. By that contract, encode is the
// same function whenever id is, so it serves the other members too. w gets a single Write.
func (g *Group) CacheEncode(member int, id runtime.Identifier, encode func(runtime.Object, io.Writer) error, w io.Writer) error {
	loaded := g.loaded.Load()
	if loaded == nil || loaded.id != id {
		loaded = &loadedGroup{id: id, items: g.load(id, encode)}
		g.loaded.Store(loaded)
	}
	if loaded.items == nil {
		// The failure may have been another member's.
		return encode(g.objects[member].Decode(), w)
	}
	l := lones.Get().(*lone)
	defer lones.Put(l)
	l.buf.Reset()
	if err := l.reader.read(loaded.items[member], &l.buf); err != nil {
		return err
	}
	_, err := w.Write(l.buf.Bytes())
	return err
}

func (g *Group) load(id runtime.Identifier, encode func(runtime.Object, io.Writer) error) []item {
	encoded := 0
	encodeEach := EncodeEach(func(obj runtime.Object, w io.Writer) error {
		encoded++
		return encode(obj, w)
	})
	s := Sender{form: Form{Encode: encodeEach}, label: label{form: unique.Make(string(id)), casual: true}, meter: unmetered{}}
	parts := []part{{run: run{objects: g.objects}}}
	// A rival waits for no client, so there is no need to give up on it.
	if s.loadItems(context.Background(), parts, false) != nil {
		return nil
	}
	g.meter.Looked(len(g.objects)-encoded, encoded)
	return parts[0].items
}

type unmetered struct{}

func (unmetered) Encoded(int)      {}
func (unmetered) Sending(int) bool { return false }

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
