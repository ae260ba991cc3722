package stream_test

import (
	"io"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/authorization/authorizerfactory"
	"k8s.io/apiserver/pkg/registry/rest"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/cacher/stream"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/settings"
)

func TestSnapshotThenChanges(t *testing.T) {
	for name, c := range map[string]struct {
		etcdVersion string
		option      cacher.Option
	}{"etcd": {}, "etcd without progress": {etcdVersion: "3.4.23"}, "a backend": {option: crowsnest.OverStock}} {
		etcdVersion, option := c.etcdVersion, c.option
		t.Run(name, func(t *testing.T) {
			etcd := testenv.StartEtcd(t)
			proxy := testenv.StartProxy(t, etcd.Members[0])
			if etcdVersion != "" {
				proxy.ReportVersion(etcdVersion)
			}
			f := newReplica(t, etcd, proxy.Endpoint(), option)
			f.pods.MustCreate(t, testenv.Pod("ns/a", "app=x"))
			f.pods.MustCreate(t, testenv.Pod("ns/b"))
			f.pods.MustCreate(t, testenv.Pod("ns2/c", "app=x"))
			c := f.serve(t, stream.Config{}).open(t, "",
				api+"/namespaces/ns/pods?labelSelector=app%3Dx", buoysPath, podsPath+"?fieldSelector=metadata.name%3Dc")
			for _, e := range c.expect(t, "0 ADDED a", "0 SYNCED", "1 SYNCED", "2 ADDED c", "2 SYNCED") {
				if e.Type == "SYNCED" && e.ResourceVersion != testenv.RV(etcd.Revision()) {
					t.Errorf("%s is at %q, want %d", e, e.ResourceVersion, etcd.Revision())
				}
			}

			updated := f.pods.MustUpdate(t, "ns/a", func(p *example.Pod) { p.Annotations = map[string]string{"note": "two\n\ndata: lines\r"} })
			e := c.expect(t, "0 MODIFIED a")[0]
			if want := served(t, updated); string(e.Object) != want || e.Resource != api+"/namespaces/ns/pods" {
				t.Errorf("got %s from %s, want %s", e.Object, e.Resource, want)
			}
			f.pods.MustUpdate(t, "ns/b", testenv.SetLabels("app=x"))
			f.pods.MustUpdate(t, "ns/a", testenv.SetLabels("app=y"))
			etcd.Seed(f.buoys.Resource, []*example.Pod{testenv.Pod("/red")})
			f.pods.MustDelete(t, "ns2/c")
			c.expect(t, "0 ADDED b", "0 DELETED a", "1 ADDED red", "2 DELETED c")
		})
	}
}

func TestResourceVersionResumesOneResource(t *testing.T) {
	f := newFixture(t)
	f.etcd.Seed(f.buoys.Resource, []*example.Pod{testenv.Pod("/red")})
	from := f.pods.MustCreate(t, testenv.Pod("ns/a")).ResourceVersion
	f.pods.MustCreate(t, testenv.Pod("ns/b"))
	s, resources := f.serve(t, stream.Config{}), []string{podsPath + "?resourceVersion=" + from, buoysPath}
	id := lastID(s.open(t, "", resources...).expect(t, "0 ADDED b", "1 ADDED red", "1 SYNCED"))

	// The id counts for more than the resource version, in the header or in the query.
	f.pods.MustCreate(t, testenv.Pod("ns/c"))
	s.open(t, id, resources...).expect(t, "0 ADDED c")
	clientOf(t, s.get(t, query(resources...)+"&lastEventId="+url.QueryEscape(id), "")).expect(t, "0 ADDED c")
}

