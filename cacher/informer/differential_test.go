package informer_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/crowsnest/crowsnest/cacher/informer"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// byTag gives an object none, one or several values. Tags are what the transform makes of the label.
func byTag(obj any) ([]string, error) { return strings.Fields(obj.(pod).Annotations["tags"]), nil }

func addTags(obj any) (any, error) {
	p := obj.(pod)
	p.Annotations = map[string]string{"tags": strings.Join(strings.Split(p.Labels["tags"], ""), " ")}
	return p, nil
}

// view is all that can be read of an indexer.
func view(t *testing.T, indexer cache.Indexer) map[string]any {
	sorted := func(objects []any, err error) []any {
		expect.NoError(t, err)
		slices.SortFunc(objects, func(a, b any) int { return strings.Compare(keyOf(a.(pod)), keyOf(b.(pod))) })
		return objects
	}
	v := map[string]any{"list": sorted(indexer.List(), nil), "keys": slices.Sorted(slices.Values(indexer.ListKeys())), "revision": indexer.LastStoreSyncResourceVersion()}
	for name := range indexer.GetIndexers() {
		values := slices.Sorted(slices.Values(indexer.ListIndexFuncValues(name)))
		v["values of "+name] = values
		for _, value := range append(values, "none") {
			keys, err := indexer.IndexKeys(name, value)
			expect.NoError(t, err)
			v[name+"="+value], v["keys of "+name+"="+value] = sorted(indexer.ByIndex(name, value)), keys
		}
		for _, obj := range indexer.List() {
			v[name+" like "+keyOf(obj.(pod))] = sorted(indexer.Index(name, obj))
		}
	}
	for _, key := range append(indexer.ListKeys(), "no/such") {
		obj, exists, err := indexer.GetByKey(key)
		v["get "+key] = []any{obj, exists, err}
	}
	return v
}

type churn struct {
	*fixture
	random *rand.Rand
	exists map[string]bool
	writes int
}

func (c *churn) write(n int) {
	for range n {
		c.writes++
		id := fmt.Sprintf("ns%d/p%d", c.random.IntN(3), c.random.IntN(6))
		labels := []string{fmt.Sprint("v=", c.writes), "tags=" + "abcd"[c.random.IntN(3):][:c.random.IntN(3)]}
		switch {
		case !c.exists[id]:
			p := testenv.Pod(id, labels...)
			p.UID = types.UID(fmt.Sprint("uid-", c.writes))
			c.writer.MustCreate(c.t, p)
			c.exists[id] = true
		case c.random.IntN(3) == 0:
			c.writer.MustDelete(c.t, id)
			c.exists[id] = false
		default:
			c.writer.MustUpdate(c.t, id, testenv.SetLabels(labels...))
		}
	}
}

func TestSameAsClientGo(t *testing.T) {
	for seed := range uint64(3) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			c := &churn{fixture: newFixture(t), random: rand.New(rand.NewPCG(seed, 1)), exists: map[string]bool{}}
			if seed == 2 {
				c.cached.Destroy()
				c.cached = c.replica.OpenUncached(c.pods)
			}
			c.write(10)
			indexed := func(config *informer.Config) {
				config.Indexers = cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc}
			}
			ours, theirs := c.ours(indexed), c.theirs(indexed)
			// Each pair is a handler of ours and one of theirs.
			var pairs [][2]*recorder
			join := func() { pairs = append(pairs, [2]*recorder{record(t, ours), record(t, theirs)}) }
			join()
			join()
			for _, i := range []cache.SharedIndexInformer{ours, theirs} {
				expect.NoError(t, i.SetTransform(addTags))
				run(t, i)
			}
			compare := func(calls func([]string) []string) {
				t.Helper()
				for _, pair := range pairs {
					pair[0].await(c.etcd.State(c.pods, 0))
					pair[1].await(c.etcd.State(c.pods, 0))
					expect.Equal(t, "the calls", calls(pair[0].take(0)), calls(pair[1].take(0)))
				}
				expect.Equal(t, "the store", view(t, ours.GetIndexer()), view(t, theirs.GetIndexer()))
				expect.Equal(t, "the revision", ours.LastSyncResourceVersion(), theirs.GetStore().LastStoreSyncResourceVersion())
			}
			inOrder := func(calls []string) []string { return calls }
			inAnyOrder := func(calls []string) []string { return slices.Sorted(slices.Values(calls)) }
			notAtAll := func([]string) []string { return nil }
			// The last write is no deletion, so that a handler which knows the state has had every call.
			finish := func() { c.writer.MustUpdate(t, "last/write", testenv.SetLabels(fmt.Sprint("v=", c.writes))) }
			compare(inOrder)
			c.writer.MustCreate(t, testenv.Pod("last/write"))

			for round := range 8 {
				slow := pairs[c.random.IntN(len(pairs))]
				slow[0].held.Lock()
				slow[1].held.Lock()
				rebuild := round%2 == 1
				c.write(c.random.IntN(30))
				if rebuild {
					c.cached.Destroy()
					c.write(c.random.IntN(30))
					c.cached = c.replica.Start(c.pods)
				}
				c.write(1 + c.random.IntN(30))
				finish()
				// A slow handler holds up no other.
				for _, pair := range pairs {
					if pair != slow {
						pair[0].await(c.etcd.State(c.pods, 0))
					}
				}
				slow[0].held.Unlock()
				slow[1].held.Unlock()
				if rebuild { // Ours has skipped some states, as theirs does when it lists again.
					compare(notAtAll)
				} else {
					compare(inOrder)
				}
				if round == 2 {
					expect.NoError(t, ours.AddIndexers(cache.Indexers{"tag": byTag}))
					expect.NoError(t, theirs.AddIndexers(cache.Indexers{"tag": byTag}))
					join()
					compare(inAnyOrder)
				}
			}
		})
	}
}

