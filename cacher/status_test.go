package cacher

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"reflect"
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

func TestStatusText(t *testing.T) {
	busy, quiet := ClientLoad{Lists: 90, Bytes: 3 << 30, Watches: 2, Refusals: 7}, ClientLoad{Bytes: 12, Watches: 1}
	got := statusText(Status{
		Memory: MemoryStatus{Entries: 1536},
		Resources: []ResourceStatus{
			{Resource: "pods", Version: "v1", State: StateReady, ListsShared: true, Reduced: "old etcd",
				Objects: 10, Unreadable: 2, UnreadableKeys: []string{"/a", "/b\x1b[2J"}, Watchers: 3, LaggingWatchers: 1, Revision: 42, Memory: MemoryStatus{Entries: 1536}},
			{Group: "x.io", Resource: "crates", Version: "v2", State: StateRebuilding, Cause: "a\tb\nc", Reduced: "old etcd", WhyNotShared: "audited", Rebuilds: 1},
		},
		Clients: []ClientStatus{
			{User: "ann", ClientLoad: busy, Uses: []ClientUse{{UserAgent: "poller/1 (linux)", Resource: "pods", ClientLoad: quiet}}},
			{ClientLoad: quiet, Uses: []ClientUse{{Resource: "crates.x.io", ClientLoad: quiet}}},
		},
	})
	for _, table := range []string{
		`RESOURCE     VERSION  STATE       SHARED  OBJECTS  ENTRIES  WATCHERS  LAGGING  REBUILDS  REVISION
pods         v1       Ready       yes     10       1.5KiB   3         1        0         42
crates.x.io  v2       Rebuilding  no      0        0B       0         0        1         0

RESOURCE        NOTE
crates.x.io/v2  Rebuilding: a\tb\nc
pods/v1         2 unreadable: /a, /b\x1b[2J
(all)           Reduced: old etcd
crates.x.io/v2  Not shared: audited

MEMORY`, `

USER (LAST 5 MIN)  RESOURCE     LISTS  BYTES   WATCHES  REFUSALS  USER AGENT
ann                (all)        90     3.0GiB  2        7         (all)
ann                pods         0      12B     1        0         poller/1 (linux)
-                  crates.x.io  0      12B     1        0         -
`} {
		expect.Contains(t, "the text", string(got), table)
	}
}

func TestMemoryTableHasEveryKind(t *testing.T) {
	expect.Equal(t, "rows", len(memoryTable(MemoryStatus{})[1:]), reflect.TypeFor[MemoryStatus]().NumField())
}

func TestNoteOfManyResourcesNamesAFew(t *testing.T) {
	resources := []ResourceStatus{{Resource: "fine"}}
	for i := range 10 {
		resources = append(resources, ResourceStatus{Resource: fmt.Sprint("r", i), WhyNotShared: "unused"})
	}
	const note = "Not shared: unused"
	expect.Equal(t, "notes", noteTable(resources)[1:], table{{"r0", note}, {"r1", note}, {"r2", note}, {"(7 more)", note}})
}
