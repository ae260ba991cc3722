package dropin

import (
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	"k8s.io/apiserver/pkg/apis/example"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

// namedInQuery takes the word of each request for who sends it.
func namedInQuery(s *podSetup) {
	s.config.Authentication.Authenticator = authenticator.RequestFunc(func(req *http.Request) (*authenticator.Response, bool, error) {
		return &authenticator.Response{User: &user.DefaultInfo{Name: req.URL.Query().Get("as")}}, true, nil
	})
}

// listAs returns a response about all Pods, whose body stays open until ctx or the test ends.
func (s *server) listAs(ctx context.Context, t *testing.T, name, agent, query string) *http.Response {
	t.Helper()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, s.config.Host+allPods+"?as="+url.QueryEscape(name)+query, nil)
	expect.NoError(t, err)
	req.Header = http.Header{"User-Agent": {agent}, "Accept-Encoding": {"identity"}}
	response, err := s.client.Do(req)
	expect.NoError(t, err)
	t.Cleanup(func() { _ = response.Body.Close() })
	return response
}

func (s *server) status(t *testing.T) cacher.Status {
	t.Helper()
	return decode[cacher.Status](t, s.must(t, get(cacher.StatusPath)).Body)
}

func (s *server) awaitLoad(t *testing.T, name string, want cacher.ClientLoad) (got cacher.ClientStatus) {
	t.Helper()
	testenv.Eventually(t, func() error {
		all := s.status(t).Clients
		i := slices.IndexFunc(all, func(c cacher.ClientStatus) bool { return c.User == name })
		if i < 0 || all[i].ClientLoad != want {
			return fmt.Errorf("the clients are %+v, want %s with %+v", all, name, want)
		}
		got = all[i]
		return nil
	})
	return got
}

func TestStatusNamesTheHeaviestClients(t *testing.T) {
	t.Parallel()
	const name, agent, shownName, shownAgent = "mallory\n\x1b[2J", "a\tb\u009b<i>", `mallory\n\x1b[2J`, `a\tb\u009b<i>`
	etcd := testenv.StartEtcd(t)
	seedPods(etcd, testenv.ManyPods("a", 100, 0))
	s := startPods(t, crowsnest, etcd.Transport(), namedInQuery, withCache(cacher.WithMaxWatchers(1), patientFill)).filled(t)
	length := func(response *http.Response, code int) int64 {
		expect.Equal(t, "status", response.StatusCode, code)
		n, err := io.Copy(io.Discard, response.Body)
		expect.NoError(t, err)
		return n
	}

	var heavy cacher.ClientLoad
	for range 20 {
		heavy.Lists++
		heavy.Bytes += length(s.listAs(t.Context(), t, "poller", "poller/1", ""), http.StatusOK)
	}
	expect.Equal(t, "the poller's uses", s.awaitLoad(t, "poller", heavy).Uses,
		[]cacher.ClientUse{{UserAgent: "poller/1", Resource: example.Resource("pods").String(), ClientLoad: heavy}})
	expect.Equal(t, "the heaviest user", s.status(t).Clients[0].User, "poller")

	watch := fmt.Sprint("&watch=true&resourceVersion=", etcd.Revision())
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	s.listAs(ctx, t, "watcher", "w", watch)
	s.awaitLoad(t, "watcher", cacher.ClientLoad{Watches: 1})

	var refused cacher.ClientLoad
	for range 5 {
		refused.Refusals++
		refused.Bytes += length(s.listAs(t.Context(), t, name, agent, watch), http.StatusTooManyRequests)
	}
	expect.Equal(t, "the user agent", s.awaitLoad(t, shownName, refused).Uses[0].UserAgent, shownAgent)
	for _, query := range []string{"?format=text", "?format=text&all=true"} {
		text := s.must(t, get(cacher.StatusPath+query)).Body
		if row := regexp.QuoteMeta(shownName) + ` +0 +0 +\S+ +0 +5 +pods\S+ +` + regexp.QuoteMeta(shownAgent) + "\n"; !regexp.MustCompile(row).MatchString(text) {
			t.Errorf("no row matches %q in:\n%s", row, text)
		}
		expect.Equal(t, query+" has the small resource", strings.Contains(text, " Ready "), strings.Contains(query, "all"))
	}
	expect.Equal(t, "series that name a client", len(s.scrape(t).named(`.*(poller|mallory)`)), 0)

	stop()
	testenv.Eventually(t, func() error {
		if clients := s.status(t).Clients; slices.ContainsFunc(clients, func(c cacher.ClientStatus) bool { return c.Watches > 0 }) {
			return fmt.Errorf("a watch is still counted: %+v", clients)
		}
		return nil
	})
}

