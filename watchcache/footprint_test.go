package watchcache

import (
	"fmt"
	"io"
	"maps"
	"math"
	"math/rand/v2"
	goruntime "runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/component-base/metrics/legacyregistry"

	"github.com/crowsnest/crowsnest/internal/compact"
)

// heapInUse collects twice, since pools let go only in the second cycle.
func heapInUse() int64 {
	goruntime.GC()
	goruntime.GC()
	var stats goruntime.MemStats
	goruntime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

// sibling returns the i-th thing of a workload, whose things share size random bytes.
func sibling(workload, i, size int) *thing {
	o := newThing(fmt.Sprintf("ns/workload-%d-%d", workload, i), fmt.Sprint("app=workload-", workload))
	shared := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(workload), byte(workload >> 8)}).Read(shared)
	o.UID, o.Annotations = types.UID(fmt.Sprintf("%036x", workload<<20+i)), map[string]string{"shared": string(shared)}
	return o
}

func siblings(workload, n, size int) (things []*thing) {
	for i := range n {
		things = append(things, sibling(workload, i, size))
	}
	return things
}

// remove deletes the things in one new revision.
func (f *fixture) remove(things ...*thing) {
	revision := f.Snapshot().revision + 1
	var changes []Change
	for _, o := range things {
		changes = append(changes, Change{Key: keyOf(o), Revision: revision})
	}
	f.apply(revision, changes...)
}

// rest lets history expire and repacking finish.
func (f *fixture) rest() {
	time.Sleep(f.config.HistoryWindow + 2*maxRest + repackInterval)
	synctest.Wait()
}

// checkHeap holds the cache's figures against the growth of the heap, which it returns.
func (f *fixture) checkHeap(before int64) int64 {
	f.t.Helper()
	synctest.Wait()
	const fixed = 64 << 10 // an empty cache with its series, and the test
	s, heap := f.Stats(), heapInUse()-before
	reported := s.EntryBytes + s.HistoryBytes
	f.t.Logf("heap %d, entries %d, history %d", heap, s.EntryBytes, s.HistoryBytes)
	if math.Abs(float64(heap-reported)) > 0.2*float64(reported)+fixed {
		f.t.Errorf("the heap grew by %d bytes, but %d are reported", heap, reported)
	}
	return heap
}

func TestReportedBytesAreTheHeap(t *testing.T) {
	for name, c := range map[string]struct {
		things   int
		thing    func(i int) *thing
		unpacked bool
		// The most bytes that one may take, and that an update of a label may add.
		limit, updateLimit int64
	}{
		"small":          {3000, func(i int) *thing { return sibling(i/50, i, 100) }, false, 400, 450},
		"siblings":       {2000, func(i int) *thing { return sibling(i/100, i, 5000) }, false, 600, 450},
		"large":          {20, func(i int) *thing { return sibling(i, i, 256<<10) }, false, 260 << 10, 2 << 10},
		"incompressible": {300, func(i int) *thing { return sibling(i, i, 4096) }, false, 5500, 600},
		"not packed":     {300, func(i int) *thing { return sibling(0, i, 4096) }, true, 7000, 7000},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				config := testConfig()
				config.Unpacked, config.Indexes = c.unpacked, []string{"l:app"}
				f := start(t, config, 0)
				write := func(label string) {
					for i := range c.things {
						o := c.thing(i)
						o.Labels["state"] = label
						f.put(o)
					}
				}
				before := heapInUse()
				write("new")
				f.rest()
				filled := f.checkHeap(before)
				write("old")
				updated := f.checkHeap(before)
				if each, added := filled/int64(c.things), (updated-filled)/int64(c.things); each > c.limit || added > c.updateLimit || c.unpacked && each < 4096 {
					t.Errorf("each takes %d bytes, and its update %d", each, added)
				}
				for i := range c.things {
					f.remove(c.thing(i))
				}
				f.checkHeap(before)
				f.rest()
				if s := f.Stats(); s.EntryBytes > 16<<10 || s.HistoryBytes != 0 {
					t.Errorf("with nothing left: %+v", s)
				}
			})
		})
	}
}

