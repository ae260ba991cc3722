package watchcache

import (
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apiserver/pkg/storage"
)

const labelled = 2 * cheapScan

// startLabelled has things whose labels l0 to l15 tell them all apart, and whose label "all" does
// not. Every thing but the first is on a node.
func startLabelled(t *testing.T, declared ...string) *fixture {
	config := testConfig()
	config.Indexes = declared
	f := start(t, config, 0)
	things := make([]*thing, labelled)
	for i := range things {
		things[i] = newThing(fmt.Sprintf("ns/%04d", i), "all=yes")
		for l := range 16 {
			things[i].Labels[fmt.Sprint("l", l)] = fmt.Sprint(i)
		}
		if i > 0 {
			things[i].GenerateName = fmt.Sprint("node", i)
		}
	}
	f.put(things...)
	return f
}

// list selects as a client's list does, and returns how many entries that had to look at.
func (f *fixture) list(label string) int {
	selector, probe := probed(f.t, prefix, label)
	f.Index(selector)
	for range f.Snapshot().Select(selector, "") {
	}
	return int(probe.evaluations.Load())
}

func TestRoomForAnIndex(t *testing.T) {
	held := func(demands ...float64) (all []standing) {
		for i, d := range demands {
			all = append(all, standing{attribute: attribute{labelAttribute, fmt.Sprint(i)}, demand: max(d, -d), empty: d < 0})
		}
		return all
	}
	for name, c := range map[string]struct {
		wanted    float64
		held      []standing
		displaced string
		ok        bool
	}{
		"a free place":            {1, held(9, 9, 9), "", true},
		"like demand":             {10, held(9, 5, 9, 9), "1", false},
		"much more demand":        {11, held(9, 5, 9, 9), "1", true},
		"an empty one, much used": {1, held(9, 5, -99, 9), "2", true},
	} {
		if displaced, ok := roomFor(c.wanted, c.held); ok != c.ok || ok && displaced.name != c.displaced {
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
		if got := f.Stats().Indexes; got != 2+maxIndexes {
			t.Errorf("%d indexes", got)
		}
		time.Sleep(time.Hour)
		for _, field := range []string{"node=node7", "node="} {
			selector, err := NewSelector(prefix, true, storage.SelectionPredicate{Field: fields.ParseSelectorOrDie(field)})
			if best, _ := f.Snapshot().narrowest(selector, prefix); err != nil || best.candidates != 1 {
				t.Errorf("%s has %d candidates: %v", field, best.candidates, err)
			}
		}
		if indexes, looked := f.Stats().Indexes, f.list("l15=7"); indexes != 2 || looked != 1 {
			t.Errorf("%d indexes, and %d entries looked at", indexes, looked)
		}
	})
}

func TestUselessIndexesCrowdOutNoUsefulOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := startLabelled(t)
		if f.list("all=yes"); f.Stats().Indexes != 0 {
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
		for _, x := range f.Snapshot().indexes {
			if x.Len() == 0 {
				t.Errorf("%s has displaced an index", x.name)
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
		if got := f.Stats().Indexes; got != maxIndexes || len(f.indexer.wanted) != maxWanted {
			t.Fatalf("%d indexes, and %d more are wanted", got, len(f.indexer.wanted))
		}
		if looked := []int{f.list("l15=7"), f.list("l15=7"), f.list("l15=7")}; !slices.Equal(looked, []int{labelled, labelled, 1}) {
			t.Errorf("a latecomer's lists looked at %v entries", looked)
		}
		for range 6 {
			time.Sleep(time.Minute)
			f.list("l15=7")
		}
		if indexes, looked := f.Stats().Indexes, f.list("l15=7"); indexes != 1 || looked != 1 {
			t.Errorf("once the others are idle: %d indexes, and %d entries looked at", indexes, looked)
		}
	})
}

func TestAnIndexThatIsBuiltBesideWritesMissesNone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := startLabelled(t)
		stale := f.Snapshot()
		for i := range 2 * maxLockedReplay {
			f.put(newThing(fmt.Sprintf("ns/%04d", i), "l0=moved"))
		}
		x := index{attribute: attribute{labelAttribute, "l0"}, tree: newTree(), demand: &demand{at: time.Now()}}
		f.build(x, stale, attribute{})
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
		then := f.Snapshot()
		f.put(newThing("ns/0007", "l0=moved"))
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
			selector := selectorOf(t, c.key, c.label)
			past := f.Rewind(then.revision, selector, c.limit)
			if served := past != nil; served != c.served {
				t.Fatalf("%+v: served is %t", c, served)
			} else if !served {
				continue
			}
			f.Keep(past)
			if !slices.Equal(slices.Collect(past.Select(selector, "")), slices.Collect(then.Select(selector, ""))) || len(past.indexes) != 1 {
				t.Errorf("%+v: wrong entries, or %d indexes", c, len(past.indexes))
			}
		}

		recent := f.Snapshot().revision
		many := make([]*thing, skipsPerUndo*(freeUndos+2))
		for i := range many {
			many[i] = newThing(fmt.Sprint("other/", i), "")
		}
		f.put(many...)
		if f.Rewind(recent, selectorOf(t, prefix+"ns/0007", ""), 0) != nil {
			t.Error("one name was looked for in a long history")
		}
	})
}
