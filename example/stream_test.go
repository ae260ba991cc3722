package example_test

import (
	"bufio"
	"encoding/json"
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/cacher/stream"
	"github.com/crowsnest/crowsnest/internal/expect"
)

const shipStream = stream.Path + "?resource=" + shipsPath

func TestStream(t *testing.T) {
	// Streams that were not long-running would use up this seat.
	s := start(t, parse(t, t.TempDir(), "--max-requests-inflight=1"))
	s.awaitDocked(t, "albatross", "True", "InHarbor")
	const bergen = "?fieldSelector=spec.harbor=bergen"
	streamed := request(t, s.ClientConfig(), http.MethodGet, shipStream+bergen, nil)
	watched := request(t, s.ClientConfig(), http.MethodGet, shipsPath+bergen+"&watch=true", nil)

	var fromStream, fromWatch struct{ Object json.RawMessage }
	expect.NoError(t, json.NewDecoder(watched.Body).Decode(&fromWatch))
	for lines := bufio.NewScanner(streamed.Body); fromStream.Object == nil && lines.Scan(); {
		if data, ok := strings.CutPrefix(lines.Text(), "data: "); ok {
			expect.NoError(t, json.Unmarshal([]byte(data), &fromStream))
		}
	}
	if string(fromStream.Object) != string(fromWatch.Object) {
		t.Errorf("the stream has\n%s\nand a watch has\n%s", fromStream.Object, fromWatch.Object)
	}

	// The administrator is exempt from the limit, but the page's user is not.
	cookie, anonymous := s.signIn(t), rest.AnonymousClientConfig(s.ClientConfig())
	for range 3 {
		if response := request(t, anonymous, http.MethodGet, shipStream, http.Header{"Cookie": {cookie}}); response.StatusCode != http.StatusOK {
			t.Fatalf("got %s", response.Status)
		}
	}

	s.stop()
	if _, err := io.Copy(io.Discard, streamed.Body); err != nil {
		t.Errorf("the stream was cut: %v", err)
	}
}

func TestTheLivePagesKeyOpensNothingElse(t *testing.T) {
	s := start(t, newOptions(t.TempDir()))
	anonymous := rest.AnonymousClientConfig(s.ClientConfig())
	cookie := s.signIn(t)
	name, key, _ := strings.Cut(cookie, "=")
	if strings.Contains(s.Welcome(), s.ClientConfig().BearerToken) {
		t.Error("the administrator's token is printed")
	}
	withCookie := http.Header{"Cookie": {cookie}}
	for _, test := range []struct {
		method, path string
		header       http.Header
		want         int
	}{
		{"GET", "/live/", nil, 200},
		{"GET", "/", nil, 200}, // the page, after a redirect
		{"GET", "/", http.Header{"Authorization": {"Bearer wrong"}}, 401},
		{"GET", "/live/session", nil, 401},
		{"GET", "/live/session", withCookie, 200},
		{"GET", shipStream, withCookie, 200},
		{"GET", cacher.StatusPath, withCookie, 200},
		{"GET", shipStream, nil, 401},
		{"GET", shipStream, http.Header{"Cookie": {name + "=wrong"}}, 401},
		{"GET", shipStream, http.Header{"Cookie": {cookie}, "Impersonate-User": {"admin"}}, 403},
		{"POST", "/live/session", nil, 401},
		{"POST", "/live/session", http.Header{"Authorization": {"Bearer wrong"}}, 401},
		{"GET", "/metrics", withCookie, 401},
		{"GET", shipsPath, withCookie, 401},
		{"GET", shipsPath, http.Header{"Authorization": {"Bearer " + key}}, 401},
		{"DELETE", "/apis/fleet.example.com/v1alpha1/harbors/bergen", withCookie, 401},
	} {
		response := request(t, anonymous, test.method, test.path, test.header)
		if response.StatusCode != test.want {
			t.Errorf("%s %s with %v: got %s, want %d", test.method, test.path, test.header, response.Status, test.want)
		}
		expect.NoError(t, response.Body.Close())
	}
	_, index := get(t, s.ClientConfig(), "/")
	expect.Contains(t, "what an API client gets at /", index, `"paths"`)
	// The stream's watches do not pass the filter of cacher.Install, which is in place all the same.
	if _, status := get(t, s.ClientConfig(), cacher.StatusPath); strings.Contains(status, "bypass") {
		t.Errorf("after a stream, the status is %s", status)
	}
	if policy := request(t, anonymous, "GET", "/live/", nil).Header.Get("Content-Security-Policy"); !strings.HasPrefix(policy, "default-src 'none'") {
		t.Errorf("the page's policy is %q", policy)
	}
}

// signIn does what the page does with the printed link, and returns the Cookie header.
func (s *instance) signIn(t *testing.T) string {
	t.Helper()
	link := regexp.MustCompile(`/live/#key=(\S+)`).FindStringSubmatch(s.Welcome())
	if link == nil {
		t.Fatalf("no link in:\n%s", s.Welcome())
	}
	response := request(t, rest.AnonymousClientConfig(s.ClientConfig()), http.MethodPost, "/live/session", http.Header{"Authorization": {"Bearer " + link[1]}})
	cookie, err := http.ParseSetCookie(response.Header.Get("Set-Cookie"))
	expect.NoError(t, err)
	if !cookie.HttpOnly || !cookie.Secure || cookie.SameSite != http.SameSiteStrictMode {
		t.Errorf("got the cookie %s", cookie)
	}
	return cookie.Name + "=" + cookie.Value
}

// request returns a response whose body stays open until the test ends.
func request(t *testing.T, config *rest.Config, method, path string, header http.Header) *http.Response {
	t.Helper()
	client, err := rest.HTTPClientFor(config)
	expect.NoError(t, err)
	req, err := http.NewRequestWithContext(bounded(t), method, config.Host+path, nil)
	expect.NoError(t, err)
	if header != nil {
		req.Header = header
	}
	response, err := client.Do(req)
	expect.NoError(t, err)
	t.Cleanup(func() { _ = response.Body.Close() })
	return response
}
