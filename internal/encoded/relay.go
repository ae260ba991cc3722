package encoded

import (
	"sync/atomic"

	"github.com/crowsnest/crowsnest/internal/gzipjoin"
)

// Relay takes the deflated bytes of a frame past the server's handler, which knows only the plain ones, to
// the Output that compresses the watch. The zero value is ready for use.
type Relay struct{ passing atomic.Pointer[relayed] }

type relayed struct {
	plain    []byte
	deflated *gzipjoin.Piece
}

// deflated returns nil unless p is the very frame that is being written. A nil Relay has none.
func (r *Relay) deflated(p []byte) *gzipjoin.Piece {
	if r == nil {
		return nil
	}
	if f := r.passing.Load(); f != nil && len(p) > 0 && len(p) == len(f.plain) && &p[0] == &f.plain[0] {
		return f.deflated
	}
	return nil
}
