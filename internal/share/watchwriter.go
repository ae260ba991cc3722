package share

import (
	"net/http"

	"github.com/crowsnest/crowsnest/internal/encoded"
	"github.com/crowsnest/crowsnest/internal/upstream"
)

// watchWriter is what the server writes a watch to. It passes everything on, unless it has taken over
// compression. Then the whole watch is one gzip member, since not every client reads on after the first.
//
// It belongs to the request's goroutine.
type watchWriter struct {
	http.ResponseWriter
	// gzip is set by storage, before anything is written.
	gzip bool
	// member is set from the header on, if there is to be one.
	member *encoded.Output
}

// Unwrap implements responsewriter.UserProvidedDecorator.
func (w *watchWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *watchWriter) WriteHeader(status int) {
	if w.gzip && status == http.StatusOK {
		upstream.AnnounceGzip(w.Header())
		w.member = encoded.NewOutput(w.ResponseWriter, true)
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *watchWriter) Write(p []byte) (int, error) {
	if w.member != nil {
		return w.member.Write(p)
	}
	return w.ResponseWriter.Write(p)
}

// Flush implements http.Flusher.
func (w *watchWriter) Flush() {
	if w.member != nil {
		_ = w.member.Flush() // the next Write fails too
	}
	_ = http.NewResponseController(w.ResponseWriter).Flush()
}

// output returns where a bundle is to write.
func (w *watchWriter) output() *encoded.Output {
	if w.member != nil {
		return w.member
	}
	return encoded.NewOutput(w.ResponseWriter, false)
}

// finish is called when the watch has ended.
func (w *watchWriter) finish() {
	if w.member != nil {
		_ = w.member.Close() // fails only if the client has left
	}
}