// The second replica starts last, so it serves the resumptions from etcd's history.
func TestEveryIDResumesExactly(t *testing.T) {
	f := newFixture(t)
	pods := func(ids ...string) (result []*example.Pod) {
		for _, id := range ids {
			result = append(result, testenv.Pod(id))
		}
		return result
	}
	f.etcd.Seed(f.pods.Resource, pods("ns/a", "ns/b"))
	first := f.serve(t, stream.Config{})
	c := first.open(t, "", podsPath, buoysPath)
	initial := c.expect(t, "0 ADDED a", "0 ADDED b", "0 SYNCED", "1 SYNCED")

	// Each of these is one revision.
	f.etcd.Seed(f.pods.Resource, pods("ns/z", "ns/a", "ns/m"))
	f.etcd.Seed(f.buoys.Resource, pods("/red", "/green"))
	f.etcd.Seed(f.pods.Resource, pods("ns/m", "ns/b"))
	changes := c.expect(t, "0 ADDED z", "0 MODIFIED a", "0 ADDED m", "0 MODIFIED m", "0 MODIFIED b", "1 ADDED red", "1 ADDED green")
	f.etcd.Seed(f.pods.Resource, pods("ns/end"))
	f.etcd.Seed(f.buoys.Resource, pods("/end"))

	second := newReplica(t, f.etcd, f.etcd.Members[0].Endpoint(), crowsnest.Backfill).serve(t, stream.Config{})
	events := slices.Concat(initial[len(initial)-1:], changes)
	for _, s := range []*server{first, second} {
		for i, from := range events {
			var rest []string
			for _, e := range events[i+1:] {
				rest = append(rest, e.String())
			}
			s.open(t, from.ID, podsPath, buoysPath).expect(t, append(rest, "0 ADDED end", "1 ADDED end")...)
		}
	}
}

func TestAnInterruptedSnapshotStartsOver(t *testing.T) {
	f := newFixture(t)
	f.pods.MustCreate(t, testenv.Pod("ns/a"))
	f.pods.MustCreate(t, testenv.Pod("ns/b"))
	s := f.serve(t, stream.Config{})
	for _, e := range s.open(t, "", podsPath).expect(t, "0 ADDED a", "0 ADDED b") {
		s.open(t, e.ID, podsPath).expect(t, "0 RESET", "0 ADDED a", "0 ADDED b", "0 SYNCED")
	}
}

// Nothing is written until every watch is open, so these resets must not wait for room before that.
func TestManyResetsDoNotHoldUpTheStart(t *testing.T) {
	const n = 200
	f := newFixture(t)
	f.pods.MustCreate(t, testenv.Pod("ns/a"))
	s, resources := f.serve(t, stream.Config{MaxResources: n, Heartbeat: time.Hour}), slices.Repeat([]string{podsPath}, n)
	// At the first event, no resource has a whole snapshot.
	c := s.open(t, s.open(t, "", resources...).next(t).ID, resources...)
	types := make([]string, n)
	for range 3 * n {
		e := c.next(t)
		types[e.Index] += " " + e.Type
	}
	for i, got := range types {
		if got != " RESET ADDED SYNCED" {
			t.Fatalf("resource %d got%s", i, got)
		}
	}
}

func TestAPositionThatIsGoneResetsOnlyItsResource(t *testing.T) {
	f := newFixture(t, func(s *settings.Settings) { s.HistoryMaxEvents, s.HistoryMinEvents = 4, 1 })
	f.pods.MustCreate(t, testenv.Pod("ns/a"))
	s := f.serve(t, stream.Config{})
	id := lastID(s.open(t, "", podsPath, buoysPath).expect(t, "0 ADDED a", "0 SYNCED", "1 SYNCED"))
	gone := f.etcd.Seed(f.buoys.Resource, []*example.Pod{testenv.Pod("/red")})
	for range 20 {
		f.pods.MustUpdate(t, "ns/a", testenv.Touch)
	}
	f.pods.AwaitExpired(t, gone)
	c := s.open(t, id, podsPath, buoysPath)
	c.expect(t, "0 RESET", "0 ADDED a", "0 SYNCED", "1 ADDED red")
	f.pods.MustUpdate(t, "ns/a", testenv.Touch)
	id = lastID(c.expect(t, "0 MODIFIED a"))

	t.Run("more events than the revision has", func(t *testing.T) {
		f.pods.MustUpdate(t, "ns/a", testenv.Touch)
		s.open(t, strings.Replace(id, "-1~", "-2~", 1), podsPath, buoysPath).expect(t, "0 RESET", "0 ADDED a", "0 SYNCED")
	})
	t.Run("a revision that etcd has not reached", func(t *testing.T) {
		s.open(t, "", podsPath+"?resourceVersion=1000000").expect(t, "0 RESET", "0 ADDED a", "0 SYNCED")
	})
}

