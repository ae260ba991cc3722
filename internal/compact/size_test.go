package compact

import (
	"fmt"
	"math"
	"math/rand"
	goruntime "runtime"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

func liveHeap() int {
	// Pools and package unique let go only in a later cycle.
	for range 3 {
		goruntime.GC()
	}
	var stats goruntime.MemStats
	goruntime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// heapOf returns the mean heap that n results of build retain.
func heapOf[T any](n int, build func(i int) T) int {
	results := make([]T, n)
	before := liveHeap()
	for i := range results {
		results[i] = build(i)
	}
	after := liveHeap()
	goruntime.KeepAlive(results)
	goruntime.KeepAlive(build)
	return (after - before) / n
}

func checkEstimate(t *testing.T, what string, estimate, measured int) {
	t.Helper()
	t.Logf("%s: estimated %d, measured %d", what, estimate, measured)
	if math.Abs(float64(estimate-measured)) > 0.25*float64(measured) {
		t.Errorf("%s: the estimate of %d bytes is not within 25%% of the measured %d", what, estimate, measured)
	}
}

func randomSecret(i, size int) runtime.Object {
	data := make([]byte, size)
	_, _ = rand.New(rand.NewSource(int64(i))).Read(data)
	return &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: key(i)}, Data: map[string][]byte{"key": data}}
}

func TestEstimates(t *testing.T) {
	for name, build := range map[string]func(i int) runtime.Object{
		"typed pod":        func(i int) runtime.Object { return shapes[0].pod(t, i) },
		"unstructured pod": func(i int) runtime.Object { return shapes[1].pod(t, i) },
		"secret":           func(i int) runtime.Object { return randomSecret(i, 5000) },
		"compressible": func(i int) runtime.Object {
			text := strings.Repeat(key(i), 500)
			return &corev1.ConfigMap{Data: map[string]string{"a": text}, BinaryData: map[string][]byte{"b": []byte(text + "b")}}
		},
		"large map": func(i int) runtime.Object {
			m := map[int]int64{}
			for k := range 10 + i*(MaxMapLen-10)/299 {
				m[k] = 1
			}
			return hold(m)
		},
	} {
		t.Run(name, func(t *testing.T) {
			const n = 300
			p, estimate, bound := newPacker(t), 0, 0
			packed := make([]*Packed, n)
			for i := range packed {
				packed[i] = p.Pack(key(i), build(i), nil)
				_, size := packed[i].View(key(i))
				estimate, bound = estimate+size, bound+packed[i].UnpackedSize()
			}
			measured := heapOf(n, func(i int) runtime.Object { return packed[i].Unpack(key(i)) })
			checkEstimate(t, "unpacked", estimate/n, measured)
			if bound/n < measured*9/10 || bound/n > 2*measured {
				t.Errorf("UnpackedSize is %d for %d bytes", bound/n, measured)
			}
		})
	}
}

func TestEstimateOfKeptObject(t *testing.T) {
	for _, s := range shapes {
		build := func(i int) *Packed { return KeepDecoded(s.pod(t, i)) }
		checkEstimate(t, s.name, build(0).Size(), heapOf(100, build))
	}
	for _, n := range []int{MaxMapLen + 1, 1790, 3000, 7000, 10_000, 14_000} {
		for name, object := range map[string]func() runtime.Object{
			"texts": func() runtime.Object { return &corev1.ConfigMap{Data: mapOf(n, func(int) string { return "" })} },
			"bytes": func() runtime.Object {
				return &corev1.Secret{Data: mapOf(n, func(int) []byte { return make([]byte, 32) })}
			},
		} {
			build := func(int) *Packed { return KeepDecoded(object()) }
			checkEstimate(t, fmt.Sprint(n, " ", name), build(0).Size(), heapOf(20, build))
		}
	}
}

func TestAllocSize(t *testing.T) {
	for n := 33; n < 100_000; n += 1 + n/50 {
		if got, want := AllocSize(n), cap(slices.Grow([]byte(nil), n)); got != want {
			t.Fatalf("AllocSize(%d) = %d, want %d", n, got, want)
		}
		if floor := allocFloor(n); floor > n || AllocSize(floor) != floor || AllocSize(floor+1) <= n {
			t.Fatalf("allocFloor(%d) = %d", n, floor)
		}
	}
}

func TestPodsAreSmall(t *testing.T) {
	limits := map[string]int{"typed": 700, "unstructured": 750}
	for _, s := range shapes {
		t.Run(s.name, func(t *testing.T) {
			const n = 300
			decoded := heapOf(n, func(i int) runtime.Object { return s.pod(t, i) })
			p, packed := newPacker(t), make([]*Packed, n)
			held := heapOf(n, func(i int) bool {
				packed[i] = p.Pack(key(i), s.pod(t, i), nil)
				p.Hold(packed[i])
				return true
			})
			size := p.Size()
			unpacked := heapOf(n, func(i int) runtime.Object { return packed[i].Unpack(key(i)) })
			t.Logf("bytes per pod: %d packed, %d unpacked, %d decoded", size/n, unpacked, decoded)
			checkEstimate(t, "packed, with the bases", size/n, held)
			if size/n > limits[s.name] {
				t.Errorf("a packed pod takes %d bytes", size/n)
			}
			if size/n+unpacked >= decoded {
				t.Errorf("a pod takes %d bytes packed and %d unpacked, but %d as it was decoded", size/n, unpacked, decoded)
			}
			checkUnpack(t, packed[n-1], key(n-1), s.pod(t, n-1))
		})
	}
}

func TestCompressionOnlyWhenItPays(t *testing.T) {
	p := newPacker(t)
	if v := p.Pack("a", randomSecret(0, 10_000), nil); v.storedAs != asPlain {
		t.Error("random bytes were compressed")
	}
	if size := p.Pack("a", hold(strings.Repeat("text", 2500)), nil).Size(); size > 1000 {
		t.Errorf("10,000 repetitive bytes take %d", size)
	}
}

// Decoded, a key of one of these sizes takes no more than its length.
func TestIncompressibleObjectsWasteLittle(t *testing.T) {
	for _, size := range []int{4 << 10, 8 << 10, 16 << 10, 28 << 10, 32 << 10, 256 << 10, 1 << 20} {
		secret := randomSecret(size, size)
		v := newPacker(t).Pack("a", secret, nil)
		checkUnpack(t, v, "a", secret)
		if v.Size() > size+maxSlack+2*packedSize {
			t.Errorf("%d random bytes take %d", size, v.Size())
		}
	}
}

func TestPackersHoldLittle(t *testing.T) {
	if size := heapOf(1000, func(int) *Packer { return newPacker(t) }); size > 256 {
		t.Errorf("an unused Packer takes %d bytes", size)
	}
	size := heapOf(20, func(i int) *Packer {
		p := newPacker(t)
		p.Pack("a", randomSecret(i, 1<<20), nil)
		return p
	})
	if size > 16<<10 {
		t.Errorf("a Packer takes %d bytes after one large object", size)
	}
}

func TestLargeScratchBufferIsDropped(t *testing.T) {
	newPacker(t).Pack("a", randomSecret(0, 1<<20), nil)
	if e := newEncoder(); max(cap(e.buf), cap(e.window)) > maxPooledBuffer {
		t.Errorf("the pool kept buffers of %d and %d bytes", cap(e.buf), cap(e.window))
	}
}
