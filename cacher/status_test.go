package cacher

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestStatusIsJSONUnlessTextIsAskedFor(t *testing.T) {
	const json, text = "application/json", "text/plain; charset=utf-8"
	for _, c := range []struct{ query, accept, want string }{
		{"", "", json},
		{"", "*/*", json},
		{"", "application/json, text/plain, */*", json},
		{"", "text/html,*/*;q=0.8", json},
		{"format=json", "text/plain", json},
		{"", "text/plain", text},
		{"", "Text/Plain; charset=utf-8, */*", text},
		{"format=text", "application/json, */*", text},
	} {
		req, response := httptest.NewRequest(http.MethodGet, StatusPath+"?"+c.query, nil), httptest.NewRecorder()
		req.Header.Set("Accept", c.accept)
		cacherWith(t).StatusHandler().ServeHTTP(response, req)
		expect.Equal(t, fmt.Sprint(c), response.Header().Get("Content-Type"), c.want)
		expect.Contains(t, "the view without Install", response.Body.String(), "the server does not use cacher.Install")
	}
}
