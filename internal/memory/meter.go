package memory

import (
	"fmt"
	"math"
	"os"
	"runtime"
	"runtime/metrics"
	"sync"
	"time"
	"weak"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

// Process is the memory of the whole process, in bytes.
type Process struct {
	// InUse is the stacks, and the heap that the last collection found live.
	InUse int64
	// Runtime is all that the Go runtime has of the system's memory, which is what GOMEMLIMIT bounds.
	Runtime int64
	// Resident is 0 where the system does not tell. Foreign is the part of it that is neither Go's nor a file's.
	Resident, Foreign int64
	// Binary is the size of the part of the executable that is mapped.
	Binary int64
	// GoMemLimit and ContainerLimit are 0 if there is none.
	GoMemLimit, ContainerLimit int64
	Peak                       Peak
}

// Peak is the most that has been seen of each figure, not all at one time.
type Peak struct {
	// InUse is as in Process. Budgeted is its part in the budget, and Unbudgeted the rest.
	InUse, Budgeted, Unbudgeted int64
}

// Meter measures the process around one budget. It takes samples after garbage collections, and so
// knows the peaks that nobody was looking at. It causes no collection, has no goroutine and needs no closing.
type Meter struct {
	budget *Budget

	mu   sync.Mutex // guards the fields below
	peak Peak
	// A container can be resized, but finding its limit takes a reading of all mounts.
	containerLimit int64
	containerRead  time.Time
}

const containerLimitLifetime = 10 * time.Second

// NewMeter returns a meter that samples for as long as it is reachable.
func NewMeter(budget *Budget) *Meter {
	m := &Meter{budget: budget}
	sampleAfterCollection(weak.Make(m))
	return m
}

func sampleAfterCollection(meter weak.Pointer[Meter]) {
	// The garbage has a pointer in it, since tiny objects without one may share a block with live ones.
	runtime.AddCleanup(new(*byte), func(meter weak.Pointer[Meter]) {
		if m := meter.Value(); m != nil {
			sampleAfterCollection(meter)
			m.recordPeak()
		}
	}, meter)
}

func (m *Meter) recordPeak() {
	now := m.sample()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.peak = m.peak.with(now.Peak)
}

func (p Peak) with(other Peak) Peak {
	return Peak{InUse: max(p.InUse, other.InUse), Budgeted: max(p.Budgeted, other.Budgeted), Unbudgeted: max(p.Unbudgeted, other.Unbudgeted)}
}

// sample returns what the runtime knows, with the present figures as the peaks.
func (m *Meter) sample() Process {
	budgeted := min(m.budget.Used(), m.budget.Limit())
	samples := []metrics.Sample{
		{Name: "/gc/heap/live:bytes"}, {Name: "/memory/classes/heap/objects:bytes"}, {Name: "/memory/classes/heap/stacks:bytes"},
		{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"}, {Name: "/gc/gomemlimit:bytes"},
	}
	metrics.Read(samples)
	value := func(i int) int64 { return int64(samples[i].Value.Uint64()) }
	live, allocated, stacks, mapped, released, limit := value(0), value(1), value(2), value(3), value(4), value(5)
	if live == 0 { // There has been no collection yet.
		live = allocated
	}
	p := Process{InUse: live + stacks, Runtime: mapped - released, GoMemLimit: zeroIfUnlimited(limit)}
	p.Peak = Peak{InUse: p.InUse, Budgeted: budgeted, Unbudgeted: p.InUse - budgeted}
	return p
}

// Read returns the present figures, and the peaks.
func (m *Meter) Read() Process {
	p := m.sample()
	resident, files := residentBytes()
	p.Resident, p.Foreign, p.Binary = resident, max(resident-files-p.Runtime, 0), binaryBytes()

	m.mu.Lock()
	defer m.mu.Unlock()
	if time.Since(m.containerRead) > containerLimitLifetime {
		m.containerLimit, m.containerRead = zeroIfUnlimited(lowestLimit(memlimit.FromCgroup)), time.Now()
	}
	if m.peak.InUse > 0 {
		// What the budget has freed since the last collection still counts as live, and would pass for memory outside it.
		p.Peak.Unbudgeted = 0
	}
	p.ContainerLimit, p.Peak = m.containerLimit, p.Peak.with(m.peak)
	return p
}

func zeroIfUnlimited(limit int64) int64 {
	if limit == math.MaxInt64 {
		return 0
	}
	return limit
}

// residentBytes also returns the part that is mapped from files. Only Linux tells.
func residentBytes() (resident, files int64) {
	text, err := os.ReadFile("/proc/self/statm")
	if err != nil {
		return 0, 0
	}
	var virtual int64
	if _, err := fmt.Sscan(string(text), &virtual, &resident, &files); err != nil {
		return 0, 0
	}
	page := int64(os.Getpagesize())
	return resident * page, files * page
}
