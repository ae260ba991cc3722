package suite

import (
	"compress/gzip"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"

	"github.com/crowsnest/crowsnest/bench/internal/check"
	"github.com/crowsnest/crowsnest/bench/internal/report"
)

func firstClient(format string) func(*trial) error { return first(warmth{watch: true, format: format}) }

func moreClients(format string) func(*trial) error {
	return func(t *trial) error {
		kind := warmth{watch: true, format: format}
		want, err := t.warmUp(kind)
		if err != nil {
			return err
		}
		cpu, err := t.cpuOfReadAll(kind, t.many(20), want)
		return errors.Join(err, t.record(cpu, t.addedHeap()))
	}
}

type (
	encoding    bool
	temperature bool
)

const (
	plain, gzipped encoding    = false, true
	cold, warm     temperature = false, true
)

// overTLS serves five watch-list clients that run in the driver. Their handshakes are part of the cost.
func overTLS(format string, e encoding, cache temperature) func(*trial) error {
	return func(t *trial) error {
		kind := warmth{watch: true, format: format}
		var handler http.Handler = t.server
		want, err := t.contents()
		switch {
		case err != nil:
		case t.Contender == report.Limit:
			if t.readyMade == nil {
				t.readyMade, err = t.capture("", format)
			}
			handler = t.readyMade
		case cache == warm:
			want, err = t.warmUp(kind)
		}
		if err != nil {
			return err
		}
		listener := httptest.NewUnstartedServer(handler)
		listener.EnableHTTP2 = true
		listener.StartTLS()
		defer listener.Close()
		defer listener.CloseClientConnections()

		var tallies []check.Tally
		c, err := t.measure("", func() error {
			return t.ask("WatchList", Clients{
				Count: 5, URL: listener.URL + t.collectionPath() + watchListQuery,
				Certificate: listener.Certificate().Raw, Format: format, Gzip: e == gzipped,
			}, &tallies)
		})
		t.touch(kind)
		for _, got := range tallies {
			err = errors.Join(err, got.SameVersions(want))
		}
		return errors.Join(err, t.record(c.cpu))
	}
}

// readyMade is a recorded watch-list response. It is sent as the watch handler would send it: a
// write for each frame, and compressed for each client anew.
type readyMade [][]byte

func (frames readyMade) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	var out io.Writer = w
	if request.Header.Get("Accept-Encoding") == "gzip" {
		w.Header().Set("Content-Encoding", "gzip")
		compressor, _ := gzip.NewWriterLevel(w, gzip.BestSpeed)
		defer func() { _ = compressor.Close() }()
		out = compressor
	}
	for _, frame := range frames {
		if _, err := out.Write(frame); err != nil {
			return
		}
	}
}
