package dropin

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"
	"sync"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

// A situation is a state of etcd and of the servers in front of it. In each, Pod a/x was written
// at revision 2, a/y at 3, b/x at 4 and b/y at 5.
type situation string

const (
	// healthy servers saw those writes.
	healthy situation = "healthy"
	// restarted servers came up after them, and after a compaction at revision 4.
	restarted situation = "restarted"
	// filling servers wait for etcd to answer their first scan.
	filling situation = "filling"
	// lagging servers have not been told of revision 5.
	lagging situation = "lagging"
	// overloaded servers are lagging, and ours has as many scans of etcd under way as it may.
	overloaded situation = "overloaded"
	// damaged servers came up with an undecodable value at b/broken.
	damaged situation = "damaged"
)

// differences lists every request that is meant to get another answer than stock gives. The
// patterns are matched against the status code and the body.
var differences = []struct {
	when        situation
	path        string
	stock, ours string
}{
	// A watch from a malformed revision is the client's fault, as a list is.
	{healthy, allPods + "?watch=true&resourceVersion=abc", `^500 .*invalid syntax`, `^400 .*invalid syntax`},
	{healthy, allPods + "?watch=true&resourceVersion=abc&" + watchListArgs, `^500 .*invalid syntax`, `^400 .*invalid syntax`},
	// A watch from the future ends, so that a client from before a restore lists again.
	{healthy, allPods + "?watch=true&resourceVersion=1000", silence, failedWatch + `.*Too large resource version: 1000, current: 5.*"code":504`},

	// A 429 names the resource and the cause.
	{filling, allPods, stockNotReady, oursNotReady},
	{filling, allPods + "?resourceVersion=0", stockNotReady, oursNotReady},
	{filling, allPods + "?watch=true", stockNotReady, oursNotReady},
	// A list of one name costs etcd no more than a get.
	{filling, podsIn("a") + "?fieldSelector=metadata.name%3Dx", stockNotReady, `^200 .*"uid":"a.x"`},

	// What etcd has and the cache lacks is read from etcd.
	{lagging, podPath("b", "y") + "?resourceVersion=5", `^504 `, `^200 .*"uid":"b.y"`},
	{lagging, allPods + "?resourceVersion=5", `^504 `, `^200 .*"uid":"b.y"`},
	{lagging, allPods + "?resourceVersion=5&resourceVersionMatch=Exact", `^504 `, `^200 .*"uid":"b.y"`},
	{lagging, podsIn("b") + "?watch=true&fieldSelector=metadata.name%3Dy", failedWatch + `.*"code":504`, `^200 {"type":"ADDED".*"uid":"b.y"`},
	{lagging, allPods + "?watch=true&" + watchListArgs, failedWatch + `.*"code":504`, `^200 {"type":"ADDED".*"uid":"a.x"`},
	// Only so many scans run at once. What stock refuses too does not wait its turn.
	{overloaded, allPods + "?resourceVersion=5", `^504 `, `^429 .*is behind the store, which is serving its limit of 1 scans.*"retryAfterSeconds":1`},

	// An unreadable value fails only the requests that cover it.
	{damaged, podsIn("a"), stockNotReady, `^200 .*"uid":"a.x"`},
	{damaged, podsIn("a") + "?watch=true", stockNotReady, `^200 {"type":"ADDED".*"uid":"a.x"`},
	{damaged, podsIn("b"), stockNotReady, `^500 .*b/broken`},
	{damaged, podsIn("b") + "?watch=true", stockNotReady, failedWatch + `.*b/broken.*"code":500`},
}

const (
	silence       = `^200 $`
	failedWatch   = `^200 {"type":"ERROR"`
	stockNotReady = `^429 .*storage is \(re\)initializing.*"retryAfterSeconds"`
	oursNotReady  = `^429 .*the cache of pods.example.apiserver.k8s.io is not ready: it is being filled.*"retryAfterSeconds"`
)

