package ready

import (
	"bytes"

	"github.com/klauspost/compress/s2"

	"github.com/crowsnest/crowsnest/internal/gzipjoin"
)

// packLen bounds the objects of a new pack, and with that the dead ones that a survivor holds on to.
const packLen = 32

// pack is the bytes of a few objects in one form. It never changes, and has one of two layouts:
//
//   - In data, the first item is compressed by itself, and is the dictionary of the others, which as
//     its neighbours tend to resemble it. Any one is read back in microseconds.
//   - In a block, the items and their separators are deflated together, which takes less memory. An
//     item is read back by inflating those before it.
type pack struct {
	data  []byte
	block *gzipjoin.Piece
	spans []span
}

// span says where an item ends in data or in the inflated block, and how long it is when read back.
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

// newBlock makes a pack in the second layout.
func newBlock(items [][]byte, separator string) *pack {
	p := &pack{spans: make([]span, len(items))}
	end := -len(separator)
	for i, item := range items {
		end += len(separator) + len(item)
		p.spans[i] = span{end: uint32(end), size: uint32(len(item))}
	}
	p.block = gzipjoin.Deflate([]byte(separator), items...)
	return p
}

// outreachesDeflate reports whether an item is too long for deflate to see its neighbour. A dictionary
// reaches further, so a pack of such items may be worth keeping when their block is not.
func outreachesDeflate(item []byte) bool { return len(item) > 30<<10 }

// dictionary returns nil for an item that is too short to make one.
func dictionary(item []byte) *s2.Dict {
	if len(item) < s2.MinDictSize {
		return nil
	}
	return s2.MakeDict(item[:min(len(item), s2.MaxDictSize)], nil)
}

func (p *pack) memory() int {
	n := cap(p.data) + len(p.spans)*(8+refOverhead)
	if p.block != nil {
		n += p.block.Memory()
	}
	return n
}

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
