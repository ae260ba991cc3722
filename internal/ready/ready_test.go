package ready

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	goruntime "runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/internal/expect"
)

// world is a budget that evicts when told to, and a meter.
type world struct {
	encoded atomic.Int64
	check   bool

	mu      sync.Mutex // guards tenants
	tenants []Tenant
	running atomic.Int64 // leases that have not been ended
}

type testLease struct {
	world  *world
	tenant Tenant
}

func (testLease) Touch() {}

func (l testLease) End() {
	l.world.running.Add(-1)
	l.tenant.Evict()
}

func (w *world) Encoded(n int)    { w.encoded.Add(int64(n)) }
func (w *world) Sending(int) bool { return w.check }

func (w *world) charged() int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.tenants)
}

func (w *world) evictOne(r *rand.Rand) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.tenants) > 0 {
		w.tenants[r.IntN(len(w.tenants))].Evict()
	}
}

type object struct {
	world    *world
	key      string
	revision int64
	weight   int
	noise    string // replaces the usual text
	shelf    Shelf
}

func (o *object) Key() string            { return o.key }
func (o *object) Revision() int64        { return o.revision }
func (o *object) Weight() int            { return o.weight }
func (o *object) Confidential() bool     { return false }
func (o *object) Shelf() *Shelf          { return &o.shelf }
func (o *object) Decode() runtime.Object { return &runtime.Unknown{Raw: []byte(o.text())} }

// text is too short for a dictionary at some revisions, and too long for one at others.
func (o *object) text() string {
	if o.noise != "" {
		return o.noise
	}
	return strings.Repeat(fmt.Sprint(o.key, "@", o.revision), []int{1, 20, 30, 1, 40, 20, 8000}[o.revision%7])
}

func (o *object) Charge(tenant Tenant, _ int, _ bool) Lease {
	o.world.mu.Lock()
	defer o.world.mu.Unlock()
	o.world.tenants = append(o.world.tenants, tenant)
	o.world.running.Add(1)
	return testLease{o.world, tenant}
}

func (w *world) objects(n, weight int) (all []Object) {
	for i := range n {
		all = append(all, &object{world: w, key: fmt.Sprintf("/%04d", i), revision: int64(i % 6), weight: weight})
	}
	return all
}

func changed(o Object, revision int64) Object {
	old := o.(*object)
	return &object{world: old.world, key: old.key, revision: revision, weight: old.weight}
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
	out, sender := NewOutput(&wire, zipped), NewSender(Form{ID: "text", Separator: ",", Encode: encode}, w)
	for stage := range Stages(slices.Values(objects), filtered) {
		before := out.Size()
		if err := sender.Send(ctx, stage, out); err != nil {
			return err
		}
		if size, err := sender.Size(ctx, stage, zipped); err != nil || size != out.Size()-before {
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
	r, w := rand.New(rand.NewPCG(1, 0)), &world{check: true}
	all := w.objects(400, stageWeight/150)
	for round := range int64(25) {
		for range 3 {
			i := r.IntN(len(all))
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
		for range 50 {
			w.evictOne(r)
		}
		clients.Wait()
	}
}

func TestOnlyWhatChangedIsMadeAgain(t *testing.T) {
	w := &world{}
	all := w.objects(2000, 0)
	made := func(objects []Object, filtered bool) (encoded, cells int) {
		encodedBefore, cellsBefore := w.encoded.Load(), w.charged()
		expect.NoError(t, w.send(t.Context(), encodeRaw, objects, filtered, true))
		return int(w.encoded.Load() - encodedBefore), w.charged() - cellsBefore
	}
	expectMade := func(what string, objects []Object, wantEncoded, maxCells int) {
		t.Helper()
		encoded, cells := made(objects, false)
		expect.Equal(t, what+": objects encoded", encoded, wantEncoded)
		expect.AtMost(t, what+": packs and blocks", cells, maxCells)
	}
	expectMade("at first", all, len(all), len(all)/reach)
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

func TestBlocksTakeThePlaceOfPacks(t *testing.T) {
	w := &world{}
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
	// The first and last runs are casual, so each of their objects may keep a pack.
	runs := slices.Collect(runs(slices.Values(all), false))
	ends := len(runs[0].objects) + len(runs[len(runs)-1].objects)
	expect.AtMost(t, "leases", int(w.running.Load()), len(runs)+ends/packLen+4)

	var scattered []Object
	for i := 0; i < len(all); i += 7 {
		scattered = append(scattered, all[i])
	}
	expect.NoError(t, w.send(t.Context(), encodeRaw, scattered, true, false))
	expect.NoError(t, w.send(t.Context(), encodeRaw, all, false, false))
	expect.Equal(t, "objects encoded", int(w.encoded.Load()), len(all))
}

func TestAChangeLeavesNoOldBlockBehind(t *testing.T) {
	w := &world{}
	all := w.objects(600, 0) // so that, whatever the seed, the changes are far from the casual first and last runs
	expect.NoError(t, w.send(t.Context(), encodeRaw, all, false, true))
	leases, history := w.running.Load(), slices.Clone(all)
	for i := 290; i < 310; i++ {
		all[i].Shelf().Clear()
		all[i] = changed(all[i], 8)
		expect.NoError(t, w.send(t.Context(), encodeRaw, all, false, true))
	}
	expect.Equal(t, "leases", w.running.Load(), leases)
	expect.NoError(t, w.send(t.Context(), encodeRaw, history, false, true))
}

func TestLargeObjectsThatAreAlikeAreKept(t *testing.T) {
	w, bundle := &world{}, make([]byte, 36<<10)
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

func TestASenderOutlivesItsRival(t *testing.T) {
	for name, fail := range map[string]func() error{"error": func() error { return io.ErrUnexpectedEOF }, "panic": func() error { panic("no") }} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w, release := &world{}, make(chan struct{})
				all := w.objects(50, 0)
				start := func(ctx context.Context, encode Encoder) <-chan error {
					result := make(chan error, 1)
					go func() { result <- w.send(ctx, encode, all, false, true) }()
					synctest.Wait()
					return result
				}
				rival := start(t.Context(), func([]runtime.Object, *bytes.Buffer) ([][]byte, error) { <-release; return nil, fail() })
				ctx, leave := context.WithCancel(t.Context())
				patient, impatient := start(t.Context(), encodeRaw), start(ctx, encodeRaw)
				expect.Equal(t, "objects encoded beside the rival", w.encoded.Load(), 0)
				leave()
				expect.Equal(t, "the impatient one has left", errors.Is(<-impatient, context.Canceled), true)
				close(release)
				expect.Equal(t, "the rival has failed", <-rival != nil, true)
				expect.NoError(t, <-patient)
			})
		})
	}
}

