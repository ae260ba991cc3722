package encoded

import (
	"bytes"
	"compress/gzip"
	"io"
	"strings"
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/gzipjoin"
)

type uncounted struct{}

func (uncounted) Add(float64) {}

// handler stands between a frame and an Output. It writes a length first, as protobuf's framer does.
type handler struct {
	out    *Output
	pieces map[*gzipjoin.Piece]int
	copies bool
}

func (h handler) Write(p []byte) (int, error) {
	if h.copies {
		p = bytes.ToUpper(p)
	}
	h.pieces[h.out.Relay.deflated(p)]++
	_, _ = h.out.Write([]byte("1:"))
	return h.out.Write(p)
}

func TestAnEventIsCompressedOnceForAllWatches(t *testing.T) {
	w, text := newWorld(roomy), strings.Repeat("an event ", 100)
	w.config.FrameHits, w.config.FrameMisses = uncounted{}, uncounted{}
	event, pieces := Event{Slot: new(Slot), Encoder: "json"}, map[*gzipjoin.Piece]int{}
	render := func(w io.Writer) error { _, err := io.WriteString(w, text); return err }
	for _, copies := range []bool{false, false, false, true} {
		var wire bytes.Buffer
		out, want := NewOutput(&wire, true), "1:"+text
		if out.Relay = new(Relay); copies {
			want = strings.ToUpper(want)
		}
		expect.NoError(t, w.WriteFrame(event, render, handler{out, pieces, copies}, out.Relay))
		expect.NoError(t, out.Close())
		body, err := gzip.NewReader(&wire)
		expect.NoError(t, err)
		got, err := io.ReadAll(body)
		expect.NoError(t, err)
		expect.Equal(t, "what the client reads", string(got), want)
	}
	expect.Equal(t, "frames that came without their piece", pieces[nil], 1)
	expect.Equal(t, "pieces, and none", len(pieces), 2)
}
