package snapshot

import (
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/watchcache/internal/entry"
	"github.com/crowsnest/crowsnest/watchcache/internal/history"
	"github.com/crowsnest/crowsnest/watchcache/internal/selector"
	"github.com/crowsnest/crowsnest/watchcache/internal/things"
)

const labelled = 2 * cheapScan

// startLabelled has things whose labels l0 to l15 tell them all apart, and whose label "all" does
// not. Every thing but the first is on a node.
func startLabelled(t *testing.T, declared ...string) *fixture {
	f := start(t, declared...)
	objects := make([]*thing, labelled)
	for i := range objects {
		objects[i] = things.New(fmt.Sprintf("ns/%04d", i), "all=yes")
		for l := range 16 {
			objects[i].Labels[fmt.Sprint("l", l)] = fmt.Sprint(i)
		}
		if i > 0 {
			objects[i].GenerateName = fmt.Sprint("node", i)
		}
	}
	f.put(objects...)
	return f
}

// list selects as a client's list does, and returns how many entries that had to look at.
func (f *fixture) list(label string) int {
	sel, probe := things.Probed(f.t, prefix, label)
	f.Index(sel)
	for range f.Latest().Select(sel, "") {
	}
	return int(probe.Evaluations.Load())
}

func TestRoomForAnIndex(t *testing.T) {
	held := func(demands ...float64) (all []indexUse) {
		for i, d := range demands {
			all = append(all, indexUse{Attribute: selector.Attribute{Kind: selector.Label, Name: fmt.Sprint(i)}, demand: max(d, -d), empty: d < 0})
		}
		return all
	}
	for name, c := range map[string]struct {
		wanted    float64
		held      []indexUse
		displaced string
		ok        bool
	}{
		"a free place":            {1, held(9, 9, 9), "", true},
		"like demand":             {10, held(5, 9, 9, 9), "0", false},
		"much more demand":        {11, held(5, 9, 9, 9), "0", true},
		"an empty one, much used": {1, held(5, 9, -99, 9), "2", true},
	} {
		if displaced, ok := roomFor(c.wanted, c.held); ok != c.ok || ok && displaced.Name != c.displaced {
			t.Errorf("%s: %v, %t", name, displaced, ok)
		}
	}
}

func TestDeclaredIndexesAreAlwaysThere(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := startLabelled(t, storage.FieldIndex("node"), storage.LabelIndex("l15"), storage.FieldIndex("node"), "no selector's")
		for i := range 15 {
			for range 1 << min(i, 6) {
				f.list(fmt.Sprintf("l%d=7", i))
			}
		}
		if got := f.Latest().Size().Indexes; got != 2+maxIndexes {
			t.Errorf("%d indexes", got)
		}
		f.pass(time.Hour)
		for _, field := range []string{"node=node7", "node="} {
			sel, err := selector.New(prefix, true, storage.SelectionPredicate{Field: fields.ParseSelectorOrDie(field)})
			if best, _ := f.Latest().narrowest(sel, prefix); err != nil || best.candidates != 1 {
				t.Errorf("%s has %d candidates: %v", field, best.candidates, err)
			}
		}
		if indexes, looked := f.Latest().Size().Indexes, f.list("l15=7"); indexes != 2 || looked != 1 {
			t.Errorf("%d indexes, and %d entries looked at", indexes, looked)
		}
	})
}

func TestUselessIndexesCrowdOutNoUsefulOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := startLabelled(t)
		if f.list("all=yes"); f.Latest().Size().Indexes != 0 {
			t.Error("a label that tells nothing apart was indexed")
		}
		flood := func() {
			for i := range 4 * maxWanted {
				f.list(fmt.Sprintf("absent%d=1", i))
				f.list("absent=1")
			}
		}
		flood()
		for range 2 {
			for i := range maxIndexes {
				if looked := f.list(fmt.Sprintf("all=yes,l%d=7", i)); looked != 1 {
					t.Errorf("l%d: %d entries looked at", i, looked)
				}
			}
			flood()
		}
		for _, x := range f.Latest().indexes {
			if x.Len() == 0 {
				t.Errorf("%s has displaced an index", x.Name)
			}
		}
	})
}

func TestTheIndexesInMostDemandAreKept(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := startLabelled(t)
		for i := range 15 {
			f.list(fmt.Sprintf("l%d=7", i))
		}
		for i := range 2 * maxWanted {
			f.list(fmt.Sprintf("absent%d=7", i))
		}
		if got := f.Latest().Size().Indexes; got != maxIndexes || len(f.indexer.wanted) != maxWanted {
			t.Fatalf("%d indexes, and %d more are wanted", got, len(f.indexer.wanted))
		}
		if looked := []int{f.list("l15=7"), f.list("l15=7"), f.list("l15=7")}; !slices.Equal(looked, []int{labelled, labelled, 1}) {
			t.Errorf("a latecomer's lists looked at %v entries", looked)
		}
		for range 6 {
			f.pass(time.Minute)
			f.list("l15=7")
		}
		if indexes, looked := f.Latest().Size().Indexes, f.list("l15=7"); indexes != 1 || looked != 1 {
			t.Errorf("once the others are idle: %d indexes, and %d entries looked at", indexes, looked)
		}
	})
}