func TestACheckFindsDamagedBytes(t *testing.T) {
	for _, zipped := range []bool{false, true} {
		w := &world{check: true}
		all := []Object{changed(w.objects(1, 0)[0], 0)}
		expect.NoError(t, w.send(t.Context(), encodeRaw, all, false, false))
		data := all[0].Shelf().items.head.Load().cell.load().data
		data[len(data)-1] ^= 1
		if err := w.send(t.Context(), encodeRaw, all, false, zipped); !errors.Is(err, ErrMismatch) {
			t.Errorf("gzip %t: got %v", zipped, err)
		}
	}
}

func TestGroups(t *testing.T) {
	var got [][]int
	for group := range groups(slices.Values([]int{1, 1, 1, 1, 9, 2, 3, 1}), func(n int) int { return n }, 5, 3) {
		got = append(got, group)
	}
	expect.Equal(t, "groups", got, [][]int{{1, 1, 1}, {1}, {9}, {2, 3}, {1}})
}

func TestDivideLeavesNoSmallRemainder(t *testing.T) {
	const most = 10
	for _, bound := range []struct{ weight, maxLen int }{{1, most}, {runWeight / most, 1000}} {
		var all []int
		for n := range 5 * most {
			var joined []int
			for group, weight := range divide(all, func(int) int { return bound.weight }, bound.maxLen) {
				if len(group) < min(n, most/2) || len(group) > most || weight != len(group)*bound.weight {
					t.Errorf("%d objects of weight %d: a group of %d that weighs %d", n, bound.weight, len(group), weight)
				}
				joined = append(joined, group...)
			}
			expect.Equal(t, "objects", joined, all)
			all = append(all, n)
		}
	}
}

func TestDivideMovesOnlyWhatFits(t *testing.T) {
	all := slices.Concat(slices.Repeat([]int{runWeight / 20}, 20), slices.Repeat([]int{runWeight / 5}, 4))
	var lengths []int
	for group := range divide(all, func(n int) int { return n }, packLen) {
		lengths = append(lengths, len(group))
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

func TestWhatDoesNotCompressIsOnlyLent(t *testing.T) {
	random, w := rand.NewChaCha8([32]byte{}), &world{}
	all := w.objects(100, 0)
	for _, o := range all {
		secret := make([]byte, 4096)
		_, _ = random.Read(secret)
		o.(*object).noise = base64.StdEncoding.EncodeToString(secret)
	}
	held := []part{{run: run{objects: all}}}
	expect.NoError(t, NewSender(Form{ID: "text", Encode: encodeRaw}, w).loadItems(t.Context(), held, false))
	goruntime.GC()
	expect.NoError(t, w.send(t.Context(), encodeRaw, all, false, true))
	expect.Equal(t, "objects encoded while a sender holds them", w.encoded.Load(), 100)
	expect.Equal(t, "cells charged", w.charged(), 0)
	goruntime.KeepAlive(held)

	goruntime.GC()
	if !slices.ContainsFunc(all, func(o Object) bool { return o.Shelf().items.head.Load().cell.dead() }) {
		t.Error("the packs outlive the senders")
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