// agreements are the refusals and edge cases that must get stock's answer to the byte.
var agreements = []struct {
	when situation
	path string
	code int
}{
	{healthy, allPods + "?resourceVersion=abc", 400},
	{healthy, allPods + "?resourceVersion=-1", 400},
	{healthy, allPods + "?resourceVersion=abc&resourceVersionMatch=Exact", 400},
	{healthy, allPods + "?resourceVersion=0&resourceVersionMatch=Exact", 422},
	{healthy, allPods + "?resourceVersion=99999999999999999999", 400},
	{healthy, allPods + "?resourceVersion=1000", 504},
	{healthy, allPods + "?resourceVersion=1000&limit=1", 504},
	{healthy, allPods + "?resourceVersion=1000&resourceVersionMatch=Exact", 504},
	{healthy, podPath("a", "x") + "?resourceVersion=1000", 504},
	{healthy, podPath("a", "missing"), 404},
	{healthy, podPath("a", "x") + "?resourceVersion=abc", 422},
	{healthy, allPods + "?resourceVersion=18446744073709551615", 504},
	{healthy, podPath("a", "x") + "?resourceVersion=18446744073709551615", 504},
	{healthy, allPods + "?watch=true&resourceVersion=1000&" + watchListArgs, 200},
	{healthy, allPods + "?watch=true&sendInitialEvents=true", 422},
	{healthy, allPods + "?limit=1&continue=abc", 400},
	{healthy, allPods + "?limit=1&continue=e30", 400},
	{healthy, allPods + "?limit=1&continue=" + token(4, "../secrets"), 400},
	{healthy, allPods + "?limit=1&continue=" + token(1000, "a/y"), 504},
	{healthy, allPods + "?limit=1&continue=" + token(-1, "a/y"), 200},
	{healthy, allPods + "?limit=1&continue=" + token(4, "z/z"), 200},
	{healthy, allPods + "?limit=1&resourceVersion=0&continue=" + token(4, "a/y"), 200},
	{healthy, allPods + "?limit=1&resourceVersion=4&continue=" + token(4, "a/y"), 400},
	{healthy, allPods + "?limit=-1", 200},
	{healthy, allPods + "?labelSelector=%3D%3D", 400},
	{healthy, allPods + "?fieldSelector=spec.unknown%3Dx", 400},
	{healthy, allPods + "?shardSelector=abc", 400},
	{healthy, podsIn("a") + "?fieldSelector=metadata.name%3Dx&limit=1", 200},
	{healthy, podsIn("a") + "?fieldSelector=metadata.name%3Dx&resourceVersion=3&resourceVersionMatch=Exact", 200},
	{healthy, podsIn("a") + "?fieldSelector=metadata.namespace%3Db", 200},

	{restarted, allPods + "?watch=true&resourceVersion=4", 200},
	{restarted, allPods + "?resourceVersion=3&resourceVersionMatch=Exact", 410},
	{restarted, allPods + "?resourceVersion=4&resourceVersionMatch=Exact", 200},
	{restarted, allPods + "?resourceVersion=3&resourceVersionMatch=NotOlderThan", 200},
	{restarted, allPods + "?limit=1&continue=" + token(4, "a/y"), 200},
	{restarted, allPods + "?limit=1&continue=" + token(3, "a/y"), 410},

	{filling, podPath("a", "x"), 200},
	{filling, podPath("a", "x") + "?resourceVersion=0", 200},

	{lagging, allPods, 200},
	{lagging, allPods + "?resourceVersion=0", 200},
	{lagging, podPath("b", "y"), 200},

	{damaged, podPath("a", "x"), 200},
	{damaged, podPath("b", "broken"), 500},
	{damaged, podsIn("b") + "?limit=10", 500},
}

func token(revision int64, key string) string {
	return base64.RawURLEncoding.EncodeToString(fmt.Appendf(nil, `{"v":"meta.k8s.io/v1","rv":%d,"start":%q}`, revision, key))
}

func TestDifferencesFromStock(t *testing.T) {
	t.Parallel()
	for _, when := range []situation{healthy, restarted, filling, lagging, overloaded, damaged} {
		t.Run(string(when), func(t *testing.T) {
			t.Parallel()
			theirs, ours := arrange(t, when)
			// Many answers come after a timeout, so all are asked for at once.
			var wg sync.WaitGroup
			defer wg.Wait()
			for _, d := range differences {
				if d.when != when {
					continue
				}
				for s, pattern := range map[*podServer]string{theirs: d.stock, ours: d.ours} {
					wg.Go(func() {
						if got := s.firstAnswer(t, d.path, pattern == silence); !regexp.MustCompile(pattern).MatchString(got.String()) {
							t.Errorf("%s:\ngot  %v\nwant %s", d.path, got, pattern)
						}
					})
				}
			}
			for _, a := range agreements {
				if a.when != when {
					continue
				}
				wg.Go(func() {
					var want answer
					var asked sync.WaitGroup
					asked.Go(func() { want = theirs.firstAnswer(t, a.path, false) })
					got := ours.firstAnswer(t, a.path, false)
					asked.Wait()
					if got != want || got.Head.Code != a.code {
						t.Errorf("%s, want %d from both:\nstock     %+v %s\ncrowsnest %+v %s", a.path, a.code, want.Head, want.Body, got.Head, got.Body)
					}
				})
			}
		})
	}
}

