package cacher

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"reflect"
	"strings"
	"testing"
	"time"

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

func TestJSONOpensWithTheSummary(t *testing.T) {
	response := httptest.NewRecorder()
	cacherWith(t).StatusHandler().ServeHTTP(response, httptest.NewRequest(http.MethodGet, StatusPath, nil))
	expect.Equal(t, "the first words", strings.Fields(response.Body.String())[:5], []string{"{", `"summary":`, "{", `"healthy":`, "true,"})
}

func TestParameterAll(t *testing.T) {
	const brief, full = "For all details", "\nMEMORY "
	for query, want := range map[string]struct {
		status int
		part   string
	}{
		"": {200, brief}, "&all=false": {200, brief}, "&all": {200, full}, "&all=true": {200, full}, "&all=1": {200, full},
		"&all=yes%0A": {400, `all must be true or false, got "yes\n"`},
	} {
		response := httptest.NewRecorder()
		cacherWith(t).StatusHandler().ServeHTTP(response, httptest.NewRequest(http.MethodGet, StatusPath+"?format=text"+query, nil))
		expect.Equal(t, "the status for "+query, response.Code, want.status)
		expect.Contains(t, "the answer to "+query, response.Body.String(), want.part)
	}
}

func TestReleasedTypesStayComparable(t *testing.T) {
	for _, released := range []reflect.Type{reflect.TypeFor[MemoryStatus](), reflect.TypeFor[ClientLoad](), reflect.TypeFor[ClientUse]()} {
		expect.Equal(t, released.Name()+" is comparable", released.Comparable(), true)
	}
}

var viewedAt = time.Unix(1e9, 0)

func readyResource(name string, objects int, stored, held int64) ResourceStatus {
	return ResourceStatus{Resource: name, Version: "v1", State: StateReady, WhyNotShared: "unused", Revision: 42,
		Objects: objects, StoredObjects: new(int64(objects)), StoredBytes: stored, Memory: MemoryStatus{Entries: held}}
}

// healthyServer has uncached events and two stores of another resource, as a kube-apiserver does.
func healthyServer() Status {
	events := ResourceStatus{Resource: "events", Version: "v1", State: StateUncached, StoredObjects: new(int64(995)), CountedAt: viewedAt.Add(-40 * time.Second)}
	scalers := readyResource("scalers", 7, 2<<20, 1<<20)
	scalers.Watchers = 2
	status := Status{
		Summary: Summary{
			Healthy: true, Caches: 58, Objects: 5082, StoredBytes: 30 << 20, HeldBytes: 8 << 20,
			Process: ProcessMemory{InUse: 70 << 20, PeakInUse: 90 << 20, Runtime: 150 << 20, Resident: 240 << 20},
			Advice:  MemoryAdvice{GoMemLimit: 448 << 20, ContainerLimit: 608 << 20, Budget: 112 << 20},
		},
		Memory:    MemoryStatus{Budget: 1 << 30, Entries: 8 << 20, Decoded: 9 << 20, History: 1 << 20, Shared: 2 << 20},
		Resources: []ResourceStatus{events, readyResource("pods", 5000, 23<<20, 5<<20), scalers, scalers},
	}
	for i := range 55 {
		status.Resources = append(status.Resources, readyResource(fmt.Sprint("small", i), 1, 500, 600))
	}
	for i := range int64(7) {
		load := ClientLoad{Writes: 1000 >> i}
		status.Clients = append(status.Clients, ClientStatus{User: fmt.Sprint("user", i), ClientLoad: load, Uses: []ClientUse{{UserAgent: "a/1", Resource: "pods", ClientLoad: load}}})
	}
	return status
}

func TestTextOfAHealthyServerIsBrief(t *testing.T) {
	expect.Equal(t, "the text", string(statusText(healthyServer(), false, viewedAt)), `Health:     OK. 58 of 58 caches ready.
Cached:     5082 objects, stored in 30.0MiB and held in 8.0MiB. Beside them, 3.0MiB of a budget of 1.0GiB is used.
Uncached:   events: 995 (counted 40s ago).
Process:    70.0MiB in use, and 90.0MiB at the peak. Go has 150.0MiB with its garbage, and 240.0MiB is resident.
Limits:     GOMEMLIMIT is not set. No container limit was found.
Would fit:  GOMEMLIMIT=448MiB in a container of 608Mi, for the load seen so far and a full budget of 112Mi.

RESOURCE  VERSION  STATE  OBJECTS  STORED   HELD    WATCHERS  REBUILDS  REVISION
pods      v1       Ready  5000     23.0MiB  5.0MiB  0         0         42
scalers   v1       Ready  7        2.0MiB   2.0MiB  4         0         42

USER (LAST 5 MIN)  LISTS  WRITES  BYTES  WATCHES  REFUSALS  TOP RESOURCE  USER AGENT
user0              0      1000    0B     0        0         pods          a/1
user1              0      500     0B     0        0         pods          a/1
user2              0      250     0B     0        0         pods          a/1
user3              0      125     0B     0        0         pods          a/1
user4              0      62      0B     0        0         pods          a/1

Not shown: 56 healthy resources and lighter users. For all details, ask for ?format=text&all=true
`)
}

func TestTextWithAllHasEachResourceOnce(t *testing.T) {
	text := string(statusText(healthyServer(), true, viewedAt))
	for start, want := range map[string]int{"events ": 1, "scalers ": 1, "small54 ": 1, "user6 ": 1, "MEMORY ": 1, "Not shown": 0} {
		expect.Equal(t, "lines that start with "+start, strings.Count(text, "\n"+start), want)
	}
	expect.Contains(t, "the text", text, "Uncached  995 (counted 40s ago)  -")
}

