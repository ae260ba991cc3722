package encoded

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	goruntime "runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/memory"
)

// world is a store with a budget of its own, and a meter.
type world struct {
	*Store
	tracker *memory.Tracker
	encoded atomic.Int64
	check   bool
}

func newWorld(budget int64) *world {
	w := &world{tracker: memory.NewBudget(budget).Track(nil)}
	w.Store = NewStore(Config{Idle: time.Minute}, w.tracker)
	return w
}

const roomy = 1 << 30

// chunksOf returns all that the objects' slots lead to.
func chunksOf(objects []Object) map[*cachedChunk]bool {
	all := map[*cachedChunk]bool{}
	for _, o := range objects {
		for r := o.Slot().refs.Load(); r != nil && r != retired; r = r.next {
			all[r.cachedChunk] = true
		}
	}
	return all
}

func (w *world) Encoded(n int)    { w.encoded.Add(int64(n)) }
func (w *world) Sending(int) bool { return w.check }

type object struct {
	key      string
	revision int64
	weight   int
	noise    string // replaces the usual text
	slot     Slot
}

func (o *object) Key() string            { return o.key }
func (o *object) Revision() int64        { return o.revision }
func (o *object) Weight() int            { return o.weight }
func (o *object) Slot() *Slot            { return &o.slot }
func (o *object) Object() runtime.Object { return &runtime.Unknown{Raw: []byte(o.text())} }

// text is too short for a dictionary at some revisions, and too long for one at others.
func (o *object) text() string {
	if o.noise != "" {
		return o.noise
	}
	return strings.Repeat(fmt.Sprint(o.key, "@", o.revision), []int{1, 20, 30, 1, 40, 20, 8000}[o.revision%7])
}

func (w *world) objects(n, weight int) (all []Object) {
	for i := range n {
		all = append(all, &object{key: fmt.Sprintf("/%04d", i), revision: int64(i % 6), weight: weight})
	}
	return all
}

func changed(o Object, revision int64) Object {
	old := o.(*object)
	return &object{key: old.key, revision: revision, weight: old.weight}
}

func encodeRaw(objects []runtime.Object, _ *bytes.Buffer) (items [][]byte, err error) {
	for _, obj := range objects {
		items = append(items, obj.(*runtime.Unknown).Raw)
	}
	return items, nil
}

// send fails unless a client gets the objects' text.
func (w *world) send(ctx context.Context, encode Encoder, objects []Object, filtered, zipped bool) error {
	var wire bytes.Buffer
	out, sender := NewOutput(&wire, zipped), (Sender{Format: Format{ID: "text", Separator: ",", Encode: encode}, Meter: w})
	for stage := range w.Stages(slices.Values(objects), filtered) {
		before := out.Size()
		if err := sender.Send(ctx, "", stage, out); err != nil {
			return err
		}
		if size, err := sender.Size(ctx, stage, zipped); err != nil || size-int64(len(",")) != out.Size()-before {
			return fmt.Errorf("sent %d bytes, and measured %d: %w", out.Size()-before, size, err)
		}
		out.add([]byte(","))
	}
	if err := out.Close(); err != nil {
		return err
	}
	var body io.Reader = &wire
	if zipped {
		var err error
		if body, err = gzip.NewReader(body); err != nil {
			return err
		}
	}
	var want strings.Builder
	for _, o := range objects {
		want.WriteString(o.(*object).text() + ",")
	}
	if got, err := io.ReadAll(body); err != nil || string(got) != want.String() {
		return fmt.Errorf("got %.100q, want %.100q: %w", got, want.String(), err)
	}
	return nil
}

func TestAnySelectionUnderChangeAndEviction(t *testing.T) {
	r, w := rand.New(rand.NewPCG(1, 0)), newWorld(48<<10)
	w.check = true
	all := w.objects(400, stageWeight/150)
	for round := range int64(25) {
		for range 3 {
			i := r.IntN(len(all))
			w.Retire(all[i].Slot())
			all[i] = changed(all[i], 10+round)
		}
		var clients sync.WaitGroup
		for range 4 {
			from, gaps, zipped := r.IntN(100), r.IntN(3) == 0, r.IntN(3) > 0
			selected := slices.DeleteFunc(slices.Clone(all[from:from+1+r.IntN(300)]), func(Object) bool { return gaps && r.IntN(9) == 0 })
			clients.Go(func() {
				if err := w.send(t.Context(), encodeRaw, selected, gaps, zipped); err != nil {
					t.Errorf("round %d: %v", round, err)
				}
			})
		}
		w.Supersede(all[r.IntN(len(all))].Slot())
		clients.Wait()
		expect.AtMost(t, "bytes in use", w.tracker.Used(), w.tracker.Limit())
	}
	for _, o := range all {
		w.Retire(o.Slot())
	}
	expect.Equal(t, "bytes of retired objects", w.tracker.Used(), 0)
}

