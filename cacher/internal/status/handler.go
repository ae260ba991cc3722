package status

import (
	"encoding/json"
	"net/http"
	"strings"
)

// Handler serves what current returns, as JSON or as tables for a terminal.
func Handler(current func() Status) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		header := w.Header()
		if req.Method != http.MethodGet && req.Method != http.MethodHead {
			header.Set("Allow", "GET, HEAD")
			http.Error(w, "the status view is read-only", http.StatusMethodNotAllowed)
			return
		}
		header.Set("Cache-Control", "no-store")
		// Clients chose some of the text, so no browser may take it for a page.
		header.Set("X-Content-Type-Options", "nosniff")
		// A write fails only if the client has left.
		if wantsText(req) {
			header.Set("Content-Type", "text/plain; charset=utf-8")
			_, _ = w.Write(statusText(current()))
			return
		}
		header.Set("Content-Type", "application/json")
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		_ = encoder.Encode(current())
	})
}

func wantsText(req *http.Request) bool {
	if format := req.URL.Query().Get("format"); format != "" {
		return format == "text"
	}
	first, _, _ := strings.Cut(req.Header.Get("Accept"), ",")
	mediaType, _, _ := strings.Cut(first, ";")
	return strings.EqualFold(strings.TrimSpace(mediaType), "text/plain")
}
