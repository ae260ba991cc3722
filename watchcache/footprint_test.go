package watchcache

import (
	"fmt"
	"io"
	"maps"
	"math"
	"math/rand/v2"
	goruntime "runtime"
	"slices"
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
	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/watchcache/internal/things"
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
	o := things.New(fmt.Sprintf("ns/workload-%d-%d", workload, i), fmt.Sprint("app=workload-", workload))
	shared := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(workload), byte(workload >> 8)}).Read(shared)
	o.UID, o.Annotations = types.UID(fmt.Sprintf("%036x", workload<<20+i)), map[string]string{"shared": string(shared)}
	return o
}

func siblings(workload, n, size int) (objects []*thing) {
	for i := range n {
		objects = append(objects, sibling(workload, i, size))
	}
	return objects
}

// remove deletes the things in one new revision.
func (f *fixture) remove(objects ...*thing) {
	revision := f.Snapshot().Revision() + 1
	var changes []Change
	for _, o := range objects {
		changes = append(changes, Change{Key: things.Key(o), Revision: revision})
	}
	f.apply(revision, changes...)
}

// rest lets history expire.
func (f *fixture) rest() {
	time.Sleep(f.config.History.Window + 2*maxIdleInterval)
	synctest.Wait()
}

// checkHeap holds the cache's figures against the growth of the heap, which it returns.
func (f *fixture) checkHeap(before int64) int64 {
	f.t.Helper()
	synctest.Wait()
	const fixed = 64 << 10 // an empty cache with its series, and the test
	s, heap := f.Stats(), heapInUse()-before
	reported := s.Memory[memory.Entries] + s.Memory[memory.History]
	f.t.Logf("heap %d, entries %d, history %d", heap, s.Memory[memory.Entries], s.Memory[memory.History])
	if math.Abs(float64(heap-reported)) > 0.2*float64(reported)+fixed {
		f.t.Errorf("the heap grew by %d bytes, but %d are reported", heap, reported)
	}
	return heap
}

func TestReportedBytesAreTheHeap(t *testing.T) {
	for name, c := range map[string]struct {
		objects  int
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
					for i := range c.objects {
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
				if each, added := filled/int64(c.objects), (updated-filled)/int64(c.objects); each > c.limit || added > c.updateLimit || c.unpacked && each < 4096 {
					t.Errorf("each takes %d bytes, and its update %d", each, added)
				}
				for i := range c.objects {
					f.remove(c.thing(i))
				}
				f.checkHeap(before)
				f.rest()
				if s := f.Stats(); s.Memory[memory.Entries] > 16<<10 || s.Memory[memory.History] != 0 {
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
			f.put(things.New(fmt.Sprint("ns/survivor-", survivor), ""))
			for pair := range 35 {
				objects := siblings(35*survivor+pair, 2, 30_000)
				f.put(objects...)
				f.remove(objects...)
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
			objects := siblings(job, 3, 36)
			f.put(objects...)
			if job%30 == 0 {
				objects = objects[1:]
			}
			f.remove(objects...)
		}
		f.checkHeap(before)
		f.rest()
		if heap := f.checkHeap(before); heap > 192<<10 || len(f.all()) != 100 {
			t.Errorf("%d things hold %d bytes", len(f.all()), heap)
		}
	})
}

func TestTheLastOfAWorkloadHoldsAboutWhatStockWould(t *testing.T) {
	const workloads, size = 20, 40_000
	// Each survivor has that much in common with siblings of the full size, and that much of its own.
	for _, c := range []struct{ common, own int }{{size, 0}, {size * 9 / 10, size / 10}, {size / 2, size / 2}, {size * 3 / 5, 0}} {
		synctest.Test(t, func(t *testing.T) {
			f := start(t, testConfig(), 0)
			before, decoded := heapInUse(), 0
			for workload := range workloads {
				objects, last := siblings(workload, 10, size)[1:], sibling(workload, 0, c.common)
				last.Annotations["own"] = sibling(1000+workload, 0, c.own).Annotations["shared"]
				f.put(objects...)
				f.put(last)
				f.remove(objects...)
				decoded += compact.Measure(last)
			}
			// A list holds these objects meanwhile.
			_, giveBack := f.Borrow(f.all())
			f.rest()
			giveBack()
			if heap := f.checkHeap(before); heap > int64(decoded)*5/4 {
				t.Errorf("%+v: the survivors hold %d bytes, and would decoded hold %d", c, heap, decoded)
			}
		})
	}
}

func TestBackfillIsChargedWithItsBases(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, testConfig(), 0)
		before := heapInUse()
		var changes []Change
		for workload := range 20 {
			for _, o := range siblings(workload, 10, 30_000) {
				changes = append(changes, Change{Key: things.Key(o), Revision: 1, Previous: f.entry(o, 0)})
			}
		}
		f.Backfill(changes, 0, 1)
		if f.checkHeap(before); f.held(memory.Entries) > 16<<10 || f.Stats().HistoryEvents != 200 {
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
	config.Resource.Group = fmt.Sprint(time.Now().UnixNano()) // What has failed once stays unpacked for the life of the process.
	config.Metrics = telemetry.Acquire(config.Resource, config.Budget).Cached(nil)
	defer config.Metrics.Release()
	isKept := func(c *Cache, obj *unfaithful) bool {
		e, err := c.NewEntry(prefix+"a", 1, 0, obj)
		if err != nil {
			t.Fatal(err)
		}
		shared, giveBack := c.Borrow([]*Entry{e})
		defer giveBack()
		return shared[0] == runtime.Object(obj)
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

func TestLabelsBeyondTheTableOfNames(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, testConfig(), 0)
		o := things.New("ns/greedy", "")
		for i := range 1024 {
			o.Labels[fmt.Sprint("name-", i)] = "greedy"
		}
		f.put(o)
		f.put(things.New("ns/other", "late=other,name-0=x"))
		for label, want := range map[string]string{"late=other,name-0=x": "ns/other", "name-0=greedy,name-999=greedy,!late": "ns/greedy"} {
			var got []string
			for e := range f.Snapshot().Select(things.Selector(t, prefix, label), "") {
				got = append(got, e.Key())
			}
			expect(t, got, prefix+want)
		}
	})
}

// BenchmarkApply is the one writer of a cache of a million things. Making the entries is not timed.
func BenchmarkApply(b *testing.B) {
	const held = 1_000_000
	c := New(testConfig())
	defer c.Close(nil)
	entry := func(i int, revision int64) *Entry {
		o := sibling(i/100, i, 16)
		e, err := c.NewEntry(things.Key(o), revision, 100, o)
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
					changes[i] = Change{Key: e.Key(), Revision: revision, Entry: e}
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
		objects := siblings(0, 100, 2000)
		f.put(objects...)
		f.put(objects...)
		for _, e := range f.all() {
			if e.Bytes() < 2000 {
				t.Fatalf("%s keeps only %d bytes alive, so it shares the others", e.Key(), e.Bytes())
			}
		}
		for w := f.watch(WatchRequest{Initial: true}); len(w.ResultChan()) > 0; {
			if err := (<-w.ResultChan()).Object.(runtime.CacheableObject).CacheEncode("json", (&encoder{}).encode, io.Discard); err != nil {
				t.Fatal(err)
			}
		}
		if got := f.held(memory.Shared); got > 100*2000/20 {
			t.Errorf("%d bytes are kept that neighbours share", got)
		}
	})
}
