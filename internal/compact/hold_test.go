package compact

import (
	"fmt"
	"math/rand"
	"reflect"
	"strings"
	"sync"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
)

func noise(seed, size int) string {
	data := make([]byte, size)
	_, _ = rand.New(rand.NewSource(int64(seed))).Read(data)
	return string(data)
}

// replica shares 2,000 random bytes with its workload.
func replica(workload, i, version int) runtime.Object {
	return hold([]string{noise(workload, 2000), noise(1000+i, 200), fmt.Sprint(version)})
}

// reachable adds up what the objects keep alive, each part once.
func reachable(objects ...*Packed) (size int) {
	seen := map[*Packed]bool{}
	for _, v := range objects {
		for ; v != nil && !seen[v]; v = v.parent {
			seen[v], size = true, size+v.ownSize()
		}
	}
	return size
}

// A cache in small: it holds the latest objects, and keeps the last few that it released.
func TestEveryByteIsCountedOnce(t *testing.T) {
	type released struct {
		*Packed
		size int
	}
	r, p := rand.New(rand.NewSource(1)), newPacker(t)
	latest, objects := map[string]*Packed{}, map[string]runtime.Object{}
	var history []released
	shapes := map[string]int{}
	for now := int64(1); now <= 3000; now++ {
		i := r.Intn(40)
		old := latest[key(i)]
		delete(latest, key(i))
		if r.Intn(4) > 0 {
			objects[key(i)] = replica(int(now/300)*8+i%8, i, int(now))
			v := p.Pack(key(i), objects[key(i)], old)
			p.Hold(v)
			latest[key(i)] = v
			shapes[shapeOf(v)]++
		}
		if old != nil {
			history = append(history, released{old, p.Release(old)})
		}
		if len(history) > 10 {
			history = history[1:]
		}

		var all []*Packed
		for _, v := range latest {
			all = append(all, v)
		}
		if want := reachable(all...); p.held != want {
			t.Fatalf("at %d, %d bytes are held, but %d are counted", now, want, p.held)
		}
		counted := p.held
		for _, old := range history {
			all, counted = append(all, old.Packed), counted+old.size
		}
		if want := reachable(all...); counted != want {
			t.Fatalf("at %d, %d bytes are alive, but %d are counted", now, want, counted)
		}
	}
	if shapes["patch of delta of base"] < 100 {
		t.Errorf("too little happened: %v", shapes)
	}
}

func TestChainsStayShort(t *testing.T) {
	p := newPacker(t)
	var v *Packed
	for version := range 500 {
		if v = p.Pack("a", replica(0, version/100, version), v); version > 0 && shapeOf(v) != "patch of plain" {
			t.Fatalf("version %d is a %s", version, shapeOf(v))
		}
	}
}

func TestWhatMakesNoBase(t *testing.T) {
	for name, pack := range map[string]func(p *Packer, i int){
		"versions of one object": func(p *Packer, i int) { p.Pack("a", replica(0, i, 0), nil) },
		"random objects":         func(p *Packer, i int) { p.Pack(key(i), randomSecret(i, 4096), nil) },
		"huge objects":           func(p *Packer, i int) { p.Pack(key(i), hold(make([]byte, maxBase)), nil) },
	} {
		p := newPacker(t)
		for i := range 300 {
			pack(p, i)
		}
		if n := len(p.bases.active); n > 0 {
			t.Errorf("%s made %d bases", name, n)
		}
	}
}

func TestASmallObjectKeepsNothingLargeAlive(t *testing.T) {
	p, text := newPacker(t), noise(0, 30_000)
	var large *Packed
	for i := range 4 {
		large = p.Pack(key(i), hold(text), nil)
	}
	if shapeOf(large) != "delta of base" {
		t.Fatalf("the fourth copy is a %s", shapeOf(large))
	}
	for _, earlier := range []*Packed{nil, large} {
		if size := reachable(p.Pack(key(3), hold(text[:12_000]), earlier)); size > 13_000 {
			t.Errorf("12,000 bytes of a larger object keep %d alive", size)
		}
	}
}

// One client's many workloads use up the active bases. Another's workload loses its base, and gets a new one.
func TestBasesAreBounded(t *testing.T) {
	p := newPacker(t)
	fill := func(workload int) (last *Packed) {
		for i := range 4 {
			last = p.Pack(key(i), replica(workload, 4*workload+i, 0), nil)
		}
		return last
	}
	for workload := range maxActive + maxCandidates {
		fill(workload)
	}
	if active, candidates := len(p.bases.active), len(p.bases.candidates); active != maxActive || candidates > maxCandidates {
		t.Errorf("%d active and %d candidates", active, candidates)
	}
	if size := p.Size(); size < maxActive*2000 {
		t.Errorf("the offered bases count for %d bytes", size)
	}
	v := fill(0)
	if shapeOf(v) != "delta of base" {
		t.Fatalf("a sibling is a %s", shapeOf(v))
	}
	p.Hold(v)
	if p.DropUnused(); len(p.bases.active) != 1 {
		t.Errorf("%d active are left, with one in use", len(p.bases.active))
	}
}

func TestAMismatchEndsPacking(t *testing.T) {
	type value struct{ Kept, Lost string }
	// The fault: the plan lacks a field.
	faulty := planFor(reflect.TypeFor[holder[value]]())
	faulty.fields = faulty.fields[:1]

	var errs []error
	p := NewPacker(func(err error) { errs = append(errs, err) })
	for i := range checkFirst {
		p.Pack(key(i), hold(value{Kept: "a"}), nil)
	}
	var decoded int
	for i := range 2 * checkEvery {
		if v := p.Pack(key(i), hold(value{"a", "secret"}), nil); isKept(v) {
			decoded++
		} else if decoded > 0 {
			t.Fatal("an object was packed after the mismatch")
		}
	}
	if decoded < checkEvery || len(errs) != 1 || !strings.HasSuffix(errs[0].Error(), ".Value.Lost") || strings.Contains(errs[0].Error(), "secret") {
		t.Errorf("%d objects were kept, with errors %v", decoded, errs)
	}
}

func TestConcurrentUse(t *testing.T) {
	p := newPacker(t)
	var wg sync.WaitGroup
	for worker := range 4 {
		wg.Go(func() {
			var earlier *Packed
			for n := range 100 {
				obj := replica(n/5, worker, n)
				v := p.Pack(key(worker), obj, earlier)
				if p.Hold(v); earlier != nil {
					p.Release(earlier)
				}
				wg.Go(func() { checkUnpack(t, v, key(worker), obj) })
				p.DropUnused()
				earlier = v
			}
			p.Release(earlier)
		})
	}
	if wg.Wait(); p.held != 0 {
		t.Errorf("nothing is held, but %d bytes are counted", p.held)
	}
}