// In each case the id names a revision that the second server has too, and that means something else there.
func TestAnIDFromAnotherHistoryStartsAfresh(t *testing.T) {
	f := newFixture(t)
	f.pods.MustCreate(t, testenv.Pod("ns/a", "history=1"))
	id := lastID(f.serve(t, stream.Config{}).open(t, "", podsPath).expect(t, "0 ADDED a", "0 SYNCED"))
	resumeOn := func(t *testing.T, store *testenv.Store, id string) *client {
		group := groupOf(map[string]rest.Storage{"pods": newREST(store)})
		return serve(t, authorizerfactory.NewAlwaysAllowAuthorizer(), stream.Config{}, group, true).open(t, id, podsPath)
	}
	for name, open := range map[string]func(*testing.T, *testenv.Resource) *testenv.Store{
		"another etcd": func(t *testing.T, pods *testenv.Resource) *testenv.Store {
			pods.Config.Transport = testenv.StartEtcd(t).Transport()
			store := crowsnest.Open(t, pods)
			store.MustCreate(t, testenv.Pod("ns/a", "history=2"))
			return store
		},
		"a new default": func(t *testing.T, pods *testenv.Resource) *testenv.Store {
			pods.Config.Codec = testenv.Defaulting{Codec: pods.Config.Codec}
			return crowsnest.Open(t, pods)
		},
		"no cache": func(t *testing.T, pods *testenv.Resource) *testenv.Store { return crowsnest.OpenUncached(t, pods, nil) },
	} {
		t.Run(name, func(t *testing.T) {
			resumeOn(t, open(t, testenv.Pods(f.etcd.Transport())), id).expect(t, "0 RESET", "0 ADDED a", "0 SYNCED")
		})
	}
	t.Run("another prefix", func(t *testing.T) {
		pods := testenv.Pods(f.etcd.Transport())
		pods.Config.Prefix = "/other"
		resumeOn(t, crowsnest.Open(t, pods), id).expect(t, "0 RESET", "0 SYNCED")
	})
	t.Run("no digest", func(t *testing.T) {
		bare, _, _ := strings.Cut(id, "~")
		resumeOn(t, f.pods, bare).expect(t, "0 RESET", "0 ADDED a", "0 SYNCED")
	})
}

func TestAReplicaThatLagsBehindAnIDResumesItLater(t *testing.T) {
	f := newFixture(t)
	proxy := testenv.StartProxy(t, f.etcd.Members[0])
	lagging := newReplica(t, f.etcd, proxy.Endpoint(), func(s *settings.Settings) { s.FreshnessTimeout = 0 })
	release := proxy.HoldWatches()
	f.pods.MustCreate(t, testenv.Pod("ns/a"))
	id := lastID(f.serve(t, stream.Config{}).open(t, "", podsPath).expect(t, "0 ADDED a", "0 SYNCED"))

	c := lagging.serve(t, stream.Config{}).open(t, id, podsPath)
	e := c.expect(t, "0 ERROR")[0]
	f.pods.MustCreate(t, testenv.Pod("ns/b"))
	for release(); e.Type == "ERROR"; {
		e = c.next(t)
	}
	if e.Type != "ADDED" || !strings.Contains(string(e.Object), `"name":"b"`) {
		t.Errorf("got %+v", e)
	}
}

func TestAnIDThatAQuietCacheCannotReachStartsAfresh(t *testing.T) {
	f := newFixture(t)
	f.pods.MustCreate(t, testenv.Pod("ns/a"))
	proxy := testenv.StartProxy(t, f.etcd.Members[0])
	proxy.ReportVersion("3.5.12") // whose progress cannot be trusted
	quiet := newReplica(t, f.etcd, proxy.Endpoint())
	f.etcd.WriteElsewhere(3)
	later := newReplica(t, f.etcd, f.etcd.Endpoints()[0])
	id := lastID(later.serve(t, stream.Config{}).open(t, "", podsPath).expect(t, "0 ADDED a", "0 SYNCED"))
	quiet.serve(t, stream.Config{}).open(t, id, podsPath).expect(t, "0 RESET", "0 ADDED a", "0 SYNCED")
}

