//go:build browser

package browser

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
	"github.com/crowsnest/crowsnest/integration/testenv"
)

const (
	// cutOff is the text of the first few elements that reach past the window's edge, or past their own.
	cutOff = `[...document.querySelectorAll("header > *, .title > *, th, td, td *")]
		.filter(e => e.closest("thead")?.clientWidth !== 1) // which is there only for screen readers
		.filter(e => e.getBoundingClientRect().right > document.documentElement.clientWidth || e.scrollWidth > e.clientWidth + 1 && e.clientWidth > 0)
		.slice(0, 3).map(e => e.textContent)`
	// inView tells whether an element is in the window, with nothing over it.
	inView = `(selector => {
		const e = document.querySelector(selector), box = e.getBoundingClientRect();
		return e.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
	})`
	// brokenNumbers are the runs of digits in columns of numbers that lie on more than one line.
	brokenNumbers = `[...document.querySelectorAll("td.number")].flatMap(({firstChild: text}) =>
		[...text.data.matchAll(/[\d.]+/g)].filter(({0: digits, index}) => {
			const range = new Range();
			range.setStart(text, index);
			range.setEnd(text, index + digits.length);
			return range.getClientRects().length > 1;
		}))`
	ownHeading = `getComputedStyle(document.querySelector("#ships td:nth-child(4)"), "::before").content`
)

func TestLongValuesAreReadableAtEveryWidth(t *testing.T) {
	const count = 500
	s := start(t, testenv.StartEtcd(t).Transport(), t.TempDir(), testenv.ReserveAddress(t))
	members := fmt.Sprintf(`"spec":{"crew":12},"metadata":{"labels":{"route":%q},"annotations":{"note":%q}}`, strings.Repeat("l", 60), strings.Repeat("a", 100))
	for i := range count - 4 {
		s.apply(t, v1alpha1.Ships, fmt.Sprintf("ship-%03d", i), members)
	}
	s.apply(t, v1alpha1.Ships, strings.Repeat("b", 200), strings.Replace(members, `"crew"`, `"harbor":"atlantis","crew"`, 1))
	b := openTab(t, s.ClientConfig().CAFile)
	b.do(t, "Page.navigate", params{"url": s.link()})
	b.await(t, `document.querySelector("#ships .summary").textContent`, fmt.Sprint(count, " objects"))
	b.await(t, panels, "Synced,Synced,Current")

	for _, width := range []int{420, 1150, 1280, 1920} {
		t.Log("width", width)
		b.resize(t, width, 800)
		scroll := func(place, to string) {
			b.await(t, "void "+to, "undefined")
			b.await(t, inView+`("#connection")`, "true")
			if dir := os.Getenv("CROWSNEST_LAYOUTS"); dir != "" {
				b.screenshot(t, filepath.Join(dir, fmt.Sprintf("%d-%s.png", width, place)))
			}
		}
		scroll("top", "scrollTo(0, 0)")
		b.await(t, cutOff, "")
		b.await(t, "document.documentElement.scrollWidth <= innerWidth", "true")
		scroll("middle", `document.querySelector('[data-key="default/ship-250"]').scrollIntoView()`)
		b.await(t, inView+`("#ships h2")`, "true")
		b.await(t, inView+`("#ships th:nth-child(4)") || `+ownHeading+` === '"Crew"'`, "true")
		scroll("end", `document.querySelector('nav [href="#cache"]').click()`)
		b.await(t, inView+`("#cache td")`, "true")
	}

	t.Log("the server stops")
	b.resize(t, 420, 800)
	b.await(t, `void document.querySelector('[data-key="default/ship-250"]').scrollIntoView()`, "undefined")
	s.stop()
	b.await(t, connection, "Reconnecting")
	b.await(t, inView+`("#connection")`, "true")
	b.await(t, cutOff, "")
	b.expectNoProblems(t)
}

func TestNumbersStayWholeAtEveryWidth(t *testing.T) {
	s := start(t, testenv.StartEtcd(t).Transport(), t.TempDir(), testenv.ReserveAddress(t))
	s.apply(t, v1alpha1.Ships, "ark", fmt.Sprintf(`"spec":{"harbor":"atlantis","crew":%d}`, math.MaxInt32))
	s.apply(t, v1alpha1.Ships, "liner", `"spec":{"crew":12345}`)
	b := openTab(t, s.ClientConfig().CAFile)
	// The other numbers grow on their way to the page, since no test can write that much.
	b.do(t, "Page.enable", params{})
	b.do(t, "Page.addScriptToEvaluateOnNewDocument", params{"source": `{
		const large = {
			resourceVersion: "9223372036854775807", revision: Number.MAX_SAFE_INTEGER, storedObjects: 12345678, unreadable: 12345,
			watchers: 2000000, laggingWatchers: 1000000, historyEvents: 102400, rebuilds: 12345,
		};
		const parse = JSON.parse;
		JSON.parse = text => parse(text, (key, value) => large[key] ?? value);
		Response.prototype.json = async function() { return JSON.parse(await this.text()) };
	}`})
	b.do(t, "Page.navigate", params{"url": s.link()})
	b.await(t, panels, "Synced,Synced,Current")
	b.await(t, rows("ships", "3,4,7")+`.includes("2147483647 NoSuchHarbor 9223372036854775807")`, "true")
	b.await(t, rows("cache", "3,8")+`.includes("2000000 (1000000 lagging) 9007199254740991")`, "true")

	for _, width := range []int{420, 800, 1121, 1280, 1920} {
		t.Log("width", width)
		b.resize(t, width, 1200)
		if dir := os.Getenv("CROWSNEST_LAYOUTS"); dir != "" {
			b.screenshot(t, filepath.Join(dir, fmt.Sprintf("%d-numbers.png", width)))
		}
		b.await(t, brokenNumbers, "")
		b.await(t, cutOff, "")
	}
	b.expectNoProblems(t)
}