func TestAnIndexThatIsBuiltBesideWritesMissesNone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := startLabelled(t)
		stale := f.Latest()
		for i := range 2 * maxLockedReplay {
			f.put(things.New(fmt.Sprintf("ns/%04d", i), "l0=moved"))
		}
		x := index{Attribute: selector.Attribute{Kind: selector.Label, Name: "l0"}, tree: newTree(), demand: &demand{at: time.Now()}}
		f.build(x, stale, selector.Attribute{})
		if moved, old := f.list("l0=moved"), f.list("l0=7"); moved != 2*maxLockedReplay || old != 0 {
			t.Errorf("%d entries are under the new value, and %d under an old one", moved, old)
		}
	})
}

func TestRewindLimits(t *testing.T) {
	for name, c := range map[string]struct {
		keys, candidates, limit int64
		filtered                bool
		events, undos           int64
	}{
		"one name":         {1, 1, 0, false, 4112, 260},
		"everything":       {50_000, 50_000, 0, false, 804_096, 200_256},
		"a page":           {50_000, 50_000, 500, false, 12_096, 2256},
		"a filtered page":  {50_000, 50_000, 1, true, 804_096, 200_256},
		"through an index": {50_000, 100, 0, true, 804_096, 656},
	} {
		if events, undos := rewindLimits(c.keys, c.candidates, c.limit, c.filtered); events != c.events || undos != c.undos {
			t.Errorf("%s: %d events and %d undos", name, events, undos)
		}
	}
}

func TestRewindCostsWhatTheListDoes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := startLabelled(t, storage.LabelIndex("l0"))
		f.list("l1=7")
		then := f.Latest()
		f.put(things.New("ns/0007", "l0=moved"))
		f.churn(2 * freeUndos)
		for _, c := range []struct {
			key, label string
			limit      int64
			served     bool
		}{
			{prefix + "ns/0007", "", 0, true},
			{prefix, "l0=7", 0, true},
			{prefix + "ns/churn", "", 0, false},
			{prefix, "", 1, false},
			{prefix, "", 0, true},
			{prefix, "", 1, true}, // from the last one, which is the first that could be kept
		} {
			sel := things.Selector(t, c.key, c.label)
			past := f.Rewind(then.Revision(), sel, c.limit)
			if served := past != nil; served != c.served {
				t.Fatalf("%+v: served is %t", c, served)
			} else if !served {
				continue
			}
			f.Keep(past)
			if !slices.Equal(slices.Collect(past.Select(sel, "")), slices.Collect(then.Select(sel, ""))) || len(past.indexes) != 1 {
				t.Errorf("%+v: wrong entries, or %d indexes", c, len(past.indexes))
			}
		}

		recent := f.Latest().Revision()
		many := make([]*thing, skipsPerUndo*(freeUndos+2))
		for i := range many {
			many[i] = things.New(fmt.Sprint("other/", i), "")
		}
		f.put(many...)
		if f.Rewind(recent, things.Selector(t, prefix+"ns/0007", ""), 0) != nil {
			t.Error("one name was looked for in a long history")
		}
	})
}

func TestWhatOldSnapshotsCost(t *testing.T) {
	pins := []Pin{{position: 100}, {position: 90}, {position: 90, own: 5}, {position: 0, dropped: -9000}}
	costs := pinCosts{perEvent: 10, whole: 500, indexes: 70}
	for target, want := range map[int64][2]int64{0: {1, 0}, 104: {2, 100}, 105: {3, 105}, 1000: {4, 675}} {
		if n, cost := costs.affordable(pins, Pin{position: 100}, target); [2]int64{int64(n), cost} != want {
			t.Errorf("within %d: %d pins for %d bytes, want %v", target, n, cost, want)
		}
	}
}

func TestOldSnapshotsPayForWhatTheyAloneHold(t *testing.T) {
	for name, hold := range map[string]func(*fixture){
		"a dropped index": func(f *fixture) {
			f.Index(things.Selector(f.t, prefix, "l1=1"))
			f.Keep(f.Latest())
			f.evictIndexes(0)
		},
		"nodes copied in going back": func(f *fixture) {
			f.churn(100)
			for revision := range int64(maxKept) {
				f.Keep(f.Rewind(3+revision, selector.ForKey(prefix, true), 0))
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := startLabelled(t)
				hold(f)
				f.pass(time.Second)
				if got := f.pinAccount.Bytes(); got < treeBytes(labelled) {
					t.Errorf("%d bytes are charged", got)
				}
			})
		})
	}
}

type thing = things.Thing

const prefix = things.Prefix

// fixture is a started store and its writer.
type fixture struct {
	*Store
	t *testing.T
}

func start(t *testing.T, declared ...string) *fixture {
	tracker := memory.NewBudget(64 << 20).Track(nil)
	entries := entry.NewFactory(things.Config(), tracker, nil)
	f := &fixture{t: t, Store: NewStore(Config{
		Declared: selector.Declared(declared), Entries: entries, Tracker: tracker, Pins: func() []Pin { return nil },
		History: history.New(history.Limits{}, tracker.Open(memory.History, nil), entries),
	})}
	f.Start(1)
	return f
}

// put writes the things in one new revision.
func (f *fixture) put(objects ...*thing) {
	revision := f.Latest().revision + 1
	var changes []Change
	for _, o := range objects {
		changes = append(changes, Change{Key: things.Key(o), Revision: revision, Entry: things.Entry(f.t, f.entries, o, revision), Created: f.Latest().Get(things.Key(o)) == nil})
	}
	_, err := f.Apply(changes, revision)
	expect.NoError(f.t, err)
}

func (f *fixture) churn(revisions int) {
	for range revisions {
		f.put(things.New("ns/churn", ""))
	}
}

func (f *fixture) pass(d time.Duration) {
	time.Sleep(d)
	f.Expire(time.Now())
}
