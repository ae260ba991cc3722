package clients

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"github.com/go-logr/logr/funcr"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/server/routine"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func pods(agent string) key { return key{name: agent, resource: "pods"} }

func list(table *Table, user, agent string, bytes int64) {
	table.begin(user, pods(agent), Counts{Lists: 1}).count(Counts{Bytes: bytes})
}

func (n *node) size() (nodes, text int) {
	nodes, text = 1, len(n.key.name)+len(n.key.group)+len(n.key.resource)
	for _, c := range n.children {
		moreNodes, moreText := c.size()
		nodes, text = nodes+moreNodes, text+moreText
	}
	return nodes, text
}

func TestCountsCoverTheLastMinutes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := NewTable()
		watch := table.begin("ann", pods("a"), Counts{Watches: 1})
		for range 2 * Minutes {
			time.Sleep(time.Minute)
			list(table, "ann", "a", 100)
			table.write("ann", pods("a"))
			watch.count(Counts{Bytes: 1})
		}
		want := Counts{Lists: Minutes, Bytes: Minutes * 101, Watches: 1, Writes: Minutes}
		expect.Equal(t, "busy", table.Heaviest(9, 9), []User{{"ann", want, []Use{{"a", "pods", want}}}})
		time.Sleep(time.Hour)
		expect.Equal(t, "quiet", table.Heaviest(9, 9)[0].Counts, Counts{Watches: 1})
		watch.end()
		expect.Equal(t, "users once the watch has ended", len(table.Heaviest(9, 9)), 0)
	})
}

func TestFloodHidesNoHeavyClient(t *testing.T) {
	// Each round is one list of the heavy client's, among more newcomers than it has neighbours.
	const rounds, flood, heavyBytes = 40, 1000, 4 << 20
	for name, floodAs := range map[string]func(i int) (user, agent string){
		"agents of another user":  func(i int) (string, string) { return "flooder", fmt.Sprint(i) },
		"agents of the same user": func(i int) (string, string) { return "heavy", fmt.Sprint(i) },
		"users":                   func(i int) (string, string) { return fmt.Sprint(i), "a" },
	} {
		for kind, start := range map[string]Counts{"lists": {Lists: 1}, "open watches": {Watches: 1}} {
			t.Run(name+", "+kind, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					table := NewTable()
					for round := range rounds {
						time.Sleep(15 * time.Second)
						for i := range flood {
							user, agent := floodAs(round*flood + i)
							table.begin(user, pods(agent), start)
						}
						list(table, "heavy", "real", heavyBytes)
					}
					// The last minute has only just begun, with one round.
					const lists = 4*(Minutes-1) + 1
					for _, u := range table.Heaviest(2, 1) {
						if u.Name == "heavy" {
							expect.Equal(t, "its heaviest use", u.Uses, []Use{{"real", "pods", Counts{Lists: lists, Bytes: lists * heavyBytes}}})
							return
						}
					}
					t.Errorf("the heavy user is not among %+v", table.Heaviest(2, 1))
				})
			})
		}
	}
}

// No single request of this client is heavier than the flood's, so only inherited weight keeps it.
func TestFrequentClientGetsIntoAFullTable(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := NewTable()
		for i := range 10 * usesPerUser {
			list(table, "ann", fmt.Sprint(i%usesPerUser), 0)
		}
		for i := range 1000 {
			list(table, "ann", "frequent", 0)
			list(table, "ann", fmt.Sprint("new", i), 0)
		}
		expect.Equal(t, "uses", table.Heaviest(1, 1)[0].Uses, []Use{{"frequent", "pods", Counts{Lists: 1000}}})
	})
}

func TestUserCannotHideBehindItsAgents(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := NewTable()
		list(table, "honest", "a", 1<<20)
		var watches []*visit
		for i := range 1000 {
			watches = append(watches, table.begin("flooder", pods(fmt.Sprint(i)), Counts{Lists: 1, Watches: 1}))
		}
		for _, w := range watches {
			w.count(Counts{Bytes: rejoinBytes})
		}
		for _, w := range watches[:400] {
			w.end()
		}
		got := table.Heaviest(2, 3)
		expect.Equal(t, "the flooder's total", got[0].Counts, Counts{Lists: 1000, Bytes: 1000 * rejoinBytes, Watches: 600})
		expect.Equal(t, "its uses", len(got[0].Uses), 3)
		expect.Equal(t, "the next user", got[1].Name, "honest")
	})
}

