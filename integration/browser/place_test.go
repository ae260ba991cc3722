//go:build browser

package browser

import (
	"fmt"
	"strings"
	"testing"

	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
	"github.com/crowsnest/crowsnest/integration/testenv"
)

const (
	nextFrame = `new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(resolve)))`
	// logbook is a long annotation, in a box that scrolls.
	logbook = `[...document.querySelectorAll('[data-key="default/ship-20"] .pair')].find(p => p.textContent.startsWith("log="))`
	// place is where the reader is: the selection, the focus, and the scroll positions of the box and the window.
	place = `[getSelection(), document.activeElement === ` + logbook + `, ` + logbook + `.scrollTop,
		Math.abs(` + logbook + `.closest("tr").getBoundingClientRect().top - rowTop) < 2]`
)

func TestUpdatesKeepTheReadersPlace(t *testing.T) {
	for _, width := range []int{420, 1280} {
		t.Run(fmt.Sprint(width), func(t *testing.T) {
			etcd, dir, address := testenv.StartEtcd(t), t.TempDir(), testenv.ReserveAddress(t)
			s := start(t, etcd.Transport(), dir, address)
			for i := range 40 {
				s.apply(t, v1alpha1.Ships, fmt.Sprintf("ship-%02d", i), `"spec":{}`)
			}
			log := strings.Repeat("calm\n", 10) + "whale\n" + strings.Repeat("calm\n", 30)
			annotate := func(ship, annotations string) {
				s.apply(t, v1alpha1.Ships, ship, `"metadata":{"annotations":{`+annotations+`}}`)
			}
			annotate("ship-20", fmt.Sprintf(`"log":%q`, log))
			b := openTab(t, s.ClientConfig().CAFile)
			b.resize(t, width, 600)
			b.do(t, "Page.navigate", params{"url": s.link()})
			b.await(t, panels, "Synced,Synced,Current")
			b.await(t, ships+`.includes("Unknown")`, "false")

			// The reader's row is the first below the headings, which hide the one before it.
			b.run(t, `{
				const box = `+logbook+`, row = box.closest("tr"), from = box.textContent.indexOf("whale");
				const bottom = selector => document.querySelector(selector).getBoundingClientRect().bottom;
				row.scrollIntoView();
				scrollBy(0, row.getBoundingClientRect().top - bottom(innerWidth > 1120 ? "#ships th" : "#ships .title") + 4);
				box.focus({preventScroll: true});
				box.scrollTop = 150;
				getSelection().setBaseAndExtent(box.firstChild, from, box.firstChild, from + "whale".length);
				window.rowTop = row.getBoundingClientRect().top;
			}`+nextFrame)
			stays := func(change, shown string) {
				t.Helper()
				t.Log(change)
				b.await(t, `document.querySelector("#ships").textContent.includes("`+shown+`")`, "true")
				b.run(t, nextFrame)
				b.await(t, place, "whale,true,150,true")
			}
			stays("nothing has changed", "whale")

			s.apply(t, v1alpha1.Ships, "ship-20", fmt.Sprintf(`"spec":{"crew":7777},"metadata":{"annotations":{"log":%q}}`, log))
			stays("another cell of the row changes", "7777")
			annotate("ship-20", fmt.Sprintf(`"cargo":"tea","log":%q`, log))
			stays("an annotation comes before the reader's", "cargo=tea")
			annotate("ship-20", fmt.Sprintf(`"log":%q`, log+"storm"))
			stays("that one goes, and the reader's grows", "storm")
			annotate("ship-19", fmt.Sprintf(`"note":%q`, strings.Repeat("fog\n", 5)))
			stays("the row under the headings grows", "fog")
			s.delete(t, "ship-01")
			s.delete(t, "ship-02")
			s.apply(t, v1alpha1.Ships, "auk", `"spec":{}`)
			stays("rows above come and go", "auk")

			b.recordEvents(t)
			s.stop()
			b.await(t, connection, "Reconnecting")
			etcd.WriteElsewhere(1)
			s = start(t, etcd.Transport(), dir, address)
			b.await(t, snapshotEvents, "RESET,RESET,SYNCED,SYNCED")
			stays("a new snapshot comes", "whale")

			t.Log("the cache's status changes")
			b.await(t, rows("cache", "0,2"), "harbors 2, ships 42")
			b.run(t, `getSelection().selectAllChildren(document.querySelector("#cache tbody tr:last-child td"))`)
			s.delete(t, "auk")
			b.await(t, rows("cache", "0,2"), "harbors 2, ships 41")
			b.await(t, "getSelection()", "ships")
			b.expectNoProblems(t)
		})
	}
}
