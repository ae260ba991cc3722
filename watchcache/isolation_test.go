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
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/internal/compact"
	"github.com/crowsnest/crowsnest/watchcache/internal/selector"
	"github.com/crowsnest/crowsnest/watchcache/internal/things"
)

func TestVeryManyLabelsAreNotCopied(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, testConfig(), 0)
		sel := things.Selector(t, prefix, "a7=7,!b")
		w := f.watch(WatchRequest{After: 1, Selector: sel})
		o := things.New("ns/heavy", "")
		o.Labels = things.ManyLabels(10_000)
		for _, value := range []string{"7", "other", "7"} {
			o.Labels["a7"] = value
			f.put(o)
			var listed int
			for range f.Snapshot().Select(sel, "") {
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
		if e.Bytes() > int64(compact.Measure(e.Object()))+1000 {
			t.Errorf("the entry takes %d bytes", e.Bytes())
		}
		if clear(e.Object().(*thing).Labels); !sel.Matches(e) {
			t.Error("a caller's change to its copy reached the entry")
		}
	})
}

func TestACostlySelectorHoldsUpOnlyItsOwnWatcher(t *testing.T) {
	for name, label := range map[string]string{
		"many requirements": things.Absent("x", maxWatchWeight),
		"many values":       "x notin (" + strings.ReplaceAll(things.Absent("x", selector.MaxLightWeight*selector.MaxTermValues), "!", "") + ")",
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := start(t, testConfig(), 0)
				sel, probe := things.Probed(t, prefix, label)
				probe.Gate = make(chan struct{})
				costly := f.watch(WatchRequest{After: 1, Selector: sel})
				ordinary := f.watch(WatchRequest{After: 1, Selector: things.Selector(t, prefix, "!headless")})
				f.churn(2)
				got := drain(ordinary)
				close(probe.Gate)
				expect(t, got, "ADDED ns/churn@2 {}", "MODIFIED ns/churn@3 {}")
				expect(t, drain(costly), got...)
			})
		})
	}
}

func TestAHugeSelectorIsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, err := start(t, testConfig(), 0).Watch(t.Context(), WatchRequest{After: 1, Selector: things.Selector(t, prefix, things.Absent("x", maxWatchWeight+1))})
		if !apierrors.IsBadRequest(err) || !strings.Contains(err.Error(), fmt.Sprint(maxWatchWeight)) {
			t.Errorf("got %v", err)
		}
	})
}

// Each flood is of selectors that are cheap one by one, and that one object satisfies all at once.
func TestAFloodOfSelectorsIsAdmittedAndServed(t *testing.T) {
	const flood = 500
	for name, label := range map[string]string{
		"without a term": "!x%[1]d", "with the same term": "a0=0,!x%[1]d", "with sets that meet": "a0 in (0,x%[1]d)", "with a label each": "a%[1]d=%[1]d",
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := start(t, testConfig(), 0)
				var watchers []*Watcher
				for i := range flood {
					watchers = append(watchers, f.watch(WatchRequest{After: 1, Selector: things.Selector(t, prefix, fmt.Sprintf(label, i))}))
				}
				o := things.New("ns/a", "")
				o.Labels = things.ManyLabels(flood)
				watchers = append(watchers, f.watch(WatchRequest{After: 1, Selector: things.Selector(t, prefix, "!headless")}))
				f.put(o)
				for i, w := range watchers {
					if len(w.ResultChan()) != 1 {
						t.Fatalf("watcher %d has %d events", i, len(w.ResultChan()))
					}
					w.Stop()
				}
			})
		})
	}
}

func TestASelfFilteringWatcherSleepsThroughOthersEventsAndOutlivesHistory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := testConfig()
		config.History.MaxEvents = 5
		f := start(t, config, 0)
		sel, probe := things.Probed(t, prefix, "a=1,"+things.Absent("x", selector.MaxLightWeight))
		w := f.watch(WatchRequest{Selector: sel, After: 1, Bookmarks: true})
		f.churn(50)
		time.Sleep(61 * time.Second)
		if stats := f.Stats(); probe.Evaluations.Load() != 0 || stats.Live != 1 || stats.Lagging != 0 {
			t.Errorf("%d evaluations, and %+v", probe.Evaluations.Load(), stats)
		}
		f.put(things.New("ns/x", "a=1"), things.New("ns/y", ""))
		f.close(nil)
		expect(t, drain(w), "BOOKMARK 51", "ADDED ns/x@52 {a=1}", "closed")
	})
}

