package cacher

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"
)

// StatusPath is where to mount StatusHandler. On the server's NonGoRestfulMux it lies behind the
// server's own authentication and authorization, as a non-resource URL.
const StatusPath = "/debug/crowsnest"

// StatusHandler serves Status as JSON. It serves text for a terminal to a request that has the query
// format=text, or names text/plain first in its Accept header. The text is a summary, the resources that are
// large or unwell, and the heaviest clients; with the query all=true it has the others too.
//
// The handler first has the store count the uncached resources, at most every five seconds, and waits a second
// for that at most. It does no authorization of its own; see StatusPath.
func (c *Cacher) StatusHandler() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		header := w.Header()
		if req.Method != http.MethodGet && req.Method != http.MethodHead {
			header.Set("Allow", "GET, HEAD")
			http.Error(w, "the status view is read-only", http.StatusMethodNotAllowed)
			return
		}
		all, err := wantsAll(req)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		c.countUncached(req.Context())
		header.Set("Cache-Control", "no-store")
		// Clients chose some of the text, so no browser may take it for a page.
		header.Set("X-Content-Type-Options", "nosniff")
		// A write fails only if the client has left.
		if wantsText(req) {
			header.Set("Content-Type", "text/plain; charset=utf-8")
			_, _ = w.Write(statusText(c.Status(), all, time.Now()))
			return
		}
		header.Set("Content-Type", "application/json")
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		_ = encoder.Encode(c.Status())
	})
}

// wantsAll takes the bare parameter for true.
func wantsAll(req *http.Request) (bool, error) {
	query := req.URL.Query()
	if !query.Has("all") {
		return false, nil
	}
	all, err := strconv.ParseBool(cmp.Or(query.Get("all"), "true"))
	if err != nil {
		return false, fmt.Errorf("the parameter all must be true or false, got %q", query.Get("all"))
	}
	return all, nil
}

func wantsText(req *http.Request) bool {
	if format := req.URL.Query().Get("format"); format != "" {
		return format == "text"
	}
	first, _, _ := strings.Cut(req.Header.Get("Accept"), ",")
	mediaType, _, _ := strings.Cut(first, ";")
	return strings.EqualFold(strings.TrimSpace(mediaType), "text/plain")
}
