package gzipjoin

import (
	"bytes"
	"compress/gzip"
	"io"
	"math/rand/v2"
	"strconv"
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestAnySequenceIsOneMember(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 0))
	var texts [][]byte
	for _, size := range []int{0, 1, 2, minDeflated - 1, minDeflated, 5000, 65535, 65536, 200_000} {
		var text []byte
		for len(text) < size {
			text = strconv.AppendInt(text, r.Int64N(1000), 36)
		}
		texts = append(texts, text[:size])
	}
	for length := range 12 {
		var member Member
		var wire, want bytes.Buffer
		for range length {
			text := texts[r.IntN(len(texts))]
			if want.Write(text); r.IntN(2) == 0 {
				member.Add(&wire, text)
			} else {
				member.AddPiece(&wire, Deflate(nil, text))
			}
		}
		if length > 0 {
			reader, err := gzip.NewReader(io.MultiReader(bytes.NewReader(wire.Bytes()), silence{t}))
			expect.NoError(t, err)
			_, err = io.CopyN(io.Discard, reader, int64(want.Len()))
			expect.NoError(t, err)
		}
		member.End(&wire)
		got, err := inflate(t, &wire)
		expect.NoError(t, err)
		expect.Equal(t, "the content is equal", bytes.Equal(got, want.Bytes()), true)
		expect.Equal(t, "bytes after the member", wire.Len(), 0)
	}
}

// silence is where the reader of an open stream would wait.
type silence struct{ t *testing.T }

func (s silence) Read([]byte) (int, error) {
	s.t.Error("the reader waits for more before it gives up what it has")
	return 0, io.EOF
}

func inflate(t *testing.T, wire io.Reader) ([]byte, error) {
	reader, err := gzip.NewReader(wire)
	expect.NoError(t, err)
	reader.Multistream(false)
	return io.ReadAll(reader)
}

func TestInflateNoticesDamage(t *testing.T) {
	p := Deflate([]byte(" "), []byte("a"), []byte("few"), []byte("words"))
	plain, err := p.Inflate()
	expect.NoError(t, err)
	expect.Equal(t, "content", string(plain), "a few words")
	p.deflated[len(p.deflated)/2] ^= 1
	if plain, err = p.Inflate(); err == nil {
		t.Errorf("a damaged piece gave %q", plain)
	}
}

func TestAnInflaterReadsAnyPartInAnyOrder(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 0))
	var text []byte
	for len(text) < 200_000 {
		text = strconv.AppendInt(text, r.Int64N(1000), 36)
	}
	texts := [][]byte{text, text[77:5000], text[:1]}
	pieces := []*Piece{Deflate(nil, texts[0]), Deflate(nil, texts[1]), Deflate(nil, texts[2])}
	var in Inflater
	for range 200 {
		i := r.IntN(len(texts))
		from := r.IntN(len(texts[i]))
		want := texts[i][from : len(texts[i])-r.IntN(2)*r.IntN(len(texts[i])-from)]
		got := make([]byte, len(want))
		expect.NoError(t, in.ReadAt(pieces[i], got, from))
		expect.Equal(t, "the part is equal", bytes.Equal(got, want), true)
	}
	if err := in.ReadAt(pieces[2], make([]byte, 2), 0); err == nil {
		t.Error("it read past the end")
	}
}
