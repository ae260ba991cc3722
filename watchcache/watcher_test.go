package watchcache

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/watchcache/internal/selector"
	"github.com/crowsnest/crowsnest/watchcache/internal/things"
)

func TestAQuietWatcherOutlivesHistoryAndGetsBookmarks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := testConfig()
		config.History.MaxEvents = 5
		f := start(t, config, 0)
		w := f.watch(WatchRequest{Selector: things.Selector(t, prefix, "a=1"), Initial: true, EndBookmark: true, Bookmarks: true})
		f.churn(50)
		time.Sleep(61 * time.Second)
		f.apply(60)
		time.Sleep(61 * time.Second)
		f.put(things.New("ns/x", "a=1"))
		expect(t, drain(w), "END 1", "BOOKMARK 51", "BOOKMARK 60", "ADDED ns/x@61 {a=1}")
	})
}

func TestDelayedBookmarksKeepUpOnlyWithEvents(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := testConfig()
		config.BookmarkDelay = 130 * time.Second
		f := start(t, config, 0)
		f.apply(5)
		w := f.watch(WatchRequest{Selector: things.Selector(t, prefix, "a=1"), After: 5, Bookmarks: true})
		f.apply(10)
		time.Sleep(61 * time.Second)
		f.churn(1)
		f.apply(20)
		time.Sleep(4 * time.Minute)
		expect(t, drain(w), "BOOKMARK 5", "BOOKMARK 11", "BOOKMARK 11", "BOOKMARK 20", "BOOKMARK 20")
	})
}

func TestALaggingWatcherExpiresWithHistory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, testConfig(), 0)
		paused, stuck := f.watch(WatchRequest{After: 1}), f.watch(WatchRequest{After: 1})
		f.churn(3 * broadBuffer)
		time.Sleep(70 * time.Second)
		if got := drain(paused); len(got) != 3*broadBuffer {
			t.Fatalf("the paused watcher got %d events, ending in %v", len(got), lastOf(got, 2))
		}
		time.Sleep(10 * time.Second)
		if stats := f.Stats(); stats.Live != 1 || stats.Lagging != 0 || stats.Memory[memory.History] != 0 {
			t.Errorf("the stuck watcher still holds something: %+v", stats)
		}
		expect(t, lastOf(drain(stuck), 3), fmt.Sprintf("MODIFIED ns/churn@%d {}", broadBuffer+1), "ERROR 410", "closed")
	})
}

func TestHistoryWaitsForAStartingWatcher(t *testing.T) {
	for wait, want := range map[time.Duration][]string{
		5 * time.Minute:  {"END 1", "ADDED ns/churn@2 {}"},
		15 * time.Minute: {"ERROR 410", "closed"},
	} {
		synctest.Test(t, func(t *testing.T) {
			f := start(t, testConfig(), 2*broadBuffer)
			started := make(chan struct{})
			w := f.watch(WatchRequest{Initial: true, EndBookmark: true, OnStarted: func() { close(started) }})
			f.churn(1)
			select {
			case <-started:
				t.Error("OnStarted was called before the initial events were out")
			default:
			}
			time.Sleep(wait)
			expect(t, lastOf(drain(w), 2), want...)
			<-started
		})
	}
}

func TestCloseIsCleanOnlyWhereAClientCanResume(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, testConfig(), 2*broadBuffer)
		midInitial := f.watch(WatchRequest{Initial: true})
		between := f.watch(WatchRequest{After: 1})
		f.churn(broadBuffer + 5)
		midRevision := f.watch(WatchRequest{After: f.Snapshot().Revision()})
		var many []*thing
		for i := range 2 * broadBuffer {
			many = append(many, things.New(fmt.Sprint("other/", i), ""))
		}
		f.put(many...)
		idle := f.watch(WatchRequest{After: f.Snapshot().Revision()})
		f.close(nil)

		expect(t, drain(idle), "closed")
		expect(t, lastOf(drain(between), 2), fmt.Sprintf("MODIFIED ns/churn@%d {}", broadBuffer+1), "closed")
		expect(t, lastOf(drain(midInitial), 2), "ERROR 410", "closed")
		expect(t, lastOf(drain(midRevision), 2), "ERROR 410", "closed")
	})
}

func TestTheCauseOfACloseReachesAFullChannel(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, testConfig(), 0)
		w := f.watch(WatchRequest{After: 1})
		f.churn(broadBuffer)
		f.close(apierrors.NewResourceExpired("rebuilding"))
		expect(t, lastOf(drain(w), 3), fmt.Sprintf("MODIFIED ns/churn@%d {}", broadBuffer+1), "ERROR 410", "closed")
	})
}

func TestWatchersAreLimitedAndFreedWithoutStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := testConfig()
		config.MaxWatchers = 3
		f := start(t, config, 2*broadBuffer)
		ctx, cancel := context.WithCancel(overHTTP(t))
		for i, label := range []string{"", "a in (1,2)", "b=1," + things.Absent("x", selector.MaxLightWeight), "c=1"} {
			_, err := f.Watch(ctx, WatchRequest{Selector: things.Selector(t, prefix, label), Initial: true, Bookmarks: true})
			if refused := apierrors.IsTooManyRequests(err); refused != (i == 3) {
				t.Fatalf("watcher %d: %v", i, err)
			}
		}
		cancel()
		synctest.Wait()
		if open := f.Stats().Watchers; open != (telemetry.Watchers{}) || f.dispatcher.ReviewBehind(time.Now()) || !f.dispatcher.SkipIfUnwatched() {
			t.Errorf("left behind: %+v", open)
		}
	})
}

