package subscriber_test

import (
	cryptorand "crypto/rand"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"

	"k8s.io/client-go/tools/cache"

	"github.com/crowsnest/crowsnest/cacher/subscriber"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

func TestMissedChangesAreReported(t *testing.T) {
	for name, compact := range map[string]bool{"etcd has the old states": false, "they are compacted": true} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			for _, id := range []string{"ns/deleted", "ns/recreated", "ns/same", "ns/updated"} {
				f.store.MustCreate(t, testenv.Pod(id, "v=1"))
			}
			typed, informer := newCalls(), newCalls()
			subscribe(t, f.source, subscriber.Config{}, typed.handler())
			_, err := f.source.AddEventHandler(t.Context(), subscriber.Config{}, informer)
			expect.NoError(t, err)
			typed.expect(t, "add ns/deleted:1", "add ns/recreated:1", "add ns/same:1", "add ns/updated:1", "synced")
			informer.expect(t, "initial ns/deleted:1", "initial ns/recreated:1", "initial ns/same:1", "initial ns/updated:1")

			f.store.Destroy()
			other := crowsnest.OpenUncached(t, f.pods, nil)
			other.MustDelete(t, "ns/deleted")
			other.MustDelete(t, "ns/recreated")
			recreated := testenv.Pod("ns/recreated", "v=2")
			recreated.UID = "another"
			other.MustCreate(t, recreated)
			other.MustCreate(t, testenv.Pod("ns/new", "v=1"))
			other.MustUpdate(t, "ns/updated", testenv.SetLabels("v=2"))
			other.MustUpdate(t, "ns/updated", testenv.SetLabels("v=3"))
			if compact {
				f.etcd.Compact(f.etcd.Revision())
			}
			f.replica.Open(f.pods)
			typed.expect(t, "delete ns/deleted:1", "delete ns/recreated:1", "add ns/new:1", "add ns/recreated:2", "update ns/updated:1 ns/updated:3")
			informer.expect(t, "tombstone ns/deleted ns/deleted:1", "tombstone ns/recreated ns/recreated:1", "add ns/new:1", "add ns/recreated:2", "update ns/updated:1 ns/updated:3")

			other.MustDelete(t, "ns/same")
			typed.expect(t, "delete ns/same:1")
			informer.expect(t, "delete ns/same:1")
		})
	}
}

func TestARestoreOfEtcdIsFollowedBack(t *testing.T) {
	f := newFixture(t)
	f.store.MustCreate(t, testenv.Pod("ns/a", "v=1"))
	backup := f.etcd.Backup()
	f.store.MustUpdate(t, "ns/a", testenv.SetLabels("v=2"))
	f.store.MustCreate(t, testenv.Pod("ns/b", "v=1"))
	got := newCalls()
	subscribe(t, f.source, subscriber.Config{}, got.handler())
	got.expect(t, "add ns/a:2", "add ns/b:1", "synced")

	f.etcd.Restore(backup, testenv.RestoreOptions{BumpRevision: 1000})
	got.expect(t, "delete ns/b:1", "update ns/a:2 ns/a:1")
}

func TestASubscriberThatFallsOutOfHistoryConverges(t *testing.T) {
	f := newFixture(t, func(s *settings.Settings) { s.HistoryMaxEvents, s.HistoryMinEvents = 8, 1 })
	f.etcd.Seed(f.pods, testenv.ManyPods("still", 5, 0))
	var stall sync.Mutex
	name, m := cryptorand.Text(), newMirror(t)
	subscribe(t, f.source, subscriber.Config{Name: name}, m.handler(func() {
		stall.Lock()
		defer stall.Unlock()
	}))

	random, exists := rand.New(rand.NewPCG(1, 2)), map[string]bool{}
	for range 3 {
		func() {
			stall.Lock()
			defer stall.Unlock()
			// A stalled watch can hold 256 events that history has dropped.
			for range 300 {
				switch id := fmt.Sprintf("ns/p%d", random.IntN(30)); {
				case !exists[id]:
					f.store.MustCreate(t, testenv.Pod(id))
					exists[id] = true
				case random.IntN(3) == 0:
					f.store.MustDelete(t, id)
					exists[id] = false
				default:
					f.store.MustUpdate(t, id, testenv.Touch)
				}
			}
			f.store.AwaitExpired(t, f.etcd.Revision()-20)
		}()
		m.await(f.etcd.State(f.pods, 0))
	}
	awaitLog(t, name, "will resynchronize")
}

// These methods make calls a handler for client-go.

func (c calls) OnAdd(obj any, initial bool) {
	if initial {
		c <- "initial " + show(obj.(pod))
	} else {
		c <- "add " + show(obj.(pod))
	}
}

func (c calls) OnUpdate(old, obj any) { c <- "update " + show(old.(pod)) + " " + show(obj.(pod)) }

func (c calls) OnDelete(obj any) {
	if tombstone, ok := obj.(cache.DeletedFinalStateUnknown); ok {
		c <- "tombstone " + tombstone.Key + " " + show(tombstone.Obj.(pod))
	} else {
		c <- "delete " + show(obj.(pod))
	}
}
