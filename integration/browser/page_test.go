//go:build browser

package browser

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"regexp"
	"strings"
	"sync"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/client-go/dynamic"

	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
	"github.com/crowsnest/crowsnest/example/server"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

const (
	connection = `document.querySelector("#connection").textContent`
	panels     = `[...document.querySelectorAll(".title .badge")].map(b => b.textContent)`
	// snapshotEvents are those since recordEvents that begin or end a snapshot.
	snapshotEvents = `events.filter(type => type === "RESET" || type === "SYNCED").sort()`
)

// rows is an expression for the text of some columns of a table.
func rows(table, columns string) string {
	return fmt.Sprintf(`[...document.querySelectorAll("#%s tbody tr")].map(r => [%s].map(i => r.cells[i].textContent).join(" ")).join(", ")`, table, columns)
}

var ships, harbors = rows("ships", "0,3,4"), rows("harbors", "0,2")

func TestMain(m *testing.M) {
	testenv.CaptureLogs()
	m.Run()
}

func TestLivePage(t *testing.T) {
	etcd, dir, address := testenv.StartEtcd(t), t.TempDir(), testenv.ReserveAddress(t)
	s := start(t, etcd.Transport(), dir, address)
	// This replica makes the changes while the page's own server is down.
	other := start(t, etcd.Transport(), t.TempDir(), testenv.ReserveAddress(t))
	link := s.link()
	page, key, _ := strings.Cut(link, "#key=")
	b := openTab(t, s.ClientConfig().CAFile)
	step := func(name string, f func()) {
		t.Log(name)
		f()
	}

	step("without the link", func() {
		b.do(t, "Page.navigate", params{"url": page})
		b.await(t, connection, "Signed out")
		b.await(t, ships, "")
	})
	step("snapshot", func() {
		b.do(t, "Page.navigate", params{"url": link})
		b.await(t, connection, "Live")
		b.await(t, panels, "Synced,Synced,Current")
		b.await(t, ships, "albatross 12 InHarbor, petrel 4 InHarbor, tern 3 AtSea")
		b.await(t, harbors, "bergen Open, lisbon Open")
		b.await(t, rows("cache", "0,2"), "harbors 2, ships 3")
		b.await(t, "location.href + document.cookie", page)
	})
	step("live changes", func() {
		s.apply(t, v1alpha1.Ships, "gannet", `"spec":{"harbor":"bergen","crew":7},"metadata":{"labels":{"rig":"ketch"},"annotations":{"cargo":"salt cod"}}`)
		s.apply(t, v1alpha1.Harbors, "lisbon", `"spec":{"closed":true}`)
		b.await(t, ships, "albatross 12 InHarbor, gannet 7 InHarbor, petrel 4 HarborClosed, tern 3 AtSea")
		b.await(t, harbors, "bergen Open, lisbon Closed")
		if file := os.Getenv("CROWSNEST_SCREENSHOT"); file != "" {
			b.await(t, rows("cache", "0,2"), "harbors 2, ships 4")
			b.resize(t, 1280, 720)
			b.screenshot(t, file)
		}
	})
	step("markup is text", func() {
		markup := `<img src=x onerror="document.title='ran'"><b>bold</b>` + "\n\ndata: {}"
		quoted, err := json.Marshal(markup)
		expect.NoError(t, err)
		s.apply(t, v1alpha1.Ships, "tern", `"metadata":{"annotations":{"note":`+string(quoted)+`}}`)
		b.await(t, `document.querySelector('[data-key="default/tern"]').cells[6].textContent`, "note="+markup)
		b.await(t, `document.querySelectorAll("main img, main b").length + document.title`, "0Fleet · Crowsnest")
	})

	restart := func(meanwhile func()) {
		b.recordEvents(t)
		s.stop()
		b.await(t, connection, "Reconnecting")
		meanwhile()
		s = start(t, etcd.Transport(), dir, address)
		b.await(t, connection, "Live")
	}
	step("a restart without changes resumes", func() {
		// Only a snapshot or a bookmark leaves a position that is not from before the next server's start.
		b.await(t, "window.old = true", "true")
		b.do(t, "Page.reload", params{})
		b.await(t, "window.old", "undefined")
		b.await(t, panels, "Synced,Synced,Current")
		restart(func() {})
		// A reset would come before this event.
		s.apply(t, v1alpha1.Ships, "tern", `"metadata":{"annotations":{"note":"back"}}`)
		b.await(t, `document.querySelector('[data-key="default/tern"]').cells[6].textContent`, "note=back")
		b.await(t, panels, "Synced,Synced,Current")
		b.await(t, snapshotEvents, "")
	})
	step("a restart after changes resets", func() {
		restart(func() {
			other.delete(t, "petrel")
			other.apply(t, v1alpha1.Ships, "skua", `"spec":{"crew":9}`)
			other.apply(t, v1alpha1.Ships, "tern", `"spec":{"crew":5}`)
			other.apply(t, v1alpha1.Harbors, "cork", `"spec":{}`)
		})
		b.await(t, ships, "albatross 12 InHarbor, gannet 7 InHarbor, skua 9 AtSea, tern 5 AtSea")
		b.await(t, harbors, "bergen Open, cork Open, lisbon Closed")
		b.await(t, snapshotEvents, "RESET,RESET,SYNCED,SYNCED")
		b.await(t, panels, "Synced,Synced,Current")
	})

	b.await(t, `performance.getEntriesByType("resource").filter(r => !r.name.startsWith(location.origin)).length`, "0")
	b.expectNoProblems(t)
	if lines := testenv.Logged(key); len(lines) > 0 {
		t.Errorf("the key is in the log: %q", lines)
	}
}