// firstAnswer asks again if the server found no time to decode the damaged value once more.
func (s *server) firstAnswer(t *testing.T, path string, silent bool) (a answer) {
	_ = testenv.Poll(func() error { // the caller judges the last answer
		if a = s.askOnce(t, path, silent); strings.Contains(a.Body, "cannot be served just now") && strings.Contains(a.Body, "b/broken") {
			return errors.New(a.Body)
		}
		return nil
	})
	return a
}

// askOnce takes the first event of a watch for its body. One that should be silent is given
// longer than a server waits for a revision, and then told to end.
func (s *server) askOnce(t *testing.T, path string, silent bool) answer {
	if silent {
		path += "&timeoutSeconds=5"
	}
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Timeout)
	defer cancel()
	h, body, err := s.send(ctx, get(path))
	if err != nil {
		t.Errorf("%s: %v", path, err)
		return answer{}
	}
	defer func() { _ = body.Close() }()
	first, err := framesOf(h.ContentType, body)()
	if err != nil && err != io.EOF {
		t.Errorf("%s: %v", path, err)
	}
	return answer{h, string(first)}
}

// arrange puts a stock server and ours in a situation, on one etcd.
func arrange(t *testing.T, when situation) (theirs, ours *podServer) {
	etcd := testenv.StartEtcd(t)
	theirProxy, ourProxy := testenv.StartProxy(t, etcd.Members[0]), testenv.StartProxy(t, etcd.Members[0])
	// All requests come at once, and none should be refused for that.
	maxScans := 100
	if when == overloaded {
		maxScans = 1
	}
	write := func(names ...string) {
		for _, name := range names {
			value, err := runtime.Encode(repeatable{testenv.ProtobufCodec}, testenv.Pod(name))
			expect.NoError(t, err)
			etcd.Put(podKeys+name, string(value))
		}
	}
	start := func() {
		theirs = startPods(t, stock, theirProxy.Transport())
		awaitVersion(t)
		ours = startPods(t, crowsnest, ourProxy.Transport(), func(s *podSetup) {
			s.cache = append(s.cache, cacher.WithMaxFallbackScans(maxScans), func(s *settings.Settings) { s.DecodePatience = 0 })
		})
	}
	catchUp := func() {
		theirs.filled(t).await(t, allPods)
		ours.await(t, allPods)
	}
	switch when {
	case healthy:
		start()
		catchUp()
		write("a/x", "a/y", "b/x", "b/y")
		catchUp()
	case restarted:
		write("a/x", "a/y", "b/x", "b/y")
		etcd.Compact(4)
		start()
		catchUp()
	case filling:
		write("a/x", "a/y", "b/x", "b/y")
		t.Cleanup(theirProxy.HoldScans())
		t.Cleanup(ourProxy.HoldScans())
		start()
	case lagging, overloaded:
		write("a/x", "a/y", "b/x")
		start()
		catchUp()
		t.Cleanup(theirProxy.HoldWatches())
		t.Cleanup(ourProxy.HoldWatches())
		write("b/y")
		if when == overloaded {
			occupyScan(t, ours, ourProxy)
		}
	case damaged:
		write("a/x", "a/y", "b/x", "b/y")
		etcd.Put(podKeys+"b/broken", "not a Pod")
		start()
		ours.await(t, podsIn("a"))
	}
	return theirs, ours
}

// occupyScan leaves a list waiting for etcd until the test ends.
func occupyScan(t *testing.T, s *podServer, proxy *testenv.Proxy) {
	var wg sync.WaitGroup
	t.Cleanup(wg.Wait)
	t.Cleanup(proxy.HoldScans())
	wg.Go(func() { _, _ = s.do(t.Context(), get(allPods)) })
	testenv.Eventually(t, func() error {
		if proxy.Counts().ActiveScans == 0 {
			return errors.New("the list has not reached etcd")
		}
		return nil
	})
}
