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

	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/watchcache/internal/things"
)

// noisy returns a thing of about size bytes that no packing can shrink.
func noisy(path string, size int) *thing {
	noise := make([]byte, size*3/4)
	for i := range noise {
		noise[i] = byte(rand.Uint32())
	}
	o := things.New(path, "n=noisy")
	o.Annotations = map[string]string{"noise": base64.StdEncoding.EncodeToString(noise)}
	return o
}

// putNoisy creates n objects in one revision.
func (f *fixture) putNoisy(n, size int) (objects []*thing) {
	for i := range n {
		objects = append(objects, noisy(fmt.Sprint("ns/", i), size))
	}
	f.put(objects...)
	return objects
}

func withBudget(limit int64) Config {
	config := testConfig()
	config.Budget = memory.NewBudget(limit)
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
		versions = append(versions, weak.Make(f.Snapshot().Get(things.Key(o))))
		after()
	}
	return versions
}

func TestNothingKeepsAnEntryThatHistoryHasLetGo(t *testing.T) {
	for name, client := range map[string]func(*fixture) (afterEachWrite func()){
		"frames": func(f *fixture) func() {
			w := f.watch(WatchRequest{After: 1})
			return func() {
				(&encoder{}).send(f.t, "metadata", []runtime.CacheableObject{(<-w.ResultChan()).Object.(runtime.CacheableObject)})
			}
		},
		"lists": func(f *fixture) func() { return func() { f.borrow(f.all()) } },
		"pages": func(f *fixture) func() { return func() { f.Keep(f.Snapshot()) } },
		"stalled watches": func(f *fixture) func() {
			return func() { f.watch(WatchRequest{After: f.Snapshot().Revision()}) }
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
		config.History.MaxEvents, config.Indexes = 10, []string{"l:n", "f:node"}
		f := start(t, config, 2000)
		var versions []weak.Pointer[Entry]
		for i := range 2000 {
			if o := things.New(fmt.Sprintf("ns/%04d", i), ""); i/40%2 == 0 {
				versions = append(versions, weak.Make(f.Snapshot().Get(things.Key(o))))
				f.put(o)
			}
		}
		time.Sleep(3 * maxTick)
		synctest.Wait()
		if got, events := alive(versions), f.Stats().HistoryEvents; got > events || events > config.History.MaxEvents {
			t.Errorf("%d replaced versions are alive, with %d events in history", got, events)
		}
	})
}

func TestAnOversizedEventIsTakenBackOnlyOnceHistoryHasPassedIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, withBudget(2<<20), 0)
		paused, stalled := f.watch(WatchRequest{After: 1}), f.watch(WatchRequest{After: 1})
		f.rewrite(4, 128<<10, func() {})
		time.Sleep(time.Minute)
		if got := drain(paused); len(got) != 4 {
			t.Fatalf("within history, a paused client got %q", got)
		}
		taken := (<-stalled.ResultChan()).Object.(runtime.CacheableObject)
		time.Sleep(time.Second)
		if n := len(stalled.ResultChan()); n != 1 {
			t.Fatalf("the stalled channel holds %d events, want its next one", n)
		}
		f.rewrite(30, 128<<10, func() { drain(paused) })
		time.Sleep(3 * maxTick)
		expect(t, drain(stalled), "ERROR 410", "closed")
		expect(t, drain(paused))
		if err := taken.CacheEncode("json", (&encoder{}).encode, io.Discard); err != nil {
			t.Errorf("an event that was read before the end: %v", err)
		}
	})
}

func TestAnIdleCacheGivesWayToABusyOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := withBudget(8 << 20)
		config.History.MinEvents = 100
		for range 100 {
			start(t, config, 0).churn(1)
		}
		idle, busy := start(t, config, 0), start(t, config, 0)
		idle.rewrite(100, 128<<10, func() {})
		busy.rewrite(1000, 4<<10, func() {})
		if i, b := idle.Stats(), busy.Stats(); b.HistoryEvents < 600 || i.Memory[memory.History] > 5<<20 || config.Budget.Used() > 8<<20 {
			t.Errorf("idle: %+v\nbusy: %+v", i, b)
		}
	})
}

func TestAPromptWatcherGetsARevisionLargerThanTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, withBudget(1<<20), 0)
		f.putNoisy(1000, 4<<10)
		time.Sleep(bulkPause + maxIdleInterval)
		w := f.watch(WatchRequest{After: 2})
		var deletions []Change
		for _, e := range f.all() {
			deletions = append(deletions, Change{Key: e.Key(), Revision: 3})
		}
		f.apply(3, deletions...)
		f.churn(1)
		if got := drain(w); len(got) != 1001 {
			t.Errorf("%d events, ending in %q", len(got), lastOf(got, 2))
		}
		time.Sleep(bulkPause + maxIdleInterval)
		if used := f.config.Budget.Used(); used > 1<<20 {
			t.Errorf("%d bytes are held afterwards", used)
		}
	})
}

func TestIndexesAndOldSnapshotsGiveWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const objects = 2000
		config := withBudget((indexSlot * objects) * 3 / 2)
		f := start(t, config, objects)
		f.Index(things.Selector(t, prefix, "n=1"))
		if got := f.Stats(); got.Indexes != 1 || got.Memory[memory.Indexes] != (indexSlot*objects) {
			t.Fatalf("with room: %+v", got)
		}
		for range maxKept {
			f.Keep(f.Snapshot())
			f.churn(20)
		}
		time.Sleep(2 * maxTick)
		if got := f.Stats(); got.Memory[memory.Snapshots] == 0 || got.Indexes+int(got.Memory[memory.Indexes]) > 0 || config.Budget.Used() > config.Budget.Limit() {
			t.Errorf("without: %+v", got)
		}
		if f.Index(things.Selector(t, prefix, "n=1")); f.Stats().Indexes > 0 {
			t.Error("an index was built that does not fit")
		}
	})
}

func TestOversizedEventsFollowABookmark(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, withBudget(2<<20), 0)
		f.rewrite(30, 128<<10, func() {})
		w := f.watch(WatchRequest{Initial: true, EndBookmark: true, Selector: things.Selector(t, prefix, "n=noisy")})
		describe(<-w.ResultChan())
		f.rewrite(2, 128<<10, func() {})
		time.Sleep(5 * maxTick)
		// Reading a bookmark does not wake the sender.
		got := []string{describe(<-w.ResultChan())}
		time.Sleep(maxTick)
		if got = append(got, drain(w)...); len(got) != 3 || got[0] != "END 31" {
			t.Errorf("got %q", got)
		}
	})
}

func TestATricklingClientHoldsNothingBeyondHistory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, withBudget(2<<20), 0)
		w := f.watch(WatchRequest{After: 1})
		versions := f.rewrite(200, 128<<10, func() {})
		for deadline := time.Now().Add(3 * maxTick); time.Now().Before(deadline); time.Sleep(maxTick / 2) {
			<-w.ResultChan()
		}
		if got, events := alive(versions), f.Stats().HistoryEvents; got > events+1 {
			t.Errorf("%d versions are alive, with %d events in history", got, events)
		}
		goruntime.KeepAlive(w)
	})
}

func TestManyStalledChannelsStayWithinTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const budget, size = 8 << 20, 8 << 10
		f := start(t, withBudget(budget), 0)
		var versions []weak.Pointer[Entry]
		for i := range 1000 {
			o := noisy(fmt.Sprint("ns/", i), size)
			f.watch(WatchRequest{After: f.Snapshot().Revision(), Selector: things.Selector(t, prefix, fmt.Sprint("n=", i))})
			o.Labels["n"] = fmt.Sprint(i)
			f.put(o)
			versions = append(versions, weak.Make(f.Snapshot().Get(things.Key(o))))
			f.put(things.New(fmt.Sprint("ns/", i), fmt.Sprint("n=", i)))
		}
		f.rewrite(100, 128<<10, func() {})
		time.Sleep(3 * maxTick)
		synctest.Wait()
		if got, charged := alive(versions), f.held(memory.Snapshots); int64(got*size) > budget/8+charged || f.config.Budget.Used() > budget {
			t.Errorf("paused clients keep %d versions alive, for %d bytes of the budget", got, charged)
		}
		time.Sleep(f.config.History.Window)
		synctest.Wait()
		if got := alive(versions); got*size > budget/8 {
			t.Errorf("stalled clients keep %d versions alive", got)
		}
	})
}

func TestBackfilledCopiesAreCharged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = 64 << 10
		f := start(t, testConfig(), 0)
		o := noisy("ns/gone", size)
		f.Backfill([]Change{{Key: things.Key(o), Revision: 1, Created: true, Entry: f.entry(o, 1)}}, 0, 1)
		if got := f.held(memory.History); got < size/2 {
			t.Errorf("history is charged %d bytes", got)
		}
	})
}

func TestASlowReaderGetsAFewHugeObjectsOfOneRevision(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, withBudget(1<<20), 0)
		objects := f.putNoisy(8, 300<<10)
		w := f.watch(WatchRequest{After: 2})
		f.remove(objects...)
		for range objects {
			time.Sleep(time.Millisecond)
			if event := describe(<-w.ResultChan()); !strings.HasPrefix(event, "DELETED") {
				t.Fatalf("got %s", event)
			}
		}
	})
}

func TestInitialEventsFromTheStoreEndNoOtherWatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, withBudget(2<<20), 2*broadBuffer)
		var scanned []*Entry
		for i := range 24 {
			scanned = append(scanned, f.entry(noisy(fmt.Sprintf("other/%02d", i), 128<<10), 1))
		}
		f.watch(WatchRequest{Selector: things.Selector(t, prefix+"other/", ""), After: 1, Entries: scanned})
		for range 50 {
			f.watch(WatchRequest{Selector: things.Selector(t, prefix+"ns/", ""), Initial: true})
		}
		time.Sleep(3 * maxTick)
		if starting := f.Stats().Starting; starting != 50 {
			t.Errorf("%d watchers are still starting", starting)
		}
	})
}

func TestACrowdThatHasLeftNarrowsNoChannel(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, withBudget(16<<20), 0)
		var crowd []*Watcher
		for range 900 {
			crowd = append(crowd, f.watch(WatchRequest{After: 1}))
		}
		w := f.watch(WatchRequest{After: 1})
		for _, other := range crowd {
			other.Stop()
		}
		if f.rewrite(20, 1<<10, func() {}); len(w.ResultChan()) != 20 {
			t.Errorf("the channel took %d events", len(w.ResultChan()))
		}
	})
}
