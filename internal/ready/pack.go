package ready

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/klauspost/compress/s2"
)

const (
	// packLen bounds the objects of a pack, and with that the dead ones that a survivor holds on to.
	packLen = 32
	// packRatio is the least by which a pack must shrink to be kept.
	packRatio = 2
)

// pack is the bytes of a few objects in one form. The first is compressed by itself, and is the
// dictionary of the others, which as its neighbours tend to resemble it. It never changes.
type pack struct {
	data  []byte
	spans []span
}

// span says where an item ends in data, and how long it is when read back.
type span struct{ end, size uint32 }

func newPack(items [][]byte) *pack {
	scratch := getBuffer()
	defer putBuffer(scratch)
	p := &pack{spans: make([]span, len(items))}
	encode := s2.Encode //nolint:staticcheck // Its successor is one more module, and Kubernetes links this one already.
	for i, item := range items {
		if i == 1 {
			if dict := dictionary(items[0]); dict != nil {
				encode = dict.Encode //nolint:staticcheck // As above.
			}
		}
		bound := s2.MaxEncodedLen(len(item))
		scratch.Grow(bound)
		scratch.Write(encode(scratch.AvailableBuffer()[:bound], item))
		p.spans[i] = span{end: uint32(scratch.Len()), size: uint32(len(item))}
	}
	p.data = bytes.Clone(scratch.Bytes())
	return p
}

// dictionary returns nil for an item that is too short to make one.
func dictionary(item []byte) *s2.Dict {
	if len(item) < s2.MinDictSize {
		return nil
	}
	return s2.MakeDict(item[:min(len(item), s2.MaxDictSize)], nil)
}

func (p *pack) memory() int { return cap(p.data) + len(p.spans)*(8+refOverhead) }

// size is the length of all the items.
func (p *pack) size() (n int) {
	for _, s := range p.spans {
		n += int(s.size)
	}
	return n
}

func (p *pack) compressed(index int) []byte {
	if index == 0 {
		return p.data[:p.spans[0].end]
	}
	return p.data[p.spans[index-1].end:p.spans[index].end]
}

// item is the bytes of one object.
type item struct {
	pack  *pack
	index int
}

func (it item) size() int { return int(it.pack.spans[it.index].size) }

// reader reads items back, and remembers the last dictionary. The zero value is ready for use.
type reader struct {
	pack  *pack
	first []byte
	dict  *s2.Dict
}

// read adds the item to buf.
func (r *reader) read(it item, buf *bytes.Buffer) (err error) {
	if r.pack != it.pack {
		r.pack = nil
		r.first = slices.Grow(r.first[:0], item{pack: it.pack}.size()+dictionarySlack)
		if r.first, err = s2.Decode(r.first, it.pack.compressed(0)); err != nil {
			return fmt.Errorf("%w: %w", ErrMismatch, err)
		}
		r.pack, r.dict = it.pack, dictionary(r.first)
	}
	plain := r.first
	if it.index > 0 {
		decode := s2.Decode
		if r.dict != nil {
			decode = r.dict.Decode
		}
		buf.Grow(it.size())
		if plain, err = decode(buf.AvailableBuffer(), it.pack.compressed(it.index)); err != nil {
			return fmt.Errorf("%w: %w", ErrMismatch, err)
		}
	}
	buf.Write(plain)
	return nil
}

// dictionarySlack is the spare capacity without which s2 copies a dictionary.
const dictionarySlack = 16
