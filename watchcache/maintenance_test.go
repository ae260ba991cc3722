package watchcache

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/crowsnest/crowsnest/internal/memory"
)

func TestThePauseBetweenRoundsOfMaintenance(t *testing.T) {
	const tick, rest = time.Second, 5 * time.Second
	for name, c := range map[string]struct {
		pendingWork
		want time.Duration
	}{
		"idle":                       {pendingWork{}, 0},
		"a watcher is behind":        {pendingWork{behind: true, untilBookmark: time.Minute}, tick},
		"something ages":             {pendingWork{aging: true}, rest},
		"a distant bookmark":         {pendingWork{untilBookmark: time.Minute}, 58 * time.Second},
		"a near bookmark":            {pendingWork{untilBookmark: time.Second / 2}, tick},
		"aging before the bookmark":  {pendingWork{aging: true, untilBookmark: time.Minute}, rest},
		"the bookmark before a rest": {pendingWork{aging: true, untilBookmark: 4 * time.Second}, 2 * time.Second},
	} {
		if got := c.pause(tick, rest); got != c.want {
			t.Errorf("%s: %v, want %v", name, got, c.want)
		}
	}
}

func TestBookmarksAreAnnouncedOnlyWhenNear(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config, began, calls := testConfig(), time.Now(), make(chan int, 100)
		config.BookmarksDue = func() { calls <- int(time.Since(began).Seconds()) }
		f := start(t, config, 0)
		f.watch(WatchRequest{After: 1})
		w := f.watch(WatchRequest{After: 1, Bookmarks: true})
		time.Sleep(59*time.Second + time.Millisecond)
		f.apply(7)
		time.Sleep(41 * time.Second)
		expect(t, drain(w), "BOOKMARK 7")
		w.Stop()

		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
		defer cancel()
		if _, err := f.Watch(ctx, WatchRequest{Selector: f.Everything(), After: 7, Bookmarks: true}); err != nil {
			t.Fatal(err)
		}
		time.Sleep(time.Hour)
		f.close(nil)
		close(calls)
		var got []int
		for second := range calls {
			got = append(got, second)
		}
		if want := []int{58, 59, 100}; !slices.Equal(got, want) {
			t.Errorf("announced at seconds %v, want %v", got, want)
		}
	})
}

func TestAnIdleCacheDoesNoMaintenance(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, testConfig(), 10)
		f.watch(WatchRequest{Initial: true, Bookmarks: true}).Stop()
		f.borrow(f.all())
		f.churn(3)
		time.Sleep(2 * time.Minute)
		if stats := f.Stats(); stats.HistoryEvents != 0 || stats.Memory[memory.Decoded] != 0 {
			t.Fatalf("it went to sleep too soon: %+v", stats)
		}
		if pause := f.round(time.Now()).pause(maxTick, maxIdleInterval); pause != 0 || len(f.activity) > 0 {
			t.Errorf("the next round is due in %v, or %d signals ask for one", pause, len(f.activity))
		}
	})
}