func TestOnlyWhatChangedIsMadeAgain(t *testing.T) {
	w := newWorld(roomy)
	all := w.objects(2000, 0)
	made := func(objects []Object, filtered bool) (encoded, chunks int) {
		encodedBefore, before := w.encoded.Load(), chunksOf(all)
		expect.NoError(t, w.send(t.Context(), encodeRaw, objects, filtered, true))
		after := chunksOf(all)
		maps.DeleteFunc(after, func(c *cachedChunk, _ bool) bool { return before[c] })
		return int(w.encoded.Load() - encodedBefore), len(after)
	}
	expectMade := func(what string, objects []Object, wantEncoded, maxChunks int) {
		t.Helper()
		encoded, chunks := made(objects, false)
		expect.Equal(t, what+": objects encoded", encoded, wantEncoded)
		expect.AtMost(t, what+": chunks and blocks", chunks, maxChunks)
	}
	expectMade("at first", all, len(all), len(all)/runWindow)
	expectMade("again", all, 0, 0)
	expectMade("a page", all[333:1333], 0, 2)
	all[1000] = changed(all[1000], 8)
	expectMade("after a change", all, 1, 2)

	for skipped := range 20 {
		encoded, _ := made(slices.Delete(slices.Clone(all), 50*skipped, 50*skipped+1), true)
		expect.Equal(t, "objects encoded for a selector", encoded, 0)
	}
	expectMade("after many selectors", all, 0, 2)
}

func TestBlocksTakeThePlaceOfChunks(t *testing.T) {
	w := newWorld(roomy)
	all := w.objects(2000, 0)
	expect.NoError(t, w.send(t.Context(), encodeRaw, all, false, false))
	var clients sync.WaitGroup
	for range 4 {
		clients.Go(func() {
			if err := w.send(t.Context(), encodeRaw, all, false, true); err != nil {
				t.Error(err)
			}
		})
	}
	clients.Wait()
	// The first and last runs are partial, so each of their objects may keep a chunk.
	runs := slices.Collect(runs(slices.Values(all), false))
	ends := len(runs[0].objects) + len(runs[len(runs)-1].objects)
	expect.AtMost(t, "chunks", len(chunksOf(all)), len(runs)+ends/chunkLen+4)

	var scattered []Object
	for i := 0; i < len(all); i += 7 {
		scattered = append(scattered, all[i])
	}
	expect.NoError(t, w.send(t.Context(), encodeRaw, scattered, true, false))
	expect.NoError(t, w.send(t.Context(), encodeRaw, all, false, false))
	expect.Equal(t, "objects encoded", int(w.encoded.Load()), len(all))
}

func TestAChangeLeavesNoOldBlockBehind(t *testing.T) {
	w := newWorld(roomy)
	all := w.objects(600, 0) // so that, whatever the seed, the changes are far from the partial first and last runs
	expect.NoError(t, w.send(t.Context(), encodeRaw, all, false, true))
	chunks, history := len(chunksOf(all)), slices.Clone(all)
	for i := 290; i < 310; i++ {
		w.Supersede(all[i].Slot())
		all[i] = changed(all[i], 8)
		expect.NoError(t, w.send(t.Context(), encodeRaw, all, false, true))
	}
	expect.Equal(t, "chunks", len(chunksOf(slices.Concat(all, history))), chunks)
	expect.NoError(t, w.send(t.Context(), encodeRaw, history, false, true))
}

func TestLargeObjectsThatAreAlikeAreKept(t *testing.T) {
	w, bundle := newWorld(roomy), make([]byte, 36<<10)
	_, _ = rand.NewChaCha8([32]byte{}).Read(bundle)
	all := w.objects(100, 48<<10)
	for _, o := range all {
		o.(*object).noise = o.Key() + base64.StdEncoding.EncodeToString(bundle)
	}
	for range 2 {
		expect.NoError(t, w.send(t.Context(), encodeRaw, all, false, true))
		goruntime.GC()
	}
	expect.Equal(t, "objects encoded", int(w.encoded.Load()), len(all))
}

func TestASenderOutlivesAnothersFailure(t *testing.T) {
	for name, fail := range map[string]func() error{"error": func() error { return io.ErrUnexpectedEOF }, "panic": func() error { panic("no") }} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w, release := newWorld(roomy), make(chan struct{})
				all := w.objects(50, 0)
				start := func(ctx context.Context, encode Encoder) <-chan error {
					result := make(chan error, 1)
					go func() { result <- w.send(ctx, encode, all, false, true) }()
					synctest.Wait()
					return result
				}
				first := start(t.Context(), func([]runtime.Object, *bytes.Buffer) ([][]byte, error) { <-release; return nil, fail() })
				ctx, leave := context.WithCancel(t.Context())
				patient, impatient := start(t.Context(), encodeRaw), start(ctx, encodeRaw)
				expect.Equal(t, "objects encoded beside the first", w.encoded.Load(), 0)
				leave()
				expect.Equal(t, "the impatient one has left", errors.Is(<-impatient, context.Canceled), true)
				close(release)
				expect.Equal(t, "the first has failed", <-first != nil, true)
				expect.NoError(t, <-patient)
			})
		})
	}
}

