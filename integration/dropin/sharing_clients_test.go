package dropin

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strings"
	"sync"
	"testing"

	"k8s.io/apiserver/pkg/features"
	utilfeature "k8s.io/apiserver/pkg/util/feature"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// nodeClient copies a response to its standard output, inflated by fetch as in a browser.
const nodeClient = `
const response = await fetch(process.argv[1], {headers: {"Accept-Encoding": "gzip"}});
if (response.headers.get("Content-Encoding") !== "gzip") throw new Error("the response is not compressed");
for await (const chunk of response.body) process.stdout.write(chunk);
`

// TestGzipClients has each client inflate a list, and a watch-list with a live event. Go's always
// runs. curl and Node run where they are installed.
func TestGzipClients(t *testing.T) {
	t.Parallel()
	const count = 500
	etcd := testenv.StartEtcd(t)
	seedPods(etcd, testenv.ManyPods("a", count, 20_000)) // two stages
	s, ordinary := startPods(t, crowsnest, etcd.Transport()).filled(t), startPods(t, wrapOnly, etcd.Transport()).filled(t)
	plainHTTP := httptest.NewServer(s.handler)
	t.Cleanup(plainHTTP.Close)

	t.Run("a list is one member", func(t *testing.T) {
		_, body, err := s.send(t.Context(), zipped(allPods))
		expect.NoError(t, err)
		defer func() { _ = body.Close() }()
		raw, err := io.ReadAll(body.(*gunzip).ReadCloser)
		expect.NoError(t, err)
		rest := bytes.NewReader(raw)
		member, err := gzip.NewReader(rest)
		expect.NoError(t, err)
		member.Multistream(false)
		_, err = io.Copy(io.Discard, member)
		expect.NoError(t, err)
		expect.Equal(t, "bytes after the first member", rest.Len(), 0)
	})

	for name, open := range map[string]func(t *testing.T, ctx context.Context, url string) io.Reader{
		"Go": func(t *testing.T, ctx context.Context, url string) io.Reader {
			req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
			expect.NoError(t, err)
			response, err := plainHTTP.Client().Do(req)
			expect.NoError(t, err)
			t.Cleanup(func() { _ = response.Body.Close() })
			expect.Equal(t, "compressed", response.Uncompressed, true)
			return response.Body
		},
		// Told that it is curl, the server would indent. curl reads no further than the first member.
		"curl": program("curl", "--disable", "--noproxy", "*", "--silent", "--show-error", "--compressed", "--no-buffer", "--user-agent", "test"),
		"Node": program("node", "--input-type=module", "--eval", nodeClient),
	} {
		t.Run(name, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), testenv.Timeout)
			defer cancel()
			list, err := io.ReadAll(open(t, ctx, plainHTTP.URL+allPods))
			expect.NoError(t, err)
			want := ordinary.must(t, get(allPods))
			expectSame(t, get(allPods), answer{want.Head, string(list)}, want)

			r := get(allPods + watchList)
			events, want := bufio.NewReader(open(t, ctx, plainHTTP.URL+r.path)), ordinary.mustRead(t, r)
			initial := make([]byte, len(want.Body))
			_, err = io.ReadFull(events, initial)
			expect.NoError(t, err)
			expectSame(t, r, answer{want.Head, string(initial)}, want)
			// Nothing follows the live event that could push it out.
			s.must(t, put(newPod("b", strings.ToLower(name), 0)))
			live, err := events.ReadString('\n')
			expect.NoError(t, err)
			expect.Contains(t, "the live event", live, `"name":"`+strings.ToLower(name)+`"`)
		})
	}
	expect.Equal(t, "bytes are shared", s.cache.Status().Memory.Shared > 0, true)
}

// program returns a client that takes the URL as its last argument.
func program(name string, args ...string) func(*testing.T, context.Context, string) io.Reader {
	return func(t *testing.T, ctx context.Context, url string) io.Reader {
		if _, err := exec.LookPath(name); err != nil {
			t.Skipf("%s is not installed", name)
		}
		cmd := exec.CommandContext(ctx, name, append(args, url)...)
		cmd.Stderr = t.Output()
		stdout, err := cmd.StdoutPipe()
		expect.NoError(t, err)
		expect.NoError(t, cmd.Start())
		t.Cleanup(func() { _ = cmd.Wait() }) // a watch ends by being killed
		return stdout
	}
}

// The member of a watch-list is closed after the handler, which one feature gate moves to a later moment.
func TestAZippedWatchEndsCleanly(t *testing.T) {
	t.Parallel()
	etcd := testenv.StartEtcd(t)
	seedPods(etcd, testenv.ManyPods("a", 2, 0))
	for _, on := range []bool{false, true} {
		s := startPods(t, crowsnest, etcd.Transport(), func(s *podSetup) {
			gates := utilfeature.DefaultMutableFeatureGate.DeepCopy()
			expect.NoError(t, gates.SetFromMap(map[string]bool{string(features.APIServingWithRoutine): on}))
			s.config.FeatureGate = gates
		}).filled(t)
		w := s.watch(t, zipped(allPods+watchList))
		expect.Equal(t, "encoding", w.head.ContentEncoding, "gzip")
		w.expect(t, "ADDED pod-00000", "ADDED pod-00001", "BOOKMARK")
		var stopping sync.WaitGroup
		stopping.Go(s.stop)
		w.expectEnd(t)
		stopping.Wait()
	}
}

// https://github.com/kube-rs/kube/issues/2079
func TestEveryCompressedWatchIsOneMember(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]func(*podSetup){
		"a plain registry":  func(*podSetup) {},
		"one with a Watch":  withOwnList(func(context.Context) {}),
		"an uncached store": func(s *podSetup) { s.etcd.EnableWatchCache = false },
	} {
		t.Run(name, func(t *testing.T) {
			s := startPods(t, crowsnest, testenv.StartEtcd(t).Transport(), change).filled(t)
			s.must(t, put(newPod("a", "first", 0)))
			for i, accept := range []string{"application/json", asTable} {
				_, body, err := s.send(t.Context(), request{path: allPods + "?watch=true&resourceVersion=0&allowWatchBookmarks=true", accept: accept, gzip: true})
				expect.NoError(t, err)
				defer func() { _ = body.Close() }()
				member, err := gzip.NewReader(body.(*gunzip).ReadCloser)
				expect.NoError(t, err)
				member.Multistream(false)
				events := linesOf(member)
				readUntil := func(part string) {
					for event := []byte(nil); !bytes.Contains(event, []byte(part)); {
						event, err = events()
						expect.NoError(t, err)
					}
				}
				readUntil("BOOKMARK")
				s.must(t, put(newPod("a", "first", 1+i)))
				readUntil("MODIFIED")
			}
		})
	}
}
