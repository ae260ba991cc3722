package share

import (
	"net/http"
	"sync/atomic"

	"github.com/crowsnest/crowsnest/internal/encoded"
	"github.com/crowsnest/crowsnest/internal/upstream"
)

// watchWriter is what the server writes a watch to. It passes everything on, unless it has taken over
// compression. Then the whole watch is one gzip member, since not every client reads on after the first.
//
// It belongs to whichever goroutine the request's is waiting for, which reads only sent meanwhile.
type watchWriter struct {
	http.ResponseWriter
	// relay is set by storage, before anything is written, if the watch is to be compressed.
	relay *encoded.Relay
	// member is set from the header on, if there is to be one.
	member  *encoded.Output
	discard bool
	// status and sent are what the client has been given.
	status int
	sent   atomic.Int64
	// onResponse is set while a suspended watch is routed again.
	onResponse func()
}

// An HTTP/2 connection keeps a buffer as large as the largest write that it has had. That is worth it for a long
// response, but most watches are a kubelet's, whose initial events are all that is ever written at once.
const shortWatch, shortWrite = 128 << 10, 4 << 10

// wire is the way from a watchWriter to the client.
type wire watchWriter

func (w *wire) Write(p []byte) (written int, err error) {
	piece := len(p)
	if len(p) > 2*shortWrite && int(w.sent.Load())+len(p) < shortWatch {
		piece = shortWrite
	}
	for n := 0; err == nil && written < len(p); written += n {
		n, err = w.ResponseWriter.Write(p[written:min(written+piece, len(p))])
	}
	w.sent.Add(int64(written))
	return written, err
}

// Unwrap implements responsewriter.UserProvidedDecorator.
func (w *watchWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *watchWriter) WriteHeader(status int) {
	if w.onResponse != nil {
		w.onResponse()
	}
	if w.status >= http.StatusOK { // Each new handler of a suspended watch starts with this.
		return
	}
	// A handler of the server's own may have passed on a copy of the request, which still asks for gzip.
	if w.relay != nil && status == http.StatusOK && w.Header().Get("Content-Encoding") == "" {
		upstream.AnnounceGzip(w.Header())
		w.member = encoded.NewOutput((*wire)(w), true)
		w.member.Relay = w.relay
	}
	w.status = status
	w.ResponseWriter.WriteHeader(status)
}

func (w *watchWriter) Write(p []byte) (int, error) {
	switch {
	case w.discard:
		return len(p), nil
	case w.member != nil:
		return w.member.Write(p)
	}
	return (*wire)(w).Write(p)
}

// discarding drops what is written during f.
func (w *watchWriter) discarding(f func()) {
	w.discard = true
	f()
	w.discard = false
}

// rerouting keeps from the client whatever is answered during f, and tells onResponse of it.
func (w *watchWriter) rerouting(onResponse, f func()) {
	w.onResponse = onResponse
	w.discarding(f)
	w.onResponse = nil
}

// Flush implements http.Flusher.
func (w *watchWriter) Flush() {
	if w.member != nil {
		_ = w.member.Flush() // the next Write fails too
	}
	_ = http.NewResponseController(w.ResponseWriter).Flush()
}

// output returns where the initial events are written.
func (w *watchWriter) output() *encoded.Output {
	if w.member != nil {
		return w.member
	}
	return encoded.NewOutput((*wire)(w), false)
}

// finish is called when the watch has ended.
func (w *watchWriter) finish(aborted bool) {
	if w.member != nil && !aborted {
		_ = w.member.Close() // fails only if the client has left
	}
}