func TestACheckFindsDamagedBytes(t *testing.T) {
	for _, zipped := range []bool{false, true} {
		w := newWorld(roomy)
		w.check = true
		all := []Object{changed(w.objects(1, 0)[0], 0)}
		unread := job{Format: Format{ID: "text", Encode: encodeRaw}, store: w.Store, role: asItem, runs: []encodedRun{{run: run{objects: all}}}}
		expect.NoError(t, unread.loadItems(t.Context(), false))
		data := all[0].Slot().refs.Load().kept.data
		data[len(data)-1] ^= 1
		if err := w.send(t.Context(), encodeRaw, all, false, zipped); !errors.Is(err, ErrMismatch) {
			t.Errorf("gzip %t: got %v", zipped, err)
		}
	}
}

func TestSplit(t *testing.T) {
	var got [][]int
	for piece := range split(slices.Values([]int{1, 1, 1, 1, 9, 2, 3, 1}), func(n int) int { return n }, 5, 3) {
		got = append(got, piece)
	}
	expect.Equal(t, "split", got, [][]int{{1, 1, 1}, {1}, {9}, {2, 3}, {1}})
}

func TestDivideLeavesNoSmallRemainder(t *testing.T) {
	const most = 10
	for _, bound := range []struct{ weight, maxLen int }{{1, most}, {runWeight / most, 1000}} {
		var all []int
		for n := range 5 * most {
			var joined []int
			for piece, weight := range splitEvenly(all, func(int) int { return bound.weight }, bound.maxLen) {
				if len(piece) < min(n, most/2) || len(piece) > most || weight != len(piece)*bound.weight {
					t.Errorf("%d objects of weight %d: a piece of %d that weighs %d", n, bound.weight, len(piece), weight)
				}
				joined = append(joined, piece...)
			}
			expect.Equal(t, "objects", joined, all)
			all = append(all, n)
		}
	}
}

func TestDivideMovesOnlyWhatFits(t *testing.T) {
	all := slices.Concat(slices.Repeat([]int{runWeight / 20}, 20), slices.Repeat([]int{runWeight / 5}, 4))
	var lengths []int
	for piece := range splitEvenly(all, func(n int) int { return n }, chunkLen) {
		lengths = append(lengths, len(piece))
	}
	expect.Equal(t, "lengths", lengths, []int{16, 8})
}

func TestAFlushedOutputHoldsNothing(t *testing.T) {
	var wire bytes.Buffer
	out := NewOutput(&wire, true)
	_, err := out.Write(bytes.Repeat([]byte("event"), 100))
	expect.NoError(t, errors.Join(err, out.Flush()))
	if out.held != nil || wire.Len() == 0 || wire.Len() > 100 {
		t.Errorf("it wrote %d bytes, and holds %v", wire.Len(), out.held)
	}
}

func TestWhatDoesNotCompressIsNotKept(t *testing.T) {
	random, w := rand.NewChaCha8([32]byte{}), newWorld(roomy)
	all := w.objects(100, 0)
	for _, o := range all {
		secret := make([]byte, 4096)
		_, _ = random.Read(secret)
		o.(*object).noise = base64.StdEncoding.EncodeToString(secret)
	}
	held := job{Format: Format{ID: "text", Encode: encodeRaw}, store: w.Store, role: asItem, meter: w, runs: []encodedRun{{run: run{objects: all}}}}
	expect.NoError(t, held.loadItems(t.Context(), false))
	goruntime.GC()
	expect.NoError(t, w.send(t.Context(), encodeRaw, all, false, true))
	expect.Equal(t, "objects encoded while a sender holds them", w.encoded.Load(), 100)
	expect.AtMost(t, "bytes charged", w.tracker.Used(), 100*4096/20)
	goruntime.KeepAlive(held)

	// A pooled reader keeps its last chunk, and pools let go only in the second cycle.
	goruntime.GC()
	goruntime.GC()
	if !slices.ContainsFunc(all, func(o Object) bool { return w.load(o.Slot().find("text", asItem)) == nil }) {
		t.Error("the chunks outlive the senders")
	}
	expect.NoError(t, w.send(t.Context(), encodeRaw, all, false, false))
}

func TestAnOutputThatFailsAtASeparatorKeepsItsError(t *testing.T) {
	r, w := io.Pipe()
	expect.NoError(t, r.Close())
	out := NewOutput(w, false)
	out.add(make([]byte, writeSize))
	out.addItem(new(reader), item{})
	expect.Equal(t, "the write's error", errors.Is(out.Close(), ErrWrite), true)
}