// Each of 40 things that stay is made among 35 pairs that share an annotation, and go again.
func TestSurvivorsKeepNoAnnotationsOfOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, withBudget(16<<20), 0)
		before := heapInUse()
		for survivor := range 40 {
			f.put(newThing(fmt.Sprint("ns/survivor-", survivor), ""))
			for pair := range 35 {
				things := siblings(35*survivor+pair, 2, 30_000)
				f.put(things...)
				f.remove(things...)
			}
		}
		if heap := f.checkHeap(before); heap > 18<<20 {
			t.Errorf("%d bytes are held on a budget of 16 MiB", heap)
		}
		f.rest()
		if heap := f.checkHeap(before); heap > 128<<10 {
			t.Errorf("40 tiny things hold %d bytes", heap)
		}
	})
}

// The things of a job share its name and UID, and one job in 30 leaves one behind.
func TestSurvivorsKeepNoNamesOfOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, withBudget(16<<20), 0)
		before := heapInUse()
		for job := range 3000 {
			things := siblings(job, 3, 36)
			f.put(things...)
			if job%30 == 0 {
				things = things[1:]
			}
			f.remove(things...)
		}
		f.checkHeap(before)
		f.rest()
		if heap := f.checkHeap(before); heap > 192<<10 || len(f.all()) != 100 {
			t.Errorf("%d things hold %d bytes", len(f.all()), heap)
		}
	})
}

func TestTheLastOfAWorkloadIsRepacked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const workloads, size = 20, 40_000
		f := start(t, testConfig(), 0)
		before := heapInUse()
		// A base holds this as it is, but by itself it is next to nothing.
		last := func(workload int) *thing {
			o := sibling(workload, 0, 2000)
			o.Annotations["padding"] = strings.Repeat(" ", size)
			return o
		}
		for workload := range workloads {
			things := siblings(workload, 40, 2000)[1:]
			for _, o := range things {
				o.Annotations = last(workload).Annotations
			}
			f.put(things...)
			f.put(last(workload))
			f.remove(things...)
		}
		survivors, w := f.all(), f.watch(WatchRequest{After: f.Snapshot().revision})

		time.Sleep(2 * repackInterval)
		if heap := f.checkHeap(before); heap < workloads*size {
			t.Fatalf("%d bytes are too few for a base in each workload", heap)
		}
		// A list holds these objects on no lease.
		loan := f.BorrowBriefly(survivors)
		f.rest()
		loan.Return()
		if heap := f.checkHeap(before); heap > workloads*size/4 {
			t.Errorf("%d survivors hold %d bytes", workloads, heap)
		}
		for _, e := range survivors {
			var workload int
			o := e.Object().(*thing)
			if _, err := fmt.Sscanf(o.Name, "workload-%d-0", &workload); err != nil || !maps.Equal(o.Annotations, last(workload).Annotations) || f.Snapshot().Get(e.key) != e {
				t.Errorf("repacking changed %s", e.key)
			}
		}
		expect(t, drain(w))
	})
}

func TestBackfillIsChargedWithItsBases(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, testConfig(), 0)
		before := heapInUse()
		var changes []Change
		for workload := range 20 {
			for _, o := range siblings(workload, 10, 30_000) {
				changes = append(changes, Change{Key: keyOf(o), Revision: 1, Previous: f.entry(o, 0)})
			}
		}
		f.Backfill(changes, 0, 1)
		if f.checkHeap(before); f.Stats().EntryBytes > 16<<10 || f.Stats().HistoryEvents != 200 {
			t.Errorf("after a backfill of deletions: %+v", f.Stats())
		}
	})
}

// unfaithful does not survive the check, as nothing can look up a NaN.
type unfaithful struct {
	thing
	Values map[float64]bool
}

func (u *unfaithful) DeepCopyObject() runtime.Object {
	return &unfaithful{*u.DeepCopy(), maps.Clone(u.Values)}
}

