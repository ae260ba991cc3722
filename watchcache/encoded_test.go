package watchcache

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/watchcache/internal/things"
)

// encoder writes frames of about a kilobyte, in two pieces, and vandalizes the object afterwards.
type encoder struct{ calls atomic.Int64 }

func (e *encoder) encode(obj runtime.Object, w io.Writer) error {
	e.calls.Add(1)
	o := obj.(*thing)
	_, _ = io.WriteString(w, describeThing("", o))
	o.Labels["vandal"] = "yes"
	_, err := io.WriteString(w, strings.Repeat(" ", 900))
	return err
}

type writes []string

func (w *writes) Write(p []byte) (int, error) {
	*w = append(*w, strings.TrimSpace(string(p)))
	return len(p), nil
}

// objects returns the objects of an ADDED event for each thing, as the watchers of a live event get them.
func (f *fixture) objects(n int) (all []runtime.CacheableObject) {
	w := f.watch(WatchRequest{After: f.Snapshot().Revision()})
	defer w.Stop()
	for i := range n {
		f.put(things.New(fmt.Sprintf("ns/%04d", i), fmt.Sprint("n=", i)))
		all = append(all, (<-w.ResultChan()).Object.(runtime.CacheableObject))
	}
	return all
}

// send returns how many of the objects had to be encoded.
func (e *encoder) send(t *testing.T, id runtime.Identifier, objects []runtime.CacheableObject) int {
	before := e.calls.Load()
	for _, o := range objects {
		if err := o.CacheEncode(id, e.encode, io.Discard); err != nil {
			t.Error(err)
		}
	}
	return int(e.calls.Load() - before)
}

func TestClientsShareOneEncodeUntilItIsIdle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, e := start(t, testConfig(), 0), &encoder{}
		all := f.objects(200)
		var wg sync.WaitGroup
		for range 8 {
			wg.Go(func() { e.send(t, "json", all) })
		}
		wg.Wait()
		if stats := f.Stats(); e.calls.Load() != 200 || stats.Memory[memory.Frames] == 0 {
			t.Fatalf("%d encodes; %+v", e.calls.Load(), stats)
		}
		var got writes
		_ = all[0].CacheEncode("json", e.encode, &got)
		expect(t, got, "ns/0000@2 {n=0}")

		time.Sleep(time.Minute)
		if stats := f.Stats(); stats.Memory[memory.Frames] != 0 {
			t.Errorf("idle frames remain: %+v", stats)
		}
	})
}

func TestTablesFailuresAndFloodsOfEncodingsAreNotKept(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, e := start(t, testConfig(), 0), &encoder{}
		all := f.objects(1)
		table := runtime.Identifier(`{"target":"meta.k8s.io/v1, Kind=Table"}`)
		if got := e.send(t, table, all) + e.send(t, table, all); got != 2 {
			t.Errorf("two tables took %d encodes", got)
		}
		failure := errors.New("no")
		if err := all[0].CacheEncode("json", func(runtime.Object, io.Writer) error { return failure }, io.Discard); !errors.Is(err, failure) {
			t.Errorf("got %v", err)
		}
		if got := e.send(t, "json", all) + e.send(t, "json", all); got != 1 {
			t.Errorf("%d encodes after a failure", got)
		}
		for i := range 100 {
			e.send(t, runtime.Identifier(fmt.Sprint(i)), all)
		}
		if kept := f.held(memory.Frames); kept > maxFrames*3<<10 || e.send(t, "0", all)+e.send(t, "99", all) != 1 {
			t.Errorf("%d bytes of frames are kept, or not the first", kept)
		}
	})
}

