package ready

import (
	"bytes"
	"fmt"
	"slices"
	"sync"

	"github.com/klauspost/compress/s2"

	"github.com/crowsnest/crowsnest/internal/gzipjoin"
)

// dictionarySlack is the spare capacity without which s2 copies a dictionary.
const dictionarySlack = 16

// reader reads items back. It is quickest if those of one pack come together, and in order.
type reader struct {
	// first and dict are those of pack.
	pack  *pack
	first []byte
	dict  *s2.Dict

	inflater gzipjoin.Inflater
}

var readers = sync.Pool{New: func() any { return new(reader) }}

func getReader() *reader { return readers.Get().(*reader) }

func putReader(r *reader) {
	r.pack = nil
	r.inflater.Forget()
	readers.Put(r)
}

// read adds the item to buf.
func (r *reader) read(it item, buf *bytes.Buffer) (err error) {
	buf.Grow(it.size())
	plain := buf.AvailableBuffer()[:it.size()]
	if block := it.pack.block; block != nil {
		err = r.inflater.ReadAt(block, plain, int(it.pack.spans[it.index].end)-it.size())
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
	if r.pack != it.pack {
		r.pack = nil
		r.first = slices.Grow(r.first[:0], item{pack: it.pack}.size()+dictionarySlack)
		if r.first, err = s2.Decode(r.first, it.pack.compressed(0)); err != nil {
			return nil, err
		}
		r.pack, r.dict = it.pack, dictionary(r.first)
	}
	decode := s2.Decode
	switch {
	case it.index == 0:
		return r.first, nil
	case r.dict != nil:
		decode = r.dict.Decode
	}
	return decode(room, it.pack.compressed(it.index))
}
