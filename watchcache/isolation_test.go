package watchcache

import (
	"errors"
	"fmt"
	"iter"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apiserver/pkg/storage"
)

func manyLabels(n int) labels.Set {
	set := labels.Set{}
	for i := range n {
		set[fmt.Sprint("a", i)] = fmt.Sprint(i)
	}
	return set
}

func TestALabelIsFoundWithoutReadingTheOthers(t *testing.T) {
	for _, n := range []int{0, 1, maxScanned, maxScanned + 1, 10_000} {
		set := manyLabels(n)
		if n > 0 {
			set["a0"] = strings.Repeat("long", 100)
		}
		a := attributes{key: "/things/ns/name", names: &vocabulary{}}
		a.set = string(appendAttributes([]byte("before"), set, a.key, a.names)[len("before"):])
		for _, name := range []string{"", "a", "a00", "b"} {
			if value, ok := a.Lookup(name); ok {
				t.Errorf("%d labels: found %q=%q", n, name, value)
			}
		}
		for name, want := range set {
			if got, ok := a.Lookup(name); !ok || got != want {
				t.Fatalf("%d labels: %s is %q, want %q", n, name, got, want)
			}
			if read := len(a.near(name)); n > maxScanned && read > len(name)+len(want)+3 {
				t.Fatalf("%d labels: read %d bytes for %s", n, read, name)
			}
		}
	}
}

func TestVeryManyLabelsAreNotCopied(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, testConfig(), 0)
		selector := selectorOf(t, prefix, "a7=7,!b")
		w := f.watch(WatchRequest{After: 1, Selector: selector})
		o := newThing("ns/heavy", "")
		o.Labels = manyLabels(10_000)
		for _, value := range []string{"7", "other", "7"} {
			o.Labels["a7"] = value
			f.put(o)
			var listed int
			for range f.Snapshot().Select(selector, "") {
				listed++
			}
			if (listed == 1) != (value == "7") {
				t.Errorf("with a7=%s, the list has %d objects", value, listed)
			}
		}
		events := drain(w)
		for i := range events {
			events[i], _, _ = strings.Cut(events[i], " {")
		}
		expect(t, events, "ADDED ns/heavy@2", "DELETED ns/heavy@3", "ADDED ns/heavy@4")

		e := f.all()[0]
		if len(e.text) > 1000 {
			t.Errorf("the entry's text has %d bytes", len(e.text))
		}
		if clear(e.Object().(*thing).Labels); !selector.matches(e) {
			t.Error("a caller's change to its copy reached the entry")
		}
	})
}

func TestACostlySelectorHoldsUpOnlyItsOwnWatcher(t *testing.T) {
	for name, label := range map[string]string{
		"many requirements": absent("x", maxWatchWeight),
		"many values":       "x notin (" + strings.ReplaceAll(absent("x", maxSharedWeight*maxTermValues), "!", "") + ")",
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := start(t, testConfig(), 0)
				selector, probe := probed(t, prefix, label)
				probe.gate = make(chan struct{})
				costly := f.watch(WatchRequest{After: 1, Selector: selector})
				ordinary := f.watch(WatchRequest{After: 1, Selector: selectorOf(t, prefix, "!headless")})
				f.churn(2)
				got := drain(ordinary)
				close(probe.gate)
				expect(t, got, "ADDED ns/churn@2 {}", "MODIFIED ns/churn@3 {}")
				expect(t, drain(costly), got...)
			})
		})
	}
}

func TestAHugeSelectorIsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, err := start(t, testConfig(), 0).Watch(t.Context(), WatchRequest{After: 1, Selector: selectorOf(t, prefix, absent("x", maxWatchWeight+1))})
		if !apierrors.IsBadRequest(err) || !strings.Contains(err.Error(), fmt.Sprint(maxWatchWeight)) {
			t.Errorf("got %v", err)
		}
	})
}

// Each flood is of selectors that are cheap one by one, and that one object satisfies all at once.
func TestAFloodOfSelectorsIsAdmittedAndCostsDispatchLittle(t *testing.T) {
	const flood = 500
	for name, c := range map[string]struct {
		label     string
		maxGroups int
	}{
		"without a term":      {"!x%[1]d", maxBucketWeight + 1},
		"with the same term":  {"a0=0,!x%[1]d", maxBucketWeight/2 + 1},
		"with sets that meet": {"a0 in (0,x%[1]d)", maxBucketWeight + 1},
		"with a label each":   {"a%[1]d=%[1]d", maxScopeAttributes + maxBucketWeight + 1},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := start(t, testConfig(), 0)
				var watchers []*Watcher
				for i := range flood {
					watchers = append(watchers, f.watch(WatchRequest{After: 1, Selector: selectorOf(t, prefix, fmt.Sprintf(c.label, i))}))
				}
				o := newThing("ns/a", "")
				o.Labels = manyLabels(flood)
				if found := f.dispatcher.audience.find(nil, &event{after: f.entry(o, 2)}); len(found) > c.maxGroups {
					t.Errorf("dispatch has %d groups to see to, want at most %d", len(found), c.maxGroups)
				}
				watchers = append(watchers, f.watch(WatchRequest{After: 1, Selector: selectorOf(t, prefix, "!headless")}))
				f.put(o)
				for i, w := range watchers {
					if len(w.result) != 1 {
						t.Fatalf("watcher %d has %d events", i, len(w.result))
					}
					w.Stop()
				}
				synctest.Wait()
				if a := f.dispatcher.audience; len(a.groups)+len(a.scopes) > 0 {
					t.Errorf("left behind: %+v", a)
				}
			})
		})
	}
}