func TestAnUnreadableValueEndsOnlyTheWatchesThatCoverIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, testConfig(), 0)
		covering := f.watch(WatchRequest{After: 1, Selector: things.Selector(t, prefix, "a=1")})
		elsewhere := f.watch(WatchRequest{After: 1, Selector: things.Selector(t, prefix+"ns/", "")})
		key := prefix + "bad/x"
		f.apply(2, Change{Key: key, Revision: 2, Created: true, Entry: NewUnreadable(key, 2, []byte("?"), errors.New("garbage"))})
		expect(t, drain(covering), "ERROR 500", "closed")
		if _, err := f.Watch(t.Context(), WatchRequest{Selector: f.Everything(), Initial: true}); !apierrors.IsInternalError(err) {
			t.Errorf("a new watch over the key: %v", err)
		}

		f.Heal(f.entry(things.New("bad/x", ""), 2))
		f.churn(1)
		expect(t, drain(elsewhere), "ADDED ns/churn@3 {}")
		expect(t, drain(f.watch(WatchRequest{After: 1})), "ERROR 410", "closed")
		expect(t, drain(f.watch(WatchRequest{Initial: true})), "ADDED bad/x@2 {}", "ADDED ns/churn@3 {}")
	})
}

func TestApplyRefusesAChangeThatDoesNotFit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, testConfig(), 1)
		known, unknown := f.entry(things.New("ns/0000", ""), 2), f.entry(things.New("ns/new", ""), 2)
		for name, change := range map[string]Change{
			"created twice":     {Key: known.Key(), Revision: 2, Entry: known, Created: true},
			"updated unknown":   {Key: unknown.Key(), Revision: 2, Entry: unknown},
			"deleted unknown":   {Key: unknown.Key(), Revision: 2},
			"an older revision": {Key: known.Key(), Revision: 1, Entry: known},
		} {
			if err := f.Apply([]Change{change}, 2); !errors.Is(err, ErrDiverged) || f.Snapshot().Revision() != 1 {
				t.Errorf("%s: %v at revision %d", name, err, f.Snapshot().Revision())
			}
		}
	})
}

func TestBackfillServesWatchesAndListsFromBeforeTheFill(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{Cache: New(testConfig()), t: t}
		old, relabelled, deleted := f.entry(things.New("ns/a", "l=1"), 2), f.entry(things.New("ns/a", "l=2"), 8), f.entry(things.New("ns/b", "l=1"), 3)
		f.Load([]*Entry{relabelled})
		f.Start(10)
		defer f.close(nil)
		f.put(things.New("ns/c", "l=1"))
		f.Backfill([]Change{{Revision: 8, Previous: old, Entry: relabelled}, {Revision: 9, Previous: deleted}}, 5, 10)

		expect(t, drain(f.watch(WatchRequest{After: 5, Selector: things.Selector(t, prefix, "l=1")})),
			"DELETED ns/a@8 {l=1}", "DELETED ns/b@9 {l=1}", "ADDED ns/c@11 {l=1}")
		if got := slices.Collect(f.Rewind(7, f.Everything(), 0).Select(f.Everything(), "")); !slices.Equal(got, []*Entry{old, deleted}) {
			t.Errorf("revision 7 has %v", got)
		}
		if got, _ := f.DigestAt(7); got != old.Digest()+deleted.Digest() {
			t.Errorf("revision 7 has the digest %x", got)
		}
		if _, err := f.Watch(t.Context(), WatchRequest{After: 4, Selector: f.Everything()}); !apierrors.IsResourceExpired(err) {
			t.Errorf("from before the backfill: %v", err)
		}
	})
}

func TestAWatchHasStartedOnceItsOwnPastIsOut(t *testing.T) {
	for _, request := range []WatchRequest{{Initial: true}, {After: 1}} {
		synctest.Test(t, func(t *testing.T) {
			f := start(t, testConfig(), 2*broadBuffer)
			f.churn(2 * broadBuffer)
			started := make(chan struct{})
			request.OnStarted = func() { close(started) }
			w := f.watch(request)
			// The client reads as fast as the writer writes, so it never catches up.
			for range 2 * broadBuffer {
				<-w.ResultChan()
				f.churn(1)
			}
			<-started
			if f.Stats().Live != 0 {
				t.Error("the watcher caught up, so the test shows nothing")
			}
		})
	}
}

func TestAnEndedWatcherCountsUntilItsErrorIsRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := testConfig()
		config.MaxWatchers = 1
		f := start(t, config, 0)
		stuck := f.watch(WatchRequest{After: 1})
		f.churn(2 * broadBuffer)
		time.Sleep(2 * time.Minute)
		if _, err := f.Watch(overHTTP(t), WatchRequest{Selector: f.Everything(), Initial: true}); !apierrors.IsTooManyRequests(err) {
			t.Errorf("got %v", err)
		}
		expect(t, lastOf(drain(stuck), 2), "ERROR 410", "closed")
		if _, err := f.Watch(overHTTP(t), WatchRequest{Selector: f.Everything(), Initial: true}); err != nil {
			t.Errorf("once it is read: %v", err)
		}
	})
}

func TestABackfilledWatchThatHasSentNothingClosesCleanly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{Cache: New(testConfig()), t: t}
		a, b := f.entry(things.New("ns/a", ""), 7), f.entry(things.New("ns/b", ""), 8)
		f.Load([]*Entry{a, b})
		f.Start(10)
		f.Backfill([]Change{{Revision: 7, Entry: a}, {Revision: 8, Entry: b}}, 5, 10)
		sel, probe := things.Probed(t, prefix, "wanted=yes")
		probe.Gate = make(chan struct{})
		w := f.watch(WatchRequest{After: 5, Selector: sel})
		f.close(nil)
		close(probe.Gate)
		expect(t, drain(w), "closed")
	})
}