func TestAMismatchKeepsTheResourceUnpacked(t *testing.T) {
	config := testConfig()
	config.Resource = schema.GroupResource{Resource: "unfaithfuls"}
	config.NewFunc = func() runtime.Object { return &unfaithful{} }
	config.GetAttrs = func(runtime.Object) (labels.Set, fields.Set, error) { return nil, nil, nil }
	t.Cleanup(mispacked.Clear)
	isKept := func(c *Cache, obj *unfaithful) bool {
		e, err := c.NewEntry(prefix+"a", 1, 0, obj)
		if err != nil {
			t.Fatal(err)
		}
		shared, _ := e.view()
		return shared == runtime.Object(obj)
	}
	first := New(config)
	defer first.Close(nil)
	if isKept(first, &unfaithful{}) {
		t.Fatal("a sound object was not packed")
	}
	if !isKept(first, &unfaithful{Values: map[float64]bool{math.NaN(): true}}) || !isKept(first, &unfaithful{}) {
		t.Error("packing went on after a mismatch")
	}
	next := New(config)
	defer next.Close(nil)
	if !isKept(next, &unfaithful{}) {
		t.Error("the resource's next cache packs again")
	}

	families, err := legacyregistry.DefaultGatherer.Gather()
	var counted float64
	for _, family := range families {
		for _, series := range family.GetMetric() {
			if family.GetName() == "crowsnest_packing_mismatches_total" {
				counted += series.GetCounter().GetValue()
			}
		}
	}
	if counted != 1 {
		t.Errorf("%v mismatches were counted (%v)", counted, err)
	}
}

func TestLabelsBeyondTheVocabulary(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, testConfig(), 0)
		o := newThing("ns/greedy", "")
		for i := range maxNames {
			o.Labels[fmt.Sprint("name-", i)] = "greedy"
		}
		f.put(o)
		f.put(newThing("ns/other", "late=other,name-0=x"))
		if n := len(f.origin.names.places); n != maxNames {
			t.Errorf("the vocabulary has %d names", n)
		}
		for selector, want := range map[string]string{"late=other,name-0=x": "ns/other", "name-0=greedy,name-999=greedy,!late": "ns/greedy"} {
			var got []string
			for e := range f.Snapshot().Select(selectorOf(t, prefix, selector), "") {
				got = append(got, e.key)
			}
			expect(t, got, prefix+want)
		}
	})
}

// BenchmarkApply is the one writer of a cache of a million objects. Making the entries is not timed.
func BenchmarkApply(b *testing.B) {
	const held = 1_000_000
	c := New(testConfig())
	defer c.Close(nil)
	entry := func(i int, revision int64) *Entry {
		o := sibling(i/100, i, 16)
		e, err := c.NewEntry(keyOf(o), revision, 100, o)
		if err != nil {
			b.Fatal(err)
		}
		return e
	}
	for i := range held {
		c.Load([]*Entry{entry(i, 1)})
	}
	revision := int64(1)
	c.Start(revision)
	for _, batch := range []int{1, 100} {
		b.Run(fmt.Sprint("events per call=", batch), func(b *testing.B) {
			for left := b.N; left > 0; {
				b.StopTimer()
				changes := make([]Change, min(left, 10_000))
				for i := range changes {
					revision++
					e := entry(rand.IntN(held), revision)
					changes[i] = Change{Key: e.key, Revision: revision, Entry: e}
				}
				left -= len(changes)
				b.StartTimer()
				for some := range slices.Chunk(changes, batch) {
					if err := c.Apply(some, some[len(some)-1].Revision); err != nil {
						b.Fatal(err)
					}
				}
			}
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "events/s")
		})
	}
}

func TestAConfidentialObjectIsNoPartOfAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := testConfig()
		config.Confidential = true
		f := start(t, config, 0)
		things := siblings(0, 100, 2000)
		f.put(things...)
		f.put(things...)
		for _, e := range f.all() {
			if shared := e.packed.Load().Size() - compact.NewPacker(nil).PackAlone(e.identity(), e.Object()).Size(); shared != 0 {
				t.Fatalf("%s differs by %d bytes from one that is packed by itself", e.key, shared)
			}
		}
		for w := f.watch(WatchRequest{Initial: true}); len(w.result) > 0; {
			if err := (<-w.result).Object.(runtime.CacheableObject).CacheEncode("json", (&encoder{}).encode, io.Discard); err != nil {
				t.Fatal(err)
			}
		}
		if got := f.Stats().SharedBytes; got > 0 {
			t.Errorf("%d bytes are kept that neighbours share", got)
		}
	})
}