func TestADeclaredAttributeAlwaysTellsWatchersApart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := testConfig()
		config.Indexes = []string{"l:job"}
		f := start(t, config, 0)
		for i := range maxScopeAttributes {
			f.watch(WatchRequest{After: 1, Selector: selectorOf(t, prefix, fmt.Sprintf("junk%d=1", i))})
		}
		for i := range 100 {
			f.watch(WatchRequest{After: 1, Selector: selectorOf(t, prefix, fmt.Sprint("job=", i))})
		}
		if found := f.dispatcher.audience.find(nil, &event{after: f.entry(newThing("ns/a", "job=7"), 2)}); len(found) != 1 {
			t.Errorf("%d groups are candidates", len(found))
		}
	})
}

func TestASelfServedWatcherSleepsThroughOthersEventsAndOutlivesHistory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := testConfig()
		config.HistoryMaxEvents = 5
		f := start(t, config, 0)
		selector, probe := probed(t, prefix, "a=1,"+absent("x", maxSharedWeight))
		w := f.watch(WatchRequest{Selector: selector, After: 1, Bookmarks: true})
		f.churn(50)
		time.Sleep(61 * time.Second)
		if stats := f.Stats(); probe.evaluations.Load() != 0 || stats.Live != 1 || stats.Lagging != 0 {
			t.Errorf("%d evaluations, and %+v", probe.evaluations.Load(), stats)
		}
		f.put(newThing("ns/x", "a=1"), newThing("ns/y", ""))
		f.close(nil)
		expect(t, drain(w), "BOOKMARK 51", "ADDED ns/x@52 {a=1}", "closed")
	})
}

func TestABookmarkWaitsForASelfServedWatcher(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, testConfig(), 0)
		selector, probe := probed(t, prefix, absent("x", maxSharedWeight+1))
		probe.gate = make(chan struct{})
		w := f.watch(WatchRequest{Selector: selector, After: 1, Bookmarks: true})
		f.churn(1)
		time.Sleep(65 * time.Second)
		close(probe.gate)
		time.Sleep(2 * time.Second)
		expect(t, drain(w), "ADDED ns/churn@2 {}", "BOOKMARK 2")
	})
}

func TestASelfServedWatcherLagsAndExpiresLikeAnyOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, testConfig(), 0)
		request := WatchRequest{After: 1, Selector: selectorOf(t, prefix, absent("x", maxSharedWeight+1))}
		paused, stuck := f.watch(request), f.watch(request)
		f.churn(3 * broadBuffer)
		if lagging, got := f.Stats().Lagging, drain(paused); lagging != 2 || len(got) != 3*broadBuffer {
			t.Fatalf("%d watchers lag, and the paused one got %d events", lagging, len(got))
		}
		time.Sleep(80 * time.Second)
		expect(t, lastOf(drain(stuck), 2), "ERROR 410", "closed")
		f.put(newThing("ns/x", ""))
		expect(t, drain(paused), fmt.Sprintf("ADDED ns/x@%d {}", 3*broadBuffer+2))
	})
}

func TestAnUnreadableValueCostsOnlyItsScope(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var f *fixture
		config := testConfig()
		describe := config.ReadError
		config.ReadError = func(failures iter.Seq2[string, error]) error {
			if f.dispatcher.mu.TryLock() {
				f.dispatcher.mu.Unlock()
			} else {
				t.Error("the error is made under the dispatcher's lock")
			}
			return describe(failures)
		}
		f = start(t, config, 0)
		for i := range 100 {
			f.watch(WatchRequest{After: 1, Selector: selectorOf(t, fmt.Sprintf("%sns%d/", prefix, i), "a=1")})
		}
		bad := f.NewUnreadable(prefix+"bad/x", 2, nil, errors.New("garbage"))
		f.apply(2, Change{Key: bad.key, Revision: 2, Created: true, Entry: bad})
		synctest.Wait()
		if _, err := f.Watch(t.Context(), WatchRequest{After: 2, Selector: f.Everything()}); !apierrors.IsInternalError(err) {
			t.Errorf("a watch over the key: %v", err)
		}
		if found := f.dispatcher.audience.find(nil, &event{after: f.NewUnreadable(prefix+"ns7/x", 3, nil, errors.New("garbage"))}); len(found) != 1 {
			t.Errorf("%d groups are candidates", len(found))
		}
	})
}

func TestAnUnreadableValueEndsASelfServedWatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, testConfig(), 0)
		w := f.watch(WatchRequest{After: 1, Selector: selectorOf(t, prefix, "a=1,"+absent("x", maxSharedWeight))})
		bad := f.NewUnreadable(prefix+"bad/x", 2, nil, errors.New("garbage"))
		f.apply(2, Change{Key: bad.key, Revision: 2, Created: true, Entry: bad})
		expect(t, drain(w), "ERROR 500", "closed")
	})
}

func TestNothingHugeReachesTheDispatchersLock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, huge := start(t, testConfig(), 0), strings.Repeat("x", 1<<20)
		byField, err := NewSelector(prefix, true, storage.SelectionPredicate{Field: fields.OneTermEqualSelector("node", huge)})
		if err != nil || len(byField.terms) > 0 {
			t.Errorf("a huge value makes %d terms: %v", len(byField.terms), err)
		}
		if _, err := f.Watch(t.Context(), WatchRequest{Selector: selectorOf(t, prefix+huge, ""), After: 1}); !apierrors.IsBadRequest(err) {
			t.Errorf("a huge name: %v", err)
		}
	})
}
