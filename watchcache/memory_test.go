package watchcache

import (
	"encoding/base64"
	"fmt"
	"io"
	"math/rand/v2"
	goruntime "runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"k8s.io/apimachinery/pkg/runtime"
)

// noisy returns a thing of about size bytes that no packing can shrink.
func noisy(path string, size int) *thing {
	noise := make([]byte, size*3/4)
	for i := range noise {
		noise[i] = byte(rand.Uint32())
	}
	o := newThing(path, "n=noisy")
	o.Annotations = map[string]string{"noise": base64.StdEncoding.EncodeToString(noise)}
	return o
}

func withBudget(limit int64) Config {
	config := testConfig()
	config.Budget = NewBudget(limit, 30*time.Second)
	return config
}

// alive counts the entries that anything still refers to.
func alive(entries []weak.Pointer[Entry]) int {
	goruntime.GC()
	return len(slices.DeleteFunc(slices.Clone(entries), func(e weak.Pointer[Entry]) bool { return e.Value() == nil }))
}

// rewrite writes one noisy thing n times, calls after each time, and returns the versions.
func (f *fixture) rewrite(n, size int, after func()) (versions []weak.Pointer[Entry]) {
	for range n {
		o := noisy("ns/noisy", size)
		f.put(o)
		versions = append(versions, weak.Make(f.Snapshot().Get(keyOf(o))))
		after()
	}
	return versions
}

func TestNothingKeepsAnEntryThatHistoryHasLetGo(t *testing.T) {
	for name, client := range map[string]func(*fixture) (afterEachWrite func()){
		"frames": func(f *fixture) func() { return func() { (&encoder{}).send(f.t, "metadata", f.all()) } },
		"lists":  func(f *fixture) func() { return func() { f.Borrow(f.all()).Return() } },
		"pages":  func(f *fixture) func() { return func() { f.Keep(f.Snapshot()) } },
		"stalled watches": func(f *fixture) func() {
			return func() { f.watch(WatchRequest{After: f.Snapshot().revision}) }
		},
		"stalled watch-lists": func(f *fixture) func() { return func() { f.watch(WatchRequest{Initial: true}) } },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := start(t, withBudget(2<<20), 0)
				versions := f.rewrite(200, 256<<10, client(f))
				time.Sleep(3 * maxTick)
				synctest.Wait()
				if got, events := alive(versions), f.Stats().HistoryEvents; got > events+1 || events > 12 {
					t.Errorf("%d versions are alive, with %d events in history", got, events)
				}
			})
		})
	}
}

func TestUnchangedNeighboursKeepNoReplacedEntry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := testConfig()
		config.HistoryMaxEvents, config.Indexes = 10, []string{"l:n", "f:node"}
		f := start(t, config, 2000)
		var versions []weak.Pointer[Entry]
		for i := range 2000 {
			if o := newThing(fmt.Sprintf("ns/%04d", i), ""); i/40%2 == 0 {
				versions = append(versions, weak.Make(f.Snapshot().Get(keyOf(o))))
				f.put(o)
			}
		}
		time.Sleep(3 * maxTick)
		synctest.Wait()
		if got, events := alive(versions), f.Stats().HistoryEvents; got > events || events > config.HistoryMaxEvents {
			t.Errorf("%d replaced versions are alive, with %d events in history", got, events)
		}
	})
}

func TestEventsAreWithdrawnOnlyFromAStalledClientThatHistoryHasPassed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, withBudget(2<<20), 0)
		paused, stalled := f.watch(WatchRequest{After: 1}), f.watch(WatchRequest{After: 1})
		f.rewrite(4, 128<<10, func() {})
		time.Sleep(time.Minute)
		if got := drain(paused); len(got) != 4 {
			t.Fatalf("within history, a paused client got %q", got)
		}
		taken := (<-stalled.ResultChan()).Object.(runtime.CacheableObject)
		f.rewrite(30, 128<<10, func() { drain(paused) })
		time.Sleep(3 * maxTick)
		expect(t, drain(stalled), "ERROR 410", "closed")
		expect(t, drain(paused))
		if err := taken.CacheEncode("json", (&encoder{}).encode, io.Discard); err != nil {
			t.Errorf("an event from before the withdrawal: %v", err)
		}
		// This is what is left if the client takes an event in the middle of the withdrawal.
		stalled.voided.Store(true)
		if taken.CacheEncode("json", (&encoder{}).encode, io.Discard) == nil {
			t.Error("an event that may follow a gap was encoded")
		}
	})
}

func TestAnIdleCacheGivesWayToABusyOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := withBudget(8 << 20)
		config.HistoryMinEvents = 100
		for range 100 {
			start(t, config, 0).churn(1)
		}
		idle, busy := start(t, config, 0), start(t, config, 0)
		idle.rewrite(100, 128<<10, func() {})
		busy.rewrite(1000, 4<<10, func() {})
		if i, b := idle.Stats(), busy.Stats(); b.HistoryEvents < 600 || i.HistoryBytes > 5<<20 || config.Budget.ledger.Used() > 8<<20 {
			t.Errorf("idle: %+v\nbusy: %+v", i, b)
		}
	})
}

func TestAPromptWatcherGetsARevisionLargerThanTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, withBudget(1<<20), 0)
		var things []*thing
		for i := range 1000 {
			things = append(things, noisy(fmt.Sprint("ns/", i), 4<<10))
		}
		f.put(things...)
		time.Sleep(bulkPause + maxRest)
		w := f.watch(WatchRequest{After: 2})
		var deletions []Change
		for _, e := range f.all() {
			deletions = append(deletions, Change{Key: e.key, Revision: 3})
		}
		f.apply(3, deletions...)
		f.churn(1)
		if got := drain(w); len(got) != 1001 {
			t.Errorf("%d events, ending in %q", len(got), lastOf(got, 2))
		}
		time.Sleep(bulkPause + maxRest)
		if used := f.config.Budget.ledger.Used(); used > 1<<20 {
			t.Errorf("%d bytes are held afterwards", used)
		}
	})
}

func TestIndexesAndOldSnapshotsGiveWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const things = 2000
		config := withBudget(indexBytes(things) * 3 / 2)
		f := start(t, config, things)
		f.Index(selectorOf(t, prefix, "n=1"))
		if got := f.Stats(); got.Indexes != 1 || got.IndexBytes != indexBytes(things) {
			t.Fatalf("with room: %+v", got)
		}
		for range maxKept {
			f.Keep(f.Snapshot())
			f.churn(20)
		}
		time.Sleep(2 * maxTick)
		if got := f.Stats(); got.SnapshotBytes == 0 || got.Indexes+int(got.IndexBytes) > 0 || config.Budget.ledger.Used() > config.Budget.ledger.Limit() {
			t.Errorf("without: %+v", got)
		}
		if f.Index(selectorOf(t, prefix, "n=1")); f.Stats().Indexes > 0 {
			t.Error("an index was built that does not fit")
		}
	})
}

func TestWhatOldSnapshotsCost(t *testing.T) {
	pins := []pin{{position: 100}, {position: 90}, {position: 90, own: 5}, {position: 0, shed: -9000}}
	prices := pinPrices{perEvent: 10, whole: 500, indexes: 70}
	for target, want := range map[int64][2]int64{0: {1, 0}, 104: {2, 100}, 105: {3, 105}, 1000: {4, 675}} {
		if n, cost := prices.affordable(pins, pin{position: 100}, target); [2]int64{int64(n), cost} != want {
			t.Errorf("within %d: %d pins for %d bytes, want %v", target, n, cost, want)
		}
	}
}

func TestAnObjectThatHardlyPacksIsHeldOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, testConfig(), 0)
		for i := range 100 {
			f.put(noisy(fmt.Sprint("ns/", i), 10<<10))
		}
		f.Borrow(f.all()).Return()
		if got := f.Stats(); got.DecodedBytes > got.EntryBytes/10 {
			t.Errorf("after a list: %+v", got)
		}
	})
}

func TestEventsThatHistoryHasAreNotWithdrawnFromBehindABookmark(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, withBudget(2<<20), 0)
		f.rewrite(30, 128<<10, func() {})
		w := f.watch(WatchRequest{Initial: true, EndBookmark: true, Selector: selectorOf(t, prefix, "n=noisy")})
		<-w.ResultChan()
		f.rewrite(2, 128<<10, func() {})
		time.Sleep(5 * maxTick)
		if got := drain(w); len(got) != 3 || got[0] != "END 31" {
			t.Errorf("got %q", got)
		}
	})
}

