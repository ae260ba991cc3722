//go:build browser

package browser

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

const (
	summaries   = `[...document.querySelectorAll(".summary")].map(s => s.textContent)`
	notice      = `document.querySelector("#notice").innerText`
	cacheStates = `[...document.querySelectorAll("#cache tbody .badge")].map(b => b.className + " " + b.textContent)`
	// polls is how often the page has had an answer from the status view.
	polls = `performance.getEntriesByName(location.origin + "/debug/crowsnest").length`
)

// A server with a new data directory has a new key, and revisions that mean something else.
func TestOldTabStartsAfreshOnNewData(t *testing.T) {
	for name, seesRefusal := range map[string]bool{"after a 401": true, "signed in before it noticed": false} {
		t.Run(name, func(t *testing.T) {
			oldDir, newDir, address := t.TempDir(), t.TempDir(), testenv.ReserveAddress(t)
			s := start(t, testenv.StartEtcd(t).Transport(), oldDir, address)
			b := openTab(t, s.ClientConfig().CAFile)
			b.do(t, "Page.navigate", params{"url": s.link()})
			s.apply(t, v1alpha1.Ships, "old", `"spec":{"crew":1}`)
			b.await(t, ships, "albatross 12 InHarbor, old 1 AtSea, petrel 4 InHarbor, tern 3 AtSea")
			offline := func(on bool) {
				b.do(t, "Network.emulateNetworkConditions", params{"offline": on, "latency": 0, "downloadThroughput": -1, "uploadThroughput": -1})
			}
			b.do(t, "Network.enable", params{})
			s.stop()
			b.await(t, connection, "Reconnecting")
			offline(true)

			// The browser trusts one certificate.
			for _, file := range []string{"server.crt", "server.key"} {
				expect.NoError(t, os.Rename(filepath.Join(oldDir, file), filepath.Join(newDir, file)))
			}
			etcd := testenv.StartEtcd(t)
			s = start(t, etcd.Transport(), newDir, address)
			s.apply(t, v1alpha1.Ships, "new", `"spec":{"crew":2}`)
			etcd.WriteElsewhere(10) // past the tab's revision
			if seesRefusal {
				offline(false)
				b.await(t, connection, "Signed out")
				b.await(t, ships, "")
			}
			another := b.newTab(t)
			another.do(t, "Page.navigate", params{"url": s.link()})
			another.await(t, connection, "Live")
			b.do(t, "Page.bringToFront", params{})
			offline(false)
			b.await(t, connection, "Live")
			b.await(t, ships, "albatross 12 InHarbor, new 2 AtSea, petrel 4 InHarbor, tern 3 AtSea")
			b.expectNoProblems(t)
		})
	}
}

// The stream stays open without the cookie, so only the status view tells.
func TestLosingTheCookieSignsOut(t *testing.T) {
	s := start(t, testenv.StartEtcd(t).Transport(), t.TempDir(), testenv.ReserveAddress(t))
	b := openTab(t, s.ClientConfig().CAFile)
	b.do(t, "Page.navigate", params{"url": s.link()})
	b.await(t, panels, "Synced,Synced,Current")
	b.run(t, `window.said = new Set(); new MutationObserver(() => said.add(`+connection+`)).observe(document.querySelector("#connection"), {childList: true})`)

	b.do(t, "Network.clearBrowserCookies", params{})
	b.await(t, connection, "Signed out")
	b.await(t, "[...said]", "Signed out")
	b.await(t, notice+`.includes("not signed in")`, "true")
	b.await(t, panels, "Waiting,Waiting,Waiting")
	b.await(t, `document.querySelectorAll("tbody tr").length`, "0")

	t.Log("another tab signs in")
	another := b.newTab(t)
	another.do(t, "Page.navigate", params{"url": s.link()})
	another.await(t, connection, "Live")
	b.do(t, "Page.bringToFront", params{})
	b.await(t, connection, "Live")
	b.await(t, ships, "albatross 12 InHarbor, petrel 4 InHarbor, tern 3 AtSea")
	b.expectNoProblems(t)
}