// recordEvents notes the type of each event on the streams that the page opens from now on.
func (b *tab) recordEvents(t *testing.T) {
	t.Helper()
	b.run(t, `{
		const events = window.events = [];
		window.EventSource = class extends EventSource {
			constructor(url) {
				super(url);
				this.addEventListener("message", message => events.push(JSON.parse(message.data).type));
			}
		};
	}`)
}

type replica struct {
	*server.Server
	client dynamic.Interface
	stop   func()
}

func start(t *testing.T, etcd storagebackend.TransportConfig, dir, address string) *replica {
	t.Helper()
	o := server.NewOptions()
	o.DataDir, o.Recommended.Etcd.StorageConfig.Transport = dir, etcd
	var err error
	o.Recommended.SecureServing.Listener, err = net.Listen("tcp", address)
	expect.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	t.Cleanup(cancel)
	s, err := server.Start(ctx, o)
	expect.NoError(t, err)
	stop := sync.OnceFunc(func() {
		cancel()
		expect.NoError(t, s.Wait())
	})
	t.Cleanup(stop)
	expect.NoError(t, s.WaitReady(ctx))
	config := s.ClientConfig()
	config.QPS = -1
	return &replica{Server: s, client: dynamic.NewForConfigOrDie(config), stop: stop}
}

func (r *replica) link() string {
	return regexp.MustCompile(`https://\S+/live/#\S+`).FindString(r.Welcome())
}

// apply creates or changes an object, given the JSON members to set.
func (r *replica) apply(t *testing.T, resource schema.GroupVersionResource, name, members string) {
	t.Helper()
	kind, namespace := "Harbor", ""
	if resource == v1alpha1.Ships {
		kind, namespace = "Ship", metav1.NamespaceDefault
	}
	object := &unstructured.Unstructured{}
	expect.NoError(t, object.UnmarshalJSON(fmt.Appendf(nil, `{"apiVersion":%q,"kind":%q,%s}`, v1alpha1.GroupVersion, kind, members)))
	object.SetName(name)
	patch, err := object.MarshalJSON()
	expect.NoError(t, err)
	options := metav1.PatchOptions{FieldManager: "test", Force: new(true)}
	_, err = r.client.Resource(resource).Namespace(namespace).Patch(t.Context(), name, types.ApplyPatchType, patch, options)
	expect.NoError(t, err)
}

func (r *replica) delete(t *testing.T, ship string) {
	t.Helper()
	expect.NoError(t, r.client.Resource(v1alpha1.Ships).Namespace(metav1.NamespaceDefault).Delete(t.Context(), ship, metav1.DeleteOptions{}))
}
