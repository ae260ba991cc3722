package client

import (
	"bytes"
	"compress/gzip"
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/crowsnest/crowsnest/bench/internal/check"
)

func connect(t *testing.T, handler http.Handler) *Connection {
	server := httptest.NewUnstartedServer(handler)
	server.EnableHTTP2 = true
	server.StartTLS()
	t.Cleanup(server.Close)
	c := Server{URL: server.URL, Certificate: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})}.Connect()
	t.Cleanup(c.Close)
	return c
}

func deflate(text string) []byte {
	var b bytes.Buffer
	w := gzip.NewWriter(&b)
	_, _ = w.Write([]byte(text))
	_ = w.Close()
	return b.Bytes()
}

func TestReadFollowsPagesWithMetadataAtEitherEnd(t *testing.T) {
	stamps, padding := []check.Stamp{{Index: 1}, {Index: 2}, {Index: 3}}, strings.Repeat(" ", 5000)
	pages := map[string]string{
		"":  `"continue":"b"` + padding + stamps[0].String(),
		"b": stamps[1].String() + padding + `"continue":"c"`,
		"c": stamps[2].String() + `"continue":""`,
	}
	c := connect(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = w.Write([]byte(pages[r.FormValue("continue")])) }))
	got, err := c.Read(t.Context(), Request{Target: "/?limit=1"})
	if err != nil || got.SameVersions(check.TallyOf(stamps...)) != nil {
		t.Errorf("got %d objects and the error %v", got.Count, err)
	}
}

func TestReadRefusesBadResponses(t *testing.T) {
	text := check.Stamp{}.String() + strings.Repeat(" ", gzipAbove)
	whole := deflate(text)
	damaged := bytes.Clone(whole)
	damaged[len(damaged)-5]++
	for name, tc := range map[string]struct {
		request Request
		status  int
		gzipped bool
		body    []byte
		want    string
	}{
		"right":       {Request{Gzip: true}, 200, true, whole, ""},
		"refused":     {Request{}, 429, false, []byte("later"), "later"},
		"cut short":   {Request{Gzip: true}, 200, true, whole[:len(whole)-4], "ended early"},
		"wrong CRC":   {Request{Gzip: true}, 200, true, damaged, "checksum"},
		"no gzip":     {Request{Gzip: true}, 200, false, []byte(text), "got gzip: false"},
		"unasked":     {Request{}, 200, true, whole, "got gzip: true"},
		"no bookmark": {Request{Watch: true}, 200, false, []byte(text), "ended early"},
	} {
		c := connect(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			if tc.gzipped {
				w.Header().Set("Content-Encoding", "gzip")
			}
			w.WriteHeader(tc.status)
			_, _ = w.Write(tc.body)
		}))
		if _, err := c.Read(t.Context(), tc.request); (err == nil) != (tc.want == "") || err != nil && !strings.Contains(err.Error(), tc.want) {
			t.Errorf("%s: got the error %v, want %q", name, err, tc.want)
		}
	}
}