func TestARequestsBookmarksStandBehindNoEvent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, testConfig(), 2)
		w, err := f.Watch(overHTTP(t), WatchRequest{Selector: f.Everything(), Initial: true, EndBookmark: true, Bookmarks: true})
		if err != nil {
			t.Fatal(err)
		}
		for _, bookmark := range []string{"END", "BOOKMARK"} {
			time.Sleep(2 * f.config.BookmarkInterval)
			synctest.Wait()
			if got := drain(w); len(got) != 2 {
				t.Fatalf("before %s: %q", bookmark, got)
			}
			time.Sleep(2 * maxTick)
			if got := drain(w); len(got) == 0 || !strings.HasPrefix(got[0], bookmark) {
				t.Fatalf("got %q, want %s", got, bookmark)
			}
			f.churn(2)
		}
	})
}

func TestATricklingClientLosesItsBacklog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, withBudget(2<<20), 0)
		w := f.watch(WatchRequest{After: 1})
		versions := f.rewrite(200, 128<<10, func() {})
		for deadline := time.Now().Add(tricklingAfter + 3*maxTick); time.Now().Before(deadline); time.Sleep(stalledAfter / 2) {
			<-w.ResultChan()
		}
		if got, events := alive(versions), f.Stats().HistoryEvents; got > events+1 {
			t.Errorf("%d versions are alive, with %d events in history", got, events)
		}
		goruntime.KeepAlive(w)
	})
}

func TestManyLightBacklogsStayWithinTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const budget, size = 8 << 20, 8 << 10
		f := start(t, withBudget(budget), 0)
		var versions []weak.Pointer[Entry]
		for i := range 1000 {
			o := noisy(fmt.Sprint("ns/", i), size)
			f.watch(WatchRequest{After: f.Snapshot().revision, Selector: selectorOf(t, prefix, fmt.Sprint("n=", i))})
			o.Labels["n"] = fmt.Sprint(i)
			f.put(o)
			versions = append(versions, weak.Make(f.Snapshot().Get(keyOf(o))))
			f.put(newThing(fmt.Sprint("ns/", i), fmt.Sprint("n=", i)))
		}
		f.rewrite(100, 128<<10, func() {})
		time.Sleep(3 * maxTick)
		synctest.Wait()
		if got, charged := alive(versions), f.Stats().SnapshotBytes; int64(got*size) > budget/8+charged || f.config.Budget.ledger.Used() > budget {
			t.Errorf("paused clients keep %d versions alive, for %d bytes of the budget", got, charged)
		}
		time.Sleep(f.config.HistoryWindow)
		synctest.Wait()
		if got := alive(versions); got*size > budget/8 {
			t.Errorf("stalled clients keep %d versions alive", got)
		}
	})
}

func TestOldSnapshotsPayForWhatTheyAloneHold(t *testing.T) {
	const things = 2000
	for name, hold := range map[string]func(*fixture){
		"a dropped index": func(f *fixture) {
			f.Index(selectorOf(f.t, prefix, "n=1"))
			f.Keep(f.Snapshot())
			f.dropIndexes(f.indexer.leastWantedFirst(f.Snapshot().indexes)...)
		},
		"nodes copied in going back": func(f *fixture) {
			f.churn(100)
			for revision := range int64(maxKept) {
				f.Keep(f.At(2 + revision))
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := start(t, testConfig(), things)
				hold(f)
				time.Sleep(2 * maxTick)
				if got := f.Stats().SnapshotBytes; got < indexBytes(things) {
					t.Errorf("%d bytes are charged", got)
				}
			})
		})
	}
}

func TestBackfilledCopiesAreCharged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = 64 << 10
		f := start(t, testConfig(), 0)
		o := noisy("ns/gone", size)
		f.Backfill([]Change{{Key: keyOf(o), Revision: 1, Created: true, Entry: f.entry(o, 1)}}, 0, 1)
		if got := f.Stats().HistoryBytes; got < size/2 {
			t.Errorf("history is charged %d bytes", got)
		}
	})
}