// TestTheContract has both informers pass the same checks.
func TestTheContract(t *testing.T) {
	for name, newInformer := range map[string]func(*fixture, ...func(*informer.Config)) cache.SharedIndexInformer{"ours": (*fixture).ours, "client-go's": (*fixture).theirs} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			f.writer.MustCreate(t, testenv.Pod("ns/a", "v=1"))
			t.Run("life cycle", func(t *testing.T) { testLifeCycle(t, newInformer(f)) })
			t.Run("edits of the store", func(t *testing.T) { testEdits(t, newInformer(f)) })
			t.Run("resync", func(t *testing.T) {
				testResync(t, newInformer(f, func(c *informer.Config) { c.ResyncPeriod = time.Second }))
			})
		})
	}
}

func testLifeCycle(t *testing.T, i cache.SharedIndexInformer) {
	early, removed := record(t, i), record(t, i)
	expect.NoError(t, cache.ShutDownEventHandler(i, removed.registration))
	expect.NoError(t, i.RemoveEventHandler(removed.registration))
	expect.Equal(t, "before the start", []any{i.HasSynced(), i.IsStopped(), early.registration.HasSynced(), i.LastSyncResourceVersion()}, []any{false, false, false, ""})

	early.held.Lock()
	stop := run(t, i)
	expect.Equal(t, "the informer and a stalled handler have synced", []bool{i.GetController().HasSynced(), early.registration.HasSynced()}, []bool{true, false})
	early.held.Unlock()
	late := record(t, i)
	for _, r := range []*recorder{early, late} {
		await(t, r.registration.HasSyncedChecker())
		expect.Equal(t, "the calls", r.take(0), []string{"initial ns/a:1"})
	}
	expect.NoError(t, cache.ShutDownEventHandler(i, late.registration))
	expect.Equal(t, "the calls of a removed handler", removed.take(0), nil)
	i.RunWithContext(t.Context()) // A second run returns at once.

	_, unknownIndex := i.GetIndexer().ByIndex("none", "")
	expect.NoError(t, i.AddIndexers(cache.Indexers{"tag": byTag}))
	refusals := map[string]error{
		"an unknown index": unknownIndex, "an index twice": i.AddIndexers(cache.Indexers{"tag": byTag}), "another's registration": i.RemoveEventHandler(nil),
		"a late transform": i.SetTransform(addTags), "a late error handler": i.SetWatchErrorHandler(nil), "a late shard": i.SetShardSelector(nil),
	}
	stop()
	_, refusals["a handler after the end"] = i.AddEventHandler(early)
	refusals["an index after the end"] = i.AddIndexers(cache.Indexers{"other": byTag})
	for what, err := range refusals {
		if err == nil {
			t.Errorf("%s was accepted", what)
		}
	}
	expect.Equal(t, "after the end", []any{i.IsStopped(), i.GetStore().ListKeys()}, []any{true, []string{"ns/a"}})
}

func testEdits(t *testing.T, i cache.SharedIndexInformer) {
	expect.NoError(t, i.AddIndexers(cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc}))
	store := i.GetIndexer()
	object := func(name, revision string) pod {
		return &examplev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "own", Name: name, ResourceVersion: revision}}
	}
	expect.NoError(t, store.Replace([]any{object("a", "1"), object("b", "2")}, "3"))
	expect.NoError(t, errors.Join(store.Add(object("c", "4")), store.Update(object("a", "5")), store.Delete(object("b", "6")), store.Resync()))
	keys, err := store.IndexKeys(cache.NamespaceIndex, "own")
	expect.NoError(t, err)
	got, exists, err := store.Get(object("a", ""))
	expect.Equal(t, "the store", []any{keys, got, exists, err, store.LastStoreSyncResourceVersion()}, []any{[]string{"own/a", "own/c"}, object("a", "5"), true, nil, "6"})
	if store.Add(42) == nil {
		t.Error("a number was stored")
	}
	run(t, i)
	expect.Equal(t, "the keys after the first list", store.ListKeys(), []string{"ns/a"})
}

func testResync(t *testing.T, i cache.SharedIndexInformer) {
	usual, never := record(t, i), record(t, i, cache.HandlerOptions{ResyncPeriod: new(time.Duration(0))})
	run(t, i)
	expect.Equal(t, "the calls", usual.take(3)[:3], []string{"initial ns/a:1", "update ns/a:1 ns/a:1", "update ns/a:1 ns/a:1"})
	never.expect("initial ns/a:1")
}
