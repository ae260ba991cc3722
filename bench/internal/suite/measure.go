package suite

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/pprof"
	"strings"
	"time"
)

// cost is in seconds. cpu is the user and system time of the whole subject.
type cost struct{ cpu, wall float64 }

// A subject is a process that can be measured.
type subject interface {
	pid() int
	// collect runs a garbage collection to its end.
	collect() error
	// profile profiles the CPU from now on. stop ends that, and also writes a profile of the heap.
	profile(path string) (stop func() error, err error)
}

// measure runs work on a freshly collected heap, so that it pays for no earlier garbage. The label
// tells apart the profiles of a step that measures more than once.
func (t *trial) measure(label string, work func() error) (c cost, err error) {
	if err := t.subject.collect(); err != nil {
		return c, err
	}
	if t.Profiles != "" {
		name := fmt.Sprintf("%s.%s.%s-%d.%s.%d", t.step.rows[0].id, label, t.Dataset.Shape, t.Dataset.Objects, t.Contender, t.Repetition+1)
		stop, startErr := t.subject.profile(filepath.Join(t.Profiles, strings.Replace(name, "..", ".", 1)))
		if startErr != nil {
			return c, startErr
		}
		defer func() { err = errors.Join(err, stop()) }()
	}
	cpu, err1 := cpuTime(t.subject.pid())
	start := time.Now()
	err = work()
	wall := time.Since(start).Seconds()
	cpuAfter, err2 := cpuTime(t.subject.pid())
	return cost{cpu: cpuAfter - cpu, wall: wall}, errors.Join(err, err1, err2)
}

// cpuPerCall repeats f for the given time, and calls it at least once.
func (t *trial) cpuPerCall(duration time.Duration, f func() error) (float64, error) {
	calls := 0
	c, err := t.measure("", func() (err error) {
		for start := time.Now(); err == nil && (calls == 0 || time.Since(start) < t.long(duration)); calls++ {
			err = f()
		}
		return err
	})
	return c.cpu / float64(calls), err
}

// self is the contender process.
type self struct{}

func (self) pid() int { return os.Getpid() }

func (self) collect() error {
	runtime.GC()
	return nil
}

func (self) profile(path string) (stop func() error, err error) {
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
