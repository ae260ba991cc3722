package memory

import (
	"math"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"testing"
	"weak"

	"github.com/crowsnest/crowsnest/internal/expect"
)

// collectUntil gives cleanups a turn after each collection.
func collectUntil(t *testing.T, what string, done func() bool) {
	t.Helper()
	for range 2000 {
		runtime.GC()
		runtime.Gosched()
		if done() {
			return
		}
	}
	t.Fatalf("no collection brought it about that %s", what)
}

func TestMeterKnowsAPeakThatNobodyRead(t *testing.T) {
	const size, budgeted = 64 * mib, 48 * mib
	budget := NewBudget(size)
	m, account := NewMeter(budget), holding(budget, budgeted)
	// Collections before the peak show that the meter samples more than once.
	for range 3 {
		runtime.GC()
	}
	held := make([]byte, size)
	collectUntil(t, "the peak was sampled", func() bool {
		m.mu.Lock()
		defer m.mu.Unlock()
		return m.peak.InUse >= size
	})
	runtime.KeepAlive(held)
	runtime.GC()
	account.Set(0)

	p := m.Read()
	expect.AtMost(t, "in use now", p.InUse, size/4)
	expect.AtMost(t, "the size, against the peak", size, p.Peak.InUse)
	expect.Equal(t, "the peak in the budget", p.Peak.Budgeted, budgeted)
	expect.Equal(t, "the peak outside it", p.Peak.Unbudgeted, p.Peak.InUse-budgeted)
}

func TestReadingBetweenCollectionsLeavesNoPeak(t *testing.T) {
	const size = 64 * mib
	budget := NewBudget(size)
	m, account := &Meter{budget: budget}, holding(budget, size)
	held := make([]byte, size)
	runtime.GC()
	m.recordPeak()
	runtime.KeepAlive(held)
	account.Set(0)
	expect.AtMost(t, "the peak outside the budget, before a collection", m.Read().Peak.Unbudgeted, size/4)

	runtime.GC()
	m.recordPeak()
	expect.AtMost(t, "the peak outside the budget", m.Read().Peak.Unbudgeted, size/4)
}

func TestMeterGoesWithItsOwner(t *testing.T) {
	m := weak.Make(NewMeter(NewBudget(1)))
	collectUntil(t, "the meter was freed", func() bool { return m.Value() == nil })
}

func TestReadingForcesNoCollection(t *testing.T) {
	forced := func() uint64 {
		sample := []metrics.Sample{{Name: "/gc/cycles/forced:gc-cycles"}}
		metrics.Read(sample)
		return sample[0].Value.Uint64()
	}
	before := forced()
	p := NewMeter(NewBudget(1)).Read()
	expect.Equal(t, "forced collections", forced(), before)
	if p.InUse <= 0 || p.Runtime <= 0 || p.Binary <= 0 || runtime.GOOS == "linux" && (p.Resident <= 0 || p.Binary == kubeAPIServerBytes) {
		t.Errorf("a figure is missing: %+v", p)
	}
}

func TestMeterFollowsGOMEMLIMIT(t *testing.T) {
	m := NewMeter(NewBudget(1))
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(3 << 30))
	expect.Equal(t, "with a limit", m.Read().GoMemLimit, 3<<30)
	debug.SetMemoryLimit(math.MaxInt64)
	expect.Equal(t, "without", m.Read().GoMemLimit, 0)
}
