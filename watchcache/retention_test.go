package watchcache

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/endpoints/request"
)

// flood rewrites things in another namespace, several times the budget of these tests.
func (f *fixture) flood(things int) (versions []weak.Pointer[Entry]) {
	for i := range 60 {
		o := noisy(fmt.Sprint("busy/", i%things), 128<<10)
		f.put(o)
		versions = append(versions, weak.Make(f.Snapshot().Get(keyOf(o))))
	}
	time.Sleep(3 * maxTick)
	return versions
}

func TestANeighboursWritesEndNoWatch(t *testing.T) {
	const own = 2 * broadBuffer
	for name, c := range map[string]struct {
		key, label string
		initial    bool
		// before is written before the watch is read at all.
		before, size int
	}{
		"starting":          {key: prefix + "ns/", initial: true, before: 3},
		"starting by label": {key: prefix, label: "n!=noisy", initial: true, before: 3},
		"lagging":           {key: prefix + "ns/", before: own},
		"self-served":       {key: prefix + "ns/", label: absent("x", maxSharedWeight+1), before: own},
		"heavy selector":    {key: prefix, label: "mine=1," + absent("x", maxSharedWeight), before: own},
		"live and paused":   {key: prefix + "ns/", before: 3, size: 64 << 10},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := start(t, withBudget(2<<20), own)
				versions := f.flood(30)
				w := f.watch(WatchRequest{Selector: selectorOf(t, c.key, c.label), Initial: c.initial, After: f.Snapshot().revision})
				want := c.before + 1
				if c.initial {
					want += own
				}
				write := func() {
					o := noisy("ns/0000", c.size)
					o.Labels = map[string]string{"mine": "1"}
					f.put(o)
				}
				for range c.before {
					write()
				}
				versions = append(versions, f.flood(30)...)
				write()
				versions = append(versions, f.flood(30)...)
				synctest.Wait()
				if got, events := alive(versions), f.Stats().HistoryEvents; got > 30+events {
					t.Errorf("%d of the neighbour's versions are alive, with %d events in history", got, events)
				}
				if got := drain(w); len(got) != want || got[want-1][:8] != "MODIFIED" {
					t.Errorf("%d events, ending in %.80q; want %d", len(got), lastOf(got, 2), want)
				}
				time.Sleep(2 * maxTick)
				if stats := f.Stats(); stats.Live != 1 || stats.SnapshotBytes != 0 {
					t.Errorf("afterwards: %+v", stats)
				}
			})
		})
	}
}

func TestAWatcherThatWaitsForItsClientHoldsNoneOfANeighboursEvents(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const own = 2 * narrowBuffer
		f := start(t, withBudget(2<<20), 0)
		for range own {
			f.put(newThing("ns/a", "mine=1"))
		}
		versions := f.rewrite(8, 128<<10, func() {})
		w := f.watch(WatchRequest{Selector: selectorOf(t, prefix, "mine=1"), After: 1})
		f.flood(1)
		if got := alive(versions[:len(versions)-1]); got > 0 {
			t.Errorf("%d of the neighbour's versions are alive", got)
		}
		if got := drain(w); len(got) != own {
			t.Errorf("%d events, ending in %.80q; want %d", len(got), lastOf(got, 2), own)
		}
	})
}

func TestOneUserCannotTakeAllQueues(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := testConfig()
		config.MaxWatchers, config.HistoryMaxEvents = 2*maxRetaining, 3*narrowBuffer
		f := start(t, config, 0)
		watchAs := func(name string) *Watcher {
			ctx := request.WithUser(t.Context(), &user.DefaultInfo{Name: name})
			w, err := f.Watch(ctx, WatchRequest{Selector: selectorOf(t, prefix, "owner="+name), After: f.Snapshot().revision})
			if err != nil {
				t.Fatal(err)
			}
			return w
		}
		stall := func(name string) {
			for range 2 * narrowBuffer {
				f.put(newThing("ns/"+name, "owner="+name))
			}
			f.flood(1)
		}
		for range maxRetaining {
			watchAs("greedy")
		}
		stall("greedy")
		modest := watchAs("modest")
		stall("modest")
		if got := drain(modest); len(got) != 2*narrowBuffer {
			t.Errorf("%d events, ending in %.80q", len(got), lastOf(got, 2))
		}
	})
}

func TestTheWatcherThatRetainsMostGivesWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const budget = 2 << 20
		f := start(t, withBudget(budget), 2*broadBuffer)
		modest := f.watch(WatchRequest{Selector: selectorOf(t, prefix+"ns/", ""), Initial: true})
		greedy := f.watch(WatchRequest{Selector: selectorOf(t, prefix, "!none"), Initial: true})
		f.churn(5)
		versions := f.flood(1)
		synctest.Wait()
		if got, used := alive(versions), f.config.Budget.ledger.Used(); got > f.Stats().HistoryEvents+1 || used > budget {
			t.Errorf("%d versions are alive, and %d bytes in use", got, used)
		}
		expect(t, lastOf(drain(greedy), 2), "ERROR 410", "closed")
		expect(t, lastOf(drain(modest), 1), "MODIFIED ns/churn@6 {}")
	})
}

func TestRetainedEventsAreThoseOfAPromptWatcher(t *testing.T) {
	for seed := range uint64(20) {
		synctest.Test(t, func(t *testing.T) {
			rng, config := rand.New(rand.NewPCG(seed, 0)), testConfig()
			config.HistoryMaxEvents = 200
			f := start(t, config, 0)
			own := WatchRequest{Selector: selectorOf(t, prefix+"ns0/", "a=1"), After: 1}
			prompt, slow := f.watch(own), f.watch(own)
			var want, got []string
			for range 600 {
				var things []*thing
				for i := range 1 + rng.IntN(10) {
					things = append(things, newThing(fmt.Sprintf("ns%d/%d", rng.IntN(20), i), fmt.Sprint("a=", rng.IntN(2))))
				}
				f.put(things...)
				want = append(want, drain(prompt)...)
				if rng.IntN(20) == 0 {
					time.Sleep(maxTick)
					for n := rng.IntN(6); n > 0 && len(slow.result) > 0; n-- {
						got = append(got, describe(<-slow.result))
					}
				}
			}
			expect(t, append(got, drain(slow)...), want...)
		})
	}
}