func TestARestoreResetsAnOpenStream(t *testing.T) {
	f := newFixture(t)
	f.pods.MustCreate(t, testenv.Pod("ns/a"))
	backup := f.etcd.Backup()
	f.pods.MustCreate(t, testenv.Pod("ns/b"))
	c := f.serve(t, stream.Config{}).open(t, "", podsPath)
	c.expect(t, "0 ADDED a", "0 ADDED b", "0 SYNCED")
	f.etcd.Restore(backup, testenv.RestoreOptions{BumpRevision: 1000})
	c.expect(t, "0 RESET", "0 ADDED a", "0 SYNCED")
}

func TestAFailingResourceSaysSoAndRecovers(t *testing.T) {
	f := newFixture(t, func(s *settings.Settings) { s.DecodePatience = 0 })
	f.etcd.Put(f.pods.Resource.EtcdKey("ns/a"), "not a Pod")
	c := f.serve(t, stream.Config{}).open(t, "", podsPath, buoysPath)
	for _, e := range c.expect(t, "0 ERROR", "1 SYNCED") {
		if e.Type == "ERROR" && !strings.Contains(string(e.Object), `"kind":"Status"`) {
			t.Errorf("got %s, want a Status", e.Object)
		}
	}
	f.etcd.Seed(f.pods.Resource, []*example.Pod{testenv.Pod("ns/a")})
	c.expect(t, "0 ADDED a", "0 SYNCED")
}

func TestBookmarksMoveAQuietStreamOn(t *testing.T) {
	f := newFixture(t, func(s *settings.Settings) { s.BookmarkInterval, s.Heartbeat = 10*time.Millisecond, 10*time.Millisecond })
	c := f.serve(t, stream.Config{}).open(t, "", podsPath)
	c.expect(t, "0 SYNCED")
	want := testenv.RV(f.etcd.WriteElsewhere(3))
	e := c.next(t)
	for e.ResourceVersion != want {
		e = c.next(t)
	}
	if e.Type != "BOOKMARK" || !strings.Contains(e.ID, "."+want+"~") {
		t.Errorf("got %+v", e)
	}
}

func TestClientsShareEncodings(t *testing.T) {
	f := newFixture(t, func(s *settings.Settings) { s.EncodedIdle = time.Hour })
	f.pods.MustCreate(t, testenv.Pod("ns/a"))
	group, counter := f.group(), &countingSerializer{NegotiatedSerializer: testenv.Codecs}
	group.NegotiatedSerializer = counter
	s := serve(t, authorizerfactory.NewAlwaysAllowAuthorizer(), stream.Config{}, group, true)
	var clients []*client
	for range 5 {
		clients = append(clients, s.open(t, "", podsPath))
		clients[len(clients)-1].expect(t, "0 ADDED a", "0 SYNCED")
	}
	f.pods.MustUpdate(t, "ns/a", testenv.Touch)
	for _, c := range clients {
		c.expect(t, "0 MODIFIED a")
	}
	if got := counter.encodings.Load(); got != 2 {
		t.Errorf("two states of an object were encoded %d times", got)
	}
}

type countingSerializer struct {
	runtime.NegotiatedSerializer
	encodings atomic.Int64
}

func (s *countingSerializer) EncoderForVersion(encoder runtime.Encoder, version runtime.GroupVersioner) runtime.Encoder {
	return s.NegotiatedSerializer.EncoderForVersion(countingEncoder{encoder, &s.encodings}, version)
}

type countingEncoder struct {
	runtime.Encoder
	count *atomic.Int64
}

func (e countingEncoder) Encode(obj runtime.Object, w io.Writer) error {
	e.count.Add(1)
	return e.Encoder.Encode(obj, w)
}