func TestCacheSectionAgreesWithItsRows(t *testing.T) {
	s := start(t, testenv.StartEtcd(t).Transport(), t.TempDir(), testenv.ReserveAddress(t))
	b := openTab(t, s.ClientConfig().CAFile)
	page, _, _ := strings.Cut(s.link(), "#")
	// A page that is signed out asks for no status of its own.
	b.do(t, "Page.navigate", params{"url": page})
	b.await(t, connection, "Signed out")
	for state, want := range map[cacher.State]string{
		cacher.StateReady: "badge good Current", cacher.StateUncached: "badge good Current",
		cacher.StateFilling: "badge wait Behind", cacher.StateRebuilding: "badge wait Behind",
		cacher.StateResuming: "badge wait Behind", cacher.StateLagging: "badge wait Behind",
	} {
		status, err := json.Marshal(cacher.Status{
			Memory:    cacher.MemoryStatus{Budget: 4096, Entries: 1 << 20, Decoded: 1 << 20, History: 1024, Shared: 1024},
			Resources: []cacher.ResourceStatus{{Resource: "harbors", State: cacher.StateReady}, {Resource: "ships", State: state}},
		})
		expect.NoError(t, err)
		b.run(t, `import("./status.js").then(({showStatus}) => {
			showStatus(`+string(status)+`);
			const badge = document.querySelector("#cache .title .badge");
			window.shown = [`+rows("cache", "0,1")+`, badge.className + " " + badge.textContent, `+summaries+`[2]].join("; ");
		})`)
		b.await(t, "shown", fmt.Sprintf("harbors Ready, ships %s; %s; 2.0 KiB of a 4.0 KiB budget", state, want))
	}
	b.expectNoProblems(t)
}

func TestPageSaysWhatItKnows(t *testing.T) {
	proxy := testenv.StartProxy(t, testenv.StartEtcd(t).Members[0])
	s := start(t, proxy.Transport(), t.TempDir(), testenv.ReserveAddress(t))
	origin, _, _ := strings.Cut(s.link(), "/live/")
	b := openTab(t, s.ClientConfig().CAFile)

	t.Log("signed out")
	for _, path := range []string{"/", "/live"} {
		b.do(t, "Page.navigate", params{"url": origin + path})
		b.await(t, "location.pathname + "+connection, "/live/Signed out")
	}
	b.await(t, summaries, ",,")
	b.do(t, "Page.navigate", params{"url": origin + "/live/#key=wrong"})
	b.await(t, connection, "Key refused")
	b.await(t, notice+`.includes("refused the key")`, "true")

	t.Log("a quiet page is not announced again")
	b.do(t, "Page.navigate", params{"url": s.link()})
	b.await(t, connection, "Live")
	b.await(t, `document.querySelector("#notice").hidden`, "true")
	b.await(t, `window.writes = 0, window.from = `+polls+`, new MutationObserver(() => writes++).observe(document.querySelector("[role=status]"),
		{childList: true, characterData: true, attributes: true, subtree: true}), writes`, "0")
	b.await(t, polls+" >= from + 2", "true")
	b.await(t, "writes", "0")

	t.Log("a finalizer")
	s.apply(t, v1alpha1.Ships, "tern", `"metadata":{"finalizers":["example.com/unload"]}`)
	s.delete(t, "tern")
	b.await(t, rows("ships", "0"), "albatross, petrel, tern Deleting held by example.com/unload")

	t.Log("etcd is frozen")
	frozen, thaw := context.WithCancel(t.Context())
	defer thaw()
	proxy.InterceptRanges(func(ctx context.Context, _ *pb.RangeRequest, _ int) error {
		select {
		case <-ctx.Done():
		case <-frozen.Done():
		}
		return ctx.Err()
	})
	b.await(t, connection, "Behind etcd")
	b.await(t, panels, "Stale,Stale,Behind")
	b.await(t, cacheStates+`.includes("badge wait Lagging")`, "true")
	thaw()
	b.await(t, connection, "Live")
	b.await(t, cacheStates, "badge good Ready,badge good Ready")
	b.await(t, panels, "Synced,Synced,Current")

	t.Log("the server is stopped")
	s.stop()
	b.await(t, connection, "Reconnecting")
	b.await(t, cacheStates, "badge plain Unknown,badge plain Unknown")
	b.expectNoProblems(t)
}