func TestABookmarkWaitsForASelfFilteringWatcher(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, testConfig(), 0)
		sel, probe := things.Probed(t, prefix, things.Absent("x", selector.MaxLightWeight+1))
		probe.Gate = make(chan struct{})
		w := f.watch(WatchRequest{Selector: sel, After: 1, Bookmarks: true})
		f.churn(1)
		time.Sleep(65 * time.Second)
		close(probe.Gate)
		time.Sleep(2 * time.Second)
		expect(t, drain(w), "ADDED ns/churn@2 {}", "BOOKMARK 2")
	})
}

func TestASelfFilteringWatcherLagsAndExpiresLikeAnyOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, testConfig(), 0)
		request := WatchRequest{After: 1, Selector: things.Selector(t, prefix, things.Absent("x", selector.MaxLightWeight+1))}
		paused, stuck := f.watch(request), f.watch(request)
		f.churn(3 * broadBuffer)
		if lagging, got := f.Stats().Lagging, drain(paused); lagging != 2 || len(got) != 3*broadBuffer {
			t.Fatalf("%d watchers lag, and the paused one got %d events", lagging, len(got))
		}
		time.Sleep(80 * time.Second)
		expect(t, lastOf(drain(stuck), 2), "ERROR 410", "closed")
		f.put(things.New("ns/x", ""))
		expect(t, drain(paused), fmt.Sprintf("ADDED ns/x@%d {}", 3*broadBuffer+2))
	})
}

func TestAnUnreadableValueCostsOnlyItsScope(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var f *fixture
		config := testConfig()
		describe := config.ReadError
		config.ReadError = func(failures iter.Seq2[string, error]) error {
			f.dispatcher.Watchers() // This would hang under the dispatcher's lock.
			return describe(failures)
		}
		f = start(t, config, 0)
		for i := range 100 {
			f.watch(WatchRequest{After: 1, Selector: things.Selector(t, fmt.Sprintf("%sns%d/", prefix, i), "a=1")})
		}
		bad := NewUnreadable(prefix+"bad/x", 2, nil, errors.New("garbage"))
		f.apply(2, Change{Key: bad.Key(), Revision: 2, Created: true, Entry: bad})
		synctest.Wait()
		if _, err := f.Watch(t.Context(), WatchRequest{After: 2, Selector: f.Everything()}); !apierrors.IsInternalError(err) {
			t.Errorf("a watch over the key: %v", err)
		}
	})
}

func TestAnUnreadableValueEndsASelfFilteringWatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, testConfig(), 0)
		w := f.watch(WatchRequest{After: 1, Selector: things.Selector(t, prefix, "a=1,"+things.Absent("x", selector.MaxLightWeight))})
		bad := NewUnreadable(prefix+"bad/x", 2, nil, errors.New("garbage"))
		f.apply(2, Change{Key: bad.Key(), Revision: 2, Created: true, Entry: bad})
		expect(t, drain(w), "ERROR 500", "closed")
	})
}

func TestNothingHugeReachesTheDispatchersLock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, huge := start(t, testConfig(), 0), strings.Repeat("x", 1<<20)
		byField, err := NewSelector(prefix, true, storage.SelectionPredicate{Field: fields.OneTermEqualSelector("node", huge)})
		if err != nil || len(byField.Terms) > 0 {
			t.Errorf("a huge value makes %d terms: %v", len(byField.Terms), err)
		}
		if _, err := f.Watch(t.Context(), WatchRequest{Selector: things.Selector(t, prefix+huge, ""), After: 1}); !apierrors.IsBadRequest(err) {
			t.Errorf("a huge name: %v", err)
		}
	})
}