func TestAScanLargerThanTheBudgetSparesWhatIsUseful(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := testConfig()
		config.Budget, config.History.MaxEvents = memory.NewBudget(400<<10), 1
		f, e := start(t, config, 0), &encoder{}
		all := f.objects(2000)
		hot, rest := all[:50], all[50:]
		e.send(t, "json", hot)
		e.send(t, "json", hot)
		e.send(t, "json", rest)
		if misses := e.send(t, "json", rest); misses > len(rest)-100 {
			t.Errorf("a repeated scan missed %d of %d: it evicts its own frames", misses, len(rest))
		}
		if misses := e.send(t, "json", hot); misses > 0 {
			t.Errorf("the scan evicted %d hot frames", misses)
		}
		// A full budget still lets the watchers of a live event share its frame.
		if misses := e.send(t, "proto", hot[:5]) + e.send(t, "proto", hot[:5]); misses != 5 {
			t.Errorf("%d encodes of 5 new frames", misses)
		}
		if got := f.held(memory.Frames); got > 400<<10 {
			t.Errorf("frames take %d bytes", got)
		}
	})
}

func TestListsShareDecodedObjectsAndKeepNone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, withBudget(64<<10), 1000)
		first, returnFirst := f.Borrow(f.all())
		oneCopy := f.held(memory.Decoded)
		second, returnSecond := f.Borrow(f.all())
		if returnFirst(); !slices.Equal(first, second) || oneCopy == 0 || f.held(memory.Decoded) != oneCopy {
			t.Errorf("the lists hold separate copies, or %d bytes in place of %d", f.held(memory.Decoded), oneCopy)
		}
		returnSecond()
		third, returnThird := f.Borrow(f.all()[:1])
		if returnThird(); third[0] == first[0] || f.held(memory.Decoded) != 0 {
			t.Errorf("%d bytes are kept after the lists", f.held(memory.Decoded))
		}
	})
}

func TestADeletionHasAFrameOfItsOwn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, e := start(t, testConfig(), 0), &encoder{}
		first, second := f.watch(WatchRequest{After: 1}), f.watch(WatchRequest{After: 1})
		f.churn(1)
		f.remove(things.New("ns/churn", ""))
		var got writes
		for _, w := range []*Watcher{first, first, second, second} {
			_ = (<-w.ResultChan()).Object.(runtime.CacheableObject).CacheEncode("json", e.encode, &got)
		}
		expect(t, append(got, fmt.Sprint(e.calls.Load())), "ns/churn@2 {}", "ns/churn@3 {}", "ns/churn@2 {}", "ns/churn@3 {}", "2")
	})
}

func TestCachesShareTheBudgetForHistoryFairly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := testConfig()
		config.Budget = memory.NewBudget(200 << 10)
		quiet, busy := start(t, config, 0), start(t, config, 0)
		quiet.churn(20)
		busy.churn(2000)
		if q, b := quiet.Stats(), busy.Stats(); q.HistoryEvents != 20 || b.HistoryEvents < 100 || q.Memory[memory.History]+b.Memory[memory.History] > 200<<10 {
			t.Errorf("quiet: %+v\nbusy: %+v", q, b)
		}
		(&encoder{}).send(t, "json", busy.objects(10))
		quiet.close(nil)
		busy.close(nil)
		if config.Budget.Used() != 0 {
			t.Error("closed caches still count against the budget")
		}
	})
}

func TestAConsumerCannotChangeWhatOthersSee(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, e := start(t, testConfig(), 1), &encoder{}
		rude, polite := f.watch(WatchRequest{After: 1}), f.watch(WatchRequest{After: 1})
		f.put(things.New("ns/0000", "n=new"))

		obj := (<-rude.ResultChan()).Object.(fullObject)
		obj.GetObject().(*thing).Labels["n"] = "copy"
		obj.GetLabels()["n"] = "getter"
		obj.SetName("renamed")
		var got writes
		_ = obj.DeepCopyObject().(fullObject).CacheEncode("json", e.encode, &got)

		other := (<-polite.ResultChan()).Object.(fullObject)
		_ = other.CacheEncode("json", e.encode, &got)
		expect(t, []string{got[0], got[2], obj.GetName(), other.GetName()},
			"ns/renamed@2 {n=getter}", "ns/0000@2 {n=new}", "renamed", "0000")
	})
}

// fullObject is all that an event's object can do.
type fullObject interface {
	runtime.Object
	runtime.CacheableObject
	metav1.Object
}
