package compact

import (
	"math"
	"math/rand"
	goruntime "runtime"
	"strings"
	"testing"
	"unsafe"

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
			for k := range 10 + 5*i {
				m[k] = 1
			}
			return hold(m)
		},
	} {
		t.Run(name, func(t *testing.T) {
			const n = 300
			p, estimate := NewPacker(), 0
			packed := make([]Packed, n)
			for i := range packed {
				packed[i] = p.Pack(key(i), build(i))
				estimate += packed[i].UnpackedSize()
			}
			checkEstimate(t, "unpacked", estimate/n, heapOf(n, func(i int) runtime.Object { return packed[i].Unpack() }))
		})
	}
}

func TestEstimateOfKeptObject(t *testing.T) {
	build := func(i int) Packed { return keep(shapes[1].pod(t, i)) }
	checkEstimate(t, "kept", build(0).Size(), heapOf(100, build))
}

func TestPodsAreSmall(t *testing.T) {
	if size := unsafe.Sizeof(Packed{}); size > 32 {
		t.Errorf("Packed takes %d bytes", size)
	}
	limits := map[string]int{"typed": 1500, "unstructured": 2900}
	for _, s := range shapes {
		t.Run(s.name, func(t *testing.T) {
			const n = 300
			decoded := heapOf(n, func(i int) runtime.Object { return s.pod(t, i) })
			p, packed, size := NewPacker(), make([]Packed, n), 0
			held := heapOf(n, func(i int) bool {
				packed[i] = p.Pack(key(i), s.pod(t, i))
				size += packed[i].Size()
				return true
			})
			unpacked := heapOf(n, func(i int) runtime.Object { return packed[i].Unpack() })
			t.Logf("bytes per pod: %d packed, %d unpacked, %d decoded; table of %d", size/n, unpacked, decoded, p.TableSize())
			checkEstimate(t, "packed, with the table", (size+p.TableSize())/n, held)
			if size/n > limits[s.name] {
				t.Errorf("a packed pod takes %d bytes", size/n)
			}
			if unpacked >= decoded {
				t.Errorf("an unpacked pod takes %d bytes, a decoded one %d", unpacked, decoded)
			}
			checkUnpack(t, packed[n-1], s.pod(t, n-1))
		})
	}
}

func TestCompressionOnlyWhenItPays(t *testing.T) {
	p := NewPacker()
	if packed := p.Pack("a", randomSecret(0, 10_000)); packed.compressed {
		t.Error("random bytes were compressed")
	}
	if size := p.Pack("a", hold(strings.Repeat("text", 2500))).Size(); size > 1000 {
		t.Errorf("10,000 repetitive bytes take %d", size)
	}
}

func TestPackersHoldLittle(t *testing.T) {
	if size := heapOf(1000, func(int) *Packer { return NewPacker() }); size > 256 {
		t.Errorf("an unused Packer takes %d bytes", size)
	}
	size := heapOf(20, func(i int) *Packer {
		p := NewPacker()
		p.Pack("a", randomSecret(i, 1<<20))
		return p
	})
	if size > 16<<10 {
		t.Errorf("a Packer takes %d bytes after one large object", size)
	}
}

func TestLargeScratchBufferIsDropped(t *testing.T) {
	NewPacker().Pack("a", randomSecret(0, 1<<20))
	if e := newEncoder(); max(cap(e.buf), cap(e.squeezed)) > maxPooledBuffer {
		t.Errorf("the pool kept buffers of %d and %d bytes", cap(e.buf), cap(e.squeezed))
	}
}