func TestQuietWatchReturnsWhenItGetsHeavy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := NewTable()
		watch := table.begin("ann", pods("a"), Counts{Watches: 1})
		for i := range 10 * shards * usersPerShard {
			list(table, fmt.Sprint(i), "a", 1<<20)
		}
		expect.Equal(t, "the quiet user has lost its place", watch.user.dropped, true)
		watch.count(Counts{Bytes: 1 << 30})
		want := Counts{Bytes: 1 << 30, Watches: 1}
		expect.Equal(t, "the heaviest", table.Heaviest(1, 1), []User{{"ann", want, []Use{{"a", "pods", want}}}})
	})
}

func TestTableIsBounded(t *testing.T) {
	table, long := NewTable(), strings.Repeat("x", 1000)
	for i := range 4 * shards * usersPerShard {
		for j := range usesPerUser + 2 {
			table.begin(fmt.Sprint(i, long), key{fmt.Sprint(j, long), long, long}, Counts{Watches: 1})
		}
	}
	for i := range table.shards {
		nodes, text := table.shards[i].root.size()
		expect.AtMost(t, "nodes", nodes, 1+usersPerShard*(1+usesPerUser))
		expect.AtMost(t, "bytes of text", text, usersPerShard*(1+3*usesPerUser)*maxText)
	}
	// With the next size class, a full table would pass the 12 MB that the docs promise.
	expect.AtMost(t, "bytes of a node", unsafe.Sizeof(node{}), 224)
}

func TestCountingAllocatesOnlyTheVisit(t *testing.T) {
	table := NewTable()
	expect.AtMost(t, "allocations of a list", testing.AllocsPerRun(100, func() { list(table, "ann", "a", 1) }), 1)
	watch := table.begin("ann", pods("a"), Counts{Watches: 1})
	expect.Equal(t, "allocations of an event", testing.AllocsPerRun(100, func() { watch.count(Counts{Bytes: 1}) }), 0)
}