func TestStatusNamesAWriter(t *testing.T) {
	t.Parallel()
	const patches = 30
	etcd, pods := testenv.StartEtcd(t), testenv.ManyPods("a", 1, 0)
	pods[0].UID = "patched" // The handler of patches takes an object without one for absent.
	seedPods(etcd, pods)
	s := startPods(t, crowsnest, etcd.Transport(), namedInQuery, withCache(patientFill)).filled(t)
	s.must(t, get(allPods+"?as=reader"))
	for i := range patches {
		s.must(t, mergePatch(podPath("a", pods[0].Name)+"?as=writer", fmt.Sprintf(`{"metadata":{"labels":{"n":"%d"}}}`, i)))
	}
	load := cacher.ClientLoad{Writes: patches}
	expect.Equal(t, "the heaviest", s.status(t).Clients[0],
		cacher.ClientStatus{User: "writer", ClientLoad: load, Uses: []cacher.ClientUse{{UserAgent: "dropin", Resource: example.Resource("pods").String(), ClientLoad: load}}})
}

// patientFill refuses no request during the fill, which would count as load and take a turn in the log.
func patientFill(s *settings.Settings) { s.ReadyGrace = testenv.Timeout }

func TestRefusalIsLoggedWithItsClient(t *testing.T) {
	for b, named := range map[backend]string{crowsnest: `"user"="refused-crowsnest" "userAgent"="eager/1"`, wrapOnly: `"user"="refused-wrap" "cause"`} {
		t.Run(string(b), func(t *testing.T) {
			t.Parallel()
			s := startPods(t, b, testenv.StartEtcd(t).Transport(), namedInQuery, withCache(cacher.WithMaxWatchers(1), patientFill)).filled(t)
			s.listAs(t.Context(), t, "first", "a", "&watch=true")
			for range 10 {
				expect.Equal(t, "status", s.listAs(t.Context(), t, "refused-"+string(b), "eager/1", "&watch=true").StatusCode, http.StatusTooManyRequests)
			}
			// A new minute may have begun.
			if lines := testenv.Logged("Refused a request", named, "limit of 1"); len(lines) < 1 || len(lines) > 2 {
				t.Errorf("want one line with %s, got %q", named, testenv.Logged("Refused a request"))
			}
		})
	}
}

func TestStatusSaysWhetherListsAreShared(t *testing.T) {
	t.Parallel()
	etcd := testenv.StartEtcd(t)
	seedPods(etcd, testenv.ManyPods("a", 3, 0))
	expectWhy := func(s *podServer, want string) {
		t.Helper()
		r := s.status(t).Resources[0]
		if !strings.Contains(r.WhyNotShared, want) || r.ListsShared != (want == "") {
			t.Errorf("lists shared: %t, because %q; want %q", r.ListsShared, r.WhyNotShared, want)
		}
	}
	s := startPods(t, crowsnest, etcd.Transport(), func(s *podSetup) { s.etcd.StorageConfig.EncodeVersioner = examplev1.SchemeGroupVersion })
	s.await(t, "/readyz")
	expect.Equal(t, "version", s.status(t).Resources[0].Version, "v1")
	expectWhy(s, "no list")
	s.must(t, request{method: http.MethodGet, path: allPods, accept: asTable})
	expectWhy(s, "only for tables")
	s.must(t, get(allPods))
	expectWhy(s, "")

	expectWhy(startPods(t, crowsnest, etcd.Transport(), withCache(cacher.WithSharedBytes(false))), "turned off")
	expectWhy(startPods(t, crowsnest, etcd.Transport(), func(s *podSetup) { s.etcd.EnableWatchCache = false }), "not cached")
	expect.Equal(t, "build information", s.scrape(t).sum(`crowsnest_build_info{.*go_version="`+regexp.QuoteMeta(runtime.Version())), 1)
}

func TestStatusTellsTheVersionsOfACustomResourceApart(t *testing.T) {
	t.Parallel()
	s := startCrateServer(t)
	s.await(t, definitions)
	s.must(t, request{method: http.MethodPost, path: definitions, contentType: "application/yaml",
		body: fmt.Sprintf(crateDefinition, s.webhook.URL, base64.StdEncoding.EncodeToString(s.webhook.caBundle()))})
	s.await(t, cratesV2)
	var versions []string
	for _, r := range s.cache.Status().Resources {
		if r.Resource == "crates" {
			versions = append(versions, r.Version)
		}
	}
	expect.Equal(t, "versions", versions, []string{"v1", "v2"})
}
