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

	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/watchcache/internal/selector"
	"github.com/crowsnest/crowsnest/watchcache/internal/things"
)

// flood rewrites things in another namespace, several times the budget of these tests.
func (f *fixture) flood(objects int) (versions []weak.Pointer[Entry]) {
	for i := range 60 {
		o := noisy(fmt.Sprint("busy/", i%objects), 128<<10)
		f.put(o)
		versions = append(versions, weak.Make(f.Snapshot().Get(things.Key(o))))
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
		"self-filtering":    {key: prefix + "ns/", label: things.Absent("x", selector.MaxLightWeight+1), before: own},
		"heavy selector":    {key: prefix, label: "mine=1," + things.Absent("x", selector.MaxLightWeight), before: own},
		"live and paused":   {key: prefix + "ns/", before: 3, size: 64 << 10},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := start(t, withBudget(2<<20), own)
				versions := f.flood(30)
				w := f.watch(WatchRequest{Selector: things.Selector(t, c.key, c.label), Initial: c.initial, After: f.Snapshot().Revision()})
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
				if stats := f.Stats(); stats.Live != 1 || stats.Memory[memory.Snapshots] != 0 {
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
			f.put(things.New("ns/a", "mine=1"))
		}
		versions := f.rewrite(8, 128<<10, func() {})
		w := f.watch(WatchRequest{Selector: things.Selector(t, prefix, "mine=1"), After: 1})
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
		config.MaxWatchers, config.History.MaxEvents = 2*maxRetaining, 3*narrowBuffer
		f := start(t, config, 0)
		watchAs := func(name string) *Watcher {
			ctx := request.WithUser(t.Context(), &user.DefaultInfo{Name: name})
			w, err := f.Watch(ctx, WatchRequest{Selector: things.Selector(t, prefix, "owner="+name), After: f.Snapshot().Revision()})
			if err != nil {
				t.Fatal(err)
			}
			return w
		}
		stall := func(name string) {
			for range 2 * narrowBuffer {
				f.put(things.New("ns/"+name, "owner="+name))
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
		modest := f.watch(WatchRequest{Selector: things.Selector(t, prefix+"ns/", ""), Initial: true})
		greedy := f.watch(WatchRequest{Selector: things.Selector(t, prefix, "!none"), Initial: true})
		f.churn(5)
		versions := f.flood(1)
		synctest.Wait()
		if got, used := alive(versions), f.config.Budget.Used(); got > f.Stats().HistoryEvents+1 || used > budget {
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
			config.History.MaxEvents = 200
			f := start(t, config, 0)
			own := WatchRequest{Selector: things.Selector(t, prefix+"ns0/", "a=1"), After: 1}
			prompt, slow := f.watch(own), f.watch(own)
			var want, got []string
			for range 600 {
				var objects []*thing
				for i := range 1 + rng.IntN(10) {
					objects = append(objects, things.New(fmt.Sprintf("ns%d/%d", rng.IntN(20), i), fmt.Sprint("a=", rng.IntN(2))))
				}
				f.put(objects...)
				want = append(want, drain(prompt)...)
				if rng.IntN(20) == 0 {
					time.Sleep(maxTick)
					for n := rng.IntN(6); n > 0 && len(slow.ResultChan()) > 0; n-- {
						got = append(got, describe(<-slow.ResultChan()))
					}
				}
			}
			expect(t, append(got, drain(slow)...), want...)
		})
	}
}
