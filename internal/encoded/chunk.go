package encoded

import (
	"bytes"
	"fmt"
	"slices"
	"sync"

	"github.com/klauspost/compress/s2"

	"github.com/crowsnest/crowsnest/internal/gzipjoin"
)

// chunkLen bounds the objects of a new chunk, and with that the dead ones that a survivor holds on to.
const chunkLen = 32

// chunk is the bytes of a few objects in one format. It never changes, and has one of three layouts:
//
//   - A frame is the plain bytes of one object in data, or the deflated ones in a block, and has no spans.
//   - In data, the first item is compressed by itself, and is the dictionary of the others, which as
//     its neighbours tend to resemble it. Any one is read back in microseconds.
//   - In a block, the items and their separators are deflated together, which takes less memory. An
//     item is read back by inflating those before it.
type chunk struct {
	data  []byte
	block *gzipjoin.Piece
	spans []span
}

// span says where an item ends in data or in the inflated block, and how long it is when read back.
type span struct{ end, size uint32 }

func newChunk(items [][]byte) *chunk {
	scratch := GetBuffer()
	defer PutBuffer(scratch)
	c := &chunk{spans: make([]span, len(items))}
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
		c.spans[i] = span{end: uint32(scratch.Len()), size: uint32(len(item))}
	}
	c.data = bytes.Clone(scratch.Bytes())
	return c
}

// newBlock makes a chunk in the last layout.
func newBlock(items [][]byte, separator string) *chunk {
	c := &chunk{spans: make([]span, len(items))}
	end := -len(separator)
	for i, item := range items {
		end += len(separator) + len(item)
		c.spans[i] = span{end: uint32(end), size: uint32(len(item))}
	}
	c.block = gzipjoin.Deflate([]byte(separator), items...)
	return c
}

// exceedsDeflateWindow reports whether an item is too long for deflate to see its neighbour. A dictionary
// reaches further, so a chunk of such items may be worth keeping when their block is not.
func exceedsDeflateWindow(item []byte) bool { return len(item) > 30<<10 }

// dictionary returns nil for an item that is too short to make one.
func dictionary(item []byte) *s2.Dict {
	if len(item) < s2.MinDictSize {
		return nil
	}
	return s2.MakeDict(item[:min(len(item), s2.MaxDictSize)], nil)
}

func (c *chunk) memory() int {
	n := cap(c.data) + 8*len(c.spans)
	if c.block != nil {
		n += c.block.Memory()
	}
	return n
}

// size is the length of all the items.
func (c *chunk) size() (n int) {
	for _, s := range c.spans {
		n += int(s.size)
	}
	return n
}

func (c *chunk) compressed(index int) []byte {
	if index == 0 {
		return c.data[:c.spans[0].end]
	}
	return c.data[c.spans[index-1].end:c.spans[index].end]
}

// item is the bytes of one object.
type item struct {
	chunk *chunk
	index int
}

func (it item) size() int { return int(it.chunk.spans[it.index].size) }

// dictionarySlack is the spare capacity without which s2 copies a dictionary.
const dictionarySlack = 16

// reader reads items back. It is quickest if those of one chunk come together, and in order.
type reader struct {
	// first and dict are those of chunk.
	chunk *chunk
	first []byte
	dict  *s2.Dict

	inflater gzipjoin.Inflater
}

var readers = sync.Pool{New: func() any { return new(reader) }}

func getReader() *reader { return readers.Get().(*reader) }

// putReader leaves the reader its dictionary, as the next item is mostly from the same chunk.
func putReader(r *reader) {
	r.inflater.Forget()
	readers.Put(r)
}

// read adds the item to buf.
func (r *reader) read(it item, buf *bytes.Buffer) (err error) {
	buf.Grow(it.size())
	plain := buf.AvailableBuffer()[:it.size()]
	if block := it.chunk.block; block != nil {
		err = r.inflater.ReadAt(block, plain, int(it.chunk.spans[it.index].end)-it.size())
	} else {
		plain, err = r.decode(it, plain)
	}
	if err != nil {
		return fmt.Errorf("%w: %w", ErrMismatch, err)
	}
	buf.Write(plain)
	return nil
}

func (r *reader) decode(it item, room []byte) (_ []byte, err error) {
	if r.chunk != it.chunk {
		r.chunk = nil
		r.first = slices.Grow(r.first[:0], item{chunk: it.chunk}.size()+dictionarySlack)
		if r.first, err = s2.Decode(r.first, it.chunk.compressed(0)); err != nil {
			return nil, err
		}
		r.chunk, r.dict = it.chunk, dictionary(r.first)
	}
	decode := s2.Decode
	switch {
	case it.index == 0:
		return r.first, nil
	case r.dict != nil:
		decode = r.dict.Decode
	}
	return decode(room, it.chunk.compressed(it.index))
}

// readAll returns the items as parts of buf, which must be empty.
func readAll(items []item, buf *bytes.Buffer) ([][]byte, error) {
	r := getReader()
	defer putReader(r)
	for _, it := range items {
		if err := r.read(it, buf); err != nil {
			return nil, err
		}
	}
	texts := make([][]byte, len(items))
	for i, it := range items {
		texts[i] = buf.Next(it.size())
	}
	return texts, nil
}
