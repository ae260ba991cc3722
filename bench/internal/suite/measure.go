package suite

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"strings"
	"syscall"
	"time"
)

// cost is in seconds. cpu is the user and system time of the whole process.
type cost struct{ cpu, wall float64 }

// measure runs work on a freshly collected heap, so that it pays for no earlier garbage. The label
// tells apart the profiles of a step that measures more than once.
func (t *trial) measure(label string, work func() error) (c cost, err error) {
	runtime.GC()
	if t.Profiles != "" {
		name := fmt.Sprintf("%s.%s.%s-%d.%s.%d", t.step.rows[0].id, label, t.Dataset.Shape, t.Dataset.Objects, t.Contender, t.Repetition+1)
		stop, startErr := startProfiles(filepath.Join(t.Profiles, strings.Replace(name, "..", ".", 1)))
		if startErr != nil {
			return c, startErr
		}
		defer func() { err = errors.Join(err, stop()) }()
	}
	cpu, start := cpuTime(), time.Now()
	err = work()
	return cost{cpu: cpuTime() - cpu, wall: time.Since(start).Seconds()}, err
}

// cpuPerCall calls f(0), f(1) and so on for the given time, and at least once.
func (t *trial) cpuPerCall(label string, duration time.Duration, f func(i int) error) (float64, error) {
	calls := 0
	c, err := t.measure(label, func() (err error) {
		for start := time.Now(); err == nil && (calls == 0 || time.Since(start) < t.long(duration)); calls++ {
			err = f(calls)
		}
		return err
	})
	return c.cpu / float64(calls), err
}

// startProfiles profiles the CPU until stop, which also writes a profile of the heap.
func startProfiles(path string) (stop func() error, err error) {
	cpu, err := os.Create(path + ".cpu.pprof")
	if err != nil {
		return nil, err
	}
	return func() error {
		pprof.StopCPUProfile()
		heap, err := os.Create(path + ".heap.pprof")
		if err != nil {
			return errors.Join(err, cpu.Close())
		}
		runtime.GC()
		return errors.Join(pprof.WriteHeapProfile(heap), heap.Close(), cpu.Close())
	}, pprof.StartCPUProfile(cpu)
}

func cpuTime() float64 {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // Fails only on bad arguments.
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano()).Seconds()
}

// liveHeap collects twice, because what is in a sync.Pool survives one collection.
func liveHeap() float64 {
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

// addedHeap is the live heap less that of the process before it had a store.
func (t *trial) addedHeap() float64 { return liveHeap() - t.baseHeap }

// resetPeakRSS returns free memory to the system, and has the kernel forget the peak so far.
func resetPeakRSS() error {
	debug.FreeOSMemory()
	return os.WriteFile("/proc/self/clear_refs", []byte("5"), 0)
}

func peakRSS() (float64, error) { return procBytes("/proc/self/status", "VmHWM") }

func procBytes(path, name string) (float64, error) {
	text, err := procField(path, name)
	if err != nil {
		return 0, err
	}
	var kibibytes float64
	_, err = fmt.Sscanf(text, "%f kB", &kibibytes)
	return kibibytes * 1024, err
}

func procField(path, name string) (string, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(string(text)) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == name {
			return strings.TrimSpace(value), nil
		}
	}
	return "", fmt.Errorf("%s has no field %q", path, name)
}
