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

	"k8s.io/apimachinery/pkg/runtime"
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

// send returns how many of the entries had to be encoded.
func (e *encoder) send(t *testing.T, id runtime.Identifier, entries []*Entry) int {
	before := e.calls.Load()
	for _, entry := range entries {
		if err := (&eventObject{entry: entry}).CacheEncode(id, e.encode, io.Discard); err != nil {
			t.Error(err)
		}
	}
	return int(e.calls.Load() - before)
}

func TestClientsShareOneEncodeUntilItIsIdle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, e := start(t, testConfig(), 200), &encoder{}
		var wg sync.WaitGroup
		for range 8 {
			wg.Go(func() { e.send(t, "json", f.all()) })
		}
		wg.Wait()
		f.Borrow(f.all()).Return()
		if stats := f.Stats(); e.calls.Load() != 200 || stats.FrameBytes == 0 || stats.DecodedBytes == 0 {
			t.Fatalf("%d encodes; %+v", e.calls.Load(), stats)
		}
		var got writes
		_ = (&eventObject{entry: f.all()[0]}).CacheEncode("json", e.encode, &got)
		expect(t, got, "ns/0000@1 {n=0}")

		time.Sleep(time.Minute)
		if stats := f.Stats(); stats.FrameBytes+stats.DecodedBytes != 0 || slices.ContainsFunc(f.all(), func(e *Entry) bool { return e.forms.Load() != nil }) {
			t.Errorf("idle forms remain: %+v", stats)
		}
	})
}

func TestTablesFailuresAndFloodsOfEncodingsAreNotKept(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, e := start(t, testConfig(), 1), &encoder{}
		table := runtime.Identifier(`{"target":"meta.k8s.io/v1, Kind=Table"}`)
		if got := e.send(t, table, f.all()) + e.send(t, table, f.all()); got != 2 {
			t.Errorf("two tables took %d encodes", got)
		}
		failure := errors.New("no")
		if err := (&eventObject{entry: f.all()[0]}).CacheEncode("json", func(runtime.Object, io.Writer) error { return failure }, io.Discard); !errors.Is(err, failure) {
			t.Errorf("got %v", err)
		}
		if got := e.send(t, "json", f.all()) + e.send(t, "json", f.all()); got != 1 {
			t.Errorf("%d encodes after a failure", got)
		}
		for i := range 100 {
			e.send(t, runtime.Identifier(fmt.Sprint(i)), f.all())
		}
		if _, kept := f.all()[0].find("none"); kept != maxFrames {
			t.Errorf("%d frames are kept", kept)
		}
	})
}

func TestAScanLargerThanTheBudgetSparesWhatIsUseful(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := testConfig()
		config.Budget = NewBudget(400<<10, 30*time.Second)
		f, e := start(t, config, 2000), &encoder{}
		hot, rest := f.all()[:50], f.all()[50:]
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
		if got := f.Stats().FrameBytes; got > 400<<10 {
			t.Errorf("frames take %d bytes", got)
		}
	})
}

func TestConcurrentListsShareObjectsBeyondTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := testConfig()
		config.Budget = NewBudget(64<<10, 30*time.Second)
		f := start(t, config, 1000)
		first, second := f.Borrow(f.all()), f.Borrow(f.all())
		if !slices.Equal(slices.Collect(first.Objects()), slices.Collect(second.Objects())) {
			t.Error("the lists hold separate copies")
		}
		first.Return()
		second.Return()
		if kept := slices.DeleteFunc(f.all(), func(e *Entry) bool { return e.forms.Load() == nil }); len(kept) == 0 || len(kept) > 200 {
			t.Errorf("%d objects are kept after the lists", len(kept))
		}
	})
}

func TestCachesShareTheBudgetForHistoryFairly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := testConfig()
		config.Budget = NewBudget(200<<10, 30*time.Second)
		quiet, busy := start(t, config, 0), start(t, config, 0)
		quiet.churn(20)
		busy.churn(2000)
		if q, b := quiet.Stats(), busy.Stats(); q.HistoryEvents != 20 || b.HistoryEvents < 100 || q.HistoryBytes+b.HistoryBytes > 200<<10 {
			t.Errorf("quiet: %+v\nbusy: %+v", q, b)
		}
		(&encoder{}).send(t, "json", busy.all())
		quiet.close(nil)
		busy.close(nil)
		if config.Budget.ledger.Used() != 0 {
			t.Error("closed caches still count against the budget")
		}
	})
}

func TestAConsumerCannotChangeWhatOthersSee(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, e := start(t, testConfig(), 1), &encoder{}
		rude, polite := f.watch(WatchRequest{After: 1}), f.watch(WatchRequest{After: 1})
		f.put(newThing("ns/0000", "n=new"))

		obj := (<-rude.ResultChan()).Object.(*eventObject)
		obj.GetObject().(*thing).Labels["n"] = "copy"
		obj.Previous().(*thing).Labels["n"] = "previous"
		obj.GetLabels()["n"] = "getter"
		obj.SetName("renamed")
		var got writes
		_ = obj.DeepCopyObject().(*eventObject).CacheEncode("json", e.encode, &got)

		other := (<-polite.ResultChan()).Object.(*eventObject)
		_ = other.CacheEncode("json", e.encode, &got)
		expect(t, []string{got[0], got[2], obj.GetName(), other.GetName(), describeThing("was", other.Previous().(*thing))},
			"ns/renamed@2 {n=getter}", "ns/0000@2 {n=new}", "renamed", "0000", "was ns/0000@1 {n=0}")
	})
}