func TestWriteAllocatesNothing(t *testing.T) {
	handler := NewTable().Filter(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	req, response := requestAs(t.Context(), "ann", "a", "patch", ""), httptest.NewRecorder()
	expect.Equal(t, "allocations", testing.AllocsPerRun(100, func() { handler.ServeHTTP(response, req) }), 0)
}

func TestWritesWeighInTheOrder(t *testing.T) {
	table := NewTable()
	list(table, "heavy reader", "a", 100<<20)
	list(table, "light reader", "a", 1<<20)
	for range 1000 {
		table.write("writer", pods("a"))
	}
	var order []string
	for _, u := range table.Heaviest(9, 1) {
		order = append(order, u.Name)
	}
	expect.Equal(t, "the order", order, []string{"heavy reader", "writer", "light reader"})
}

func TestPrintable(t *testing.T) {
	for text, want := range map[string]string{
		`kubectl/v1.34 (linux) "é"`: `kubectl/v1.34 (linux) "é"`,
		"a\tb\nc\x1b[2J\x7f":        `a\tb\nc\x1b[2J\x7f`,
		"\u009b\u202e\xff":          `\u009b\u202e\xff`,
		`\n\"`:                      `\\n\\"`,
	} {
		expect.Equal(t, "printable", Printable(text), want)
	}
}

func requestAs(ctx context.Context, name, agent, verb, query string) *http.Request {
	ctx = request.WithUser(ctx, &user.DefaultInfo{Name: name})
	ctx = request.WithRequestInfo(ctx, &request.RequestInfo{IsResourceRequest: true, Verb: verb, APIGroup: "apps", Resource: "deployments"})
	req := httptest.NewRequestWithContext(ctx, http.MethodGet, "/?"+query, nil)
	req.Header.Set("User-Agent", agent)
	return req
}

func TestFilter(t *testing.T) {
	for _, c := range []struct {
		verb, query   string
		status        int
		inTask        bool
		during, after Counts
	}{
		{verb: "get", status: 200},
		{verb: "create", status: 201, during: Counts{Writes: 1}, after: Counts{Writes: 1}},
		{verb: "update", status: 409, during: Counts{Writes: 1}, after: Counts{Writes: 1}},
		{verb: "patch", status: 200, during: Counts{Writes: 1}, after: Counts{Writes: 1}},
		{verb: "delete", status: 429, during: Counts{Writes: 1}, after: Counts{Writes: 1}},
		{verb: "deletecollection", status: 200, during: Counts{Writes: 1}, after: Counts{Writes: 1}},
		{verb: "list", status: 200, during: Counts{Lists: 1, Bytes: 4}, after: Counts{Lists: 1, Bytes: 4}},
		{verb: "list", status: 429, during: Counts{Lists: 1, Bytes: 4, Refusals: 1}, after: Counts{Lists: 1, Bytes: 4, Refusals: 1}},
		{verb: "watch", status: 200, during: Counts{Bytes: 4, Watches: 1}, after: Counts{Bytes: 4}},
		{verb: "watch", status: 200, inTask: true, during: Counts{Bytes: 4, Watches: 1}, after: Counts{Bytes: 4}},
		{verb: "watch", query: "sendInitialEvents=true", status: 200, during: Counts{Lists: 1, Bytes: 4, Watches: 1}, after: Counts{Lists: 1, Bytes: 4}},
	} {
		table := NewTable()
		counts := func() (counts Counts) {
			for _, u := range table.Heaviest(1, 1) {
				expect.Equal(t, "the user", u, User{"ann", u.Counts, []Use{{"a", "deployments.apps", u.Counts}}})
				counts = u.Counts
			}
			return counts
		}
		handler := table.Filter(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			serve := func() {
				w.WriteHeader(c.status)
				_, _ = w.Write([]byte("body"))
				expect.Equal(t, fmt.Sprint("during ", c), counts(), c.during)
			}
			if task := routine.TaskFrom(req.Context()); task != nil {
				task.Func = serve
			} else {
				serve()
			}
		}))
		handler = routine.WithRoutine(handler, func(*http.Request, *request.RequestInfo) bool { return c.inTask })
		response := httptest.NewRecorder()
		handler.ServeHTTP(response, requestAs(t.Context(), "ann", "a", c.verb, c.query))
		expect.Equal(t, "the response", fmt.Sprint(response.Code, response.Body), fmt.Sprint(c.status, " body"))
		expect.Equal(t, fmt.Sprint("after ", c), counts(), c.after)
	}
}

func TestRefusalLog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var lines []string
		ctx := klog.NewContext(t.Context(), funcr.New(func(_, line string) { lines = append(lines, line) }, funcr.Options{}))
		log, resource, refusal := NewRefusalLog(), "pods", errors.New("full")
		handler := NewTable().Filter(http.HandlerFunc(func(_ http.ResponseWriter, req *http.Request) { log.Note(req.Context(), resource, refusal) }))
		refuse := func(name, agent string) {
			handler.ServeHTTP(httptest.NewRecorder(), requestAs(ctx, name, agent, "list", ""))
		}

		log.Note(ctx, resource, refusal)
		expect.Equal(t, "lines about code in the process", len(lines), 0)
		refuse("ann\n", "a\x1b")
		expect.Contains(t, "the line", lines[0], `"resource"="pods" "user"="ann\\n" "userAgent"="a\\x1b" "cause"="full"`)

		const minutes = 10
		lines = nil
		for range minutes {
			time.Sleep(time.Minute)
			for i := range 300 {
				refuse("flooder", fmt.Sprint(i))
			}
			refuse("bob", "b")
		}
		all := strings.Join(lines, "\n")
		expect.Equal(t, "lines about the flooder", strings.Count(all, `"flooder"`), minutes)
		expect.Contains(t, "the log", all, `"bob"`)

		lines = nil
		time.Sleep(time.Minute)
		for i := range 10 * linesPerMinute {
			refuse(fmt.Sprint(i), "a")
		}
		expect.AtMost(t, "lines about many users", len(lines), linesPerMinute)
	})
}