func TestTextOfTrouble(t *testing.T) {
	busy, quiet := ClientLoad{Lists: 90, Bytes: 3 << 30, Watches: 2, Refusals: 7, Writes: 4}, ClientLoad{Bytes: 12, Watches: 1}
	status := Status{
		Summary: Summary{Problems: []string{"one", "two"}},
		Resources: []ResourceStatus{
			{Resource: "pods", Version: "v1", State: StateReady, ListsShared: true, Reduced: "old etcd", Objects: 10, StoredObjects: new(int64(10)), StoredBytes: 4096,
				Unreadable: 2, UnreadableKeys: []string{"/a", "/b\x1b[2J"}, Watchers: 3, LaggingWatchers: 1, Revision: 42, Memory: MemoryStatus{Entries: 1536}},
			{Group: "x.io", Resource: "crates", Version: "v2", State: StateRebuilding, Cause: "a\tb\nc", Reduced: "old etcd", WhyNotShared: "differed", SharingStopped: true, Rebuilds: 1},
		},
		Clients: []ClientStatus{
			{User: "ann", ClientLoad: busy, Uses: []ClientUse{{UserAgent: "poller/1 (linux)", Resource: "pods", ClientLoad: quiet}}},
			{ClientLoad: quiet, Uses: []ClientUse{{Resource: "crates.x.io", ClientLoad: quiet}}},
		},
	}
	for all, clients := range map[bool]string{false: `
USER (LAST 5 MIN)  LISTS  WRITES  BYTES   WATCHES  REFUSALS  TOP RESOURCE  USER AGENT
ann                90     4       3.0GiB  2        7         pods          poller/1 (linux)
-                  0      0       12B     1        0         crates.x.io   -

For all details`, true: `
USER (LAST 5 MIN)  LISTS  WRITES  BYTES   WATCHES  REFUSALS  RESOURCE     USER AGENT
ann                90     4       3.0GiB  2        7         (all)        (all)
ann                0      0       12B     1        0         pods         poller/1 (linux)
-                  0      0       12B     1        0         crates.x.io  -
`} {
		for _, part := range []string{"Health:     NOT OK. one; two. 1 rebuild since the start. Some run in a reduced mode: see the notes.\n", clients, `
RESOURCE     VERSION  STATE       OBJECTS      STORED  HELD    WATCHERS       REBUILDS  REVISION
pods         v1       Ready       10           4.0KiB  1.5KiB  3 (1 lagging)  0         42
crates.x.io  v2       Rebuilding  not counted  -       -       0              1         -

RESOURCE        NOTE
crates.x.io/v2  Rebuilding: a\tb\nc
pods/v1         2 unreadable: /a, /b\x1b[2J
(all)           Reduced: old etcd
crates.x.io/v2  Shared bytes are not in use: differed
`} {
			expect.Contains(t, "the text", string(statusText(status, all, viewedAt)), part)
		}
	}
}

func TestBriefViewHasAllTheUnwellAndTheLargestFew(t *testing.T) {
	var resources []ResourceStatus
	for i := range int64(8) {
		resources = append(resources, readyResource(fmt.Sprint("large", i), 1, largeBytes+i, 0))
	}
	resources = append(resources, readyResource("unpacked", 1, 0, 2*largeBytes),
		ResourceStatus{Resource: "rebuilt", State: StateReady, Rebuilds: 1}, ResourceStatus{Resource: "slow", State: StateReady, LaggingWatchers: 1},
		ResourceStatus{Resource: "behind", State: StateLagging})
	var names []string
	for _, r := range notable(resources) {
		names = append(names, r.Resource)
	}
	expect.Equal(t, "resources", names, []string{"slow", "behind", "unpacked", "large7", "large6", "large5", "large4"})
}

func TestLimitsLine(t *testing.T) {
	for limits, want := range map[[2]int64]string{
		{0, 0}:     "GOMEMLIMIT is not set. No container limit was found.",
		{200, 0}:   "GOMEMLIMIT is 200B, and Go has 50% of that. No container limit was found.",
		{0, 500}:   "GOMEMLIMIT is not set. The container's limit is 500B, and 30% of that is resident.",
		{800, 500}: "GOMEMLIMIT is 800B, and Go has 12% of that. The container's limit is 500B, and 30% of that is resident. GOMEMLIMIT is above it, and so protects nothing.",
	} {
		expect.Equal(t, fmt.Sprint(limits), limitsLine(ProcessMemory{Runtime: 100, Resident: 150, GoMemLimit: limits[0], ContainerLimit: limits[1]}), want)
	}
}

func TestAdviceDuringAFillSaysSo(t *testing.T) {
	expect.Contains(t, "the advice", adviceLine(MemoryAdvice{}, []ResourceStatus{{State: StateFilling}}), "still filling")
}

func TestMemoryTableHasEveryKind(t *testing.T) {
	expect.Equal(t, "rows", len(memoryTable(MemoryStatus{})[1:]), reflect.TypeFor[MemoryStatus]().NumField())
}

func TestNoteOfManyResourcesNamesAFew(t *testing.T) {
	resources := []ResourceStatus{{Resource: "fine"}}
	for i := range 10 {
		resources = append(resources, ResourceStatus{Resource: fmt.Sprint("r", i), WhyNotShared: "unused"})
	}
	const note = "Shared bytes are not in use: unused"
	expect.Equal(t, "notes", noteTable(resources, true)[1:], table{{"r0", note}, {"r1", note}, {"r2", note}, {"(7 more)", note}})
}
