package robustness

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"
)

var soakFlag = flag.Duration("soak", 0, "how long TestSoak runs; 0 skips it")

const (
	// The slack is for what comes and goes: etcd's raft logs, history, connections being remade.
	heapSlack      = 6 << 20
	goroutineSlack = 15
	// connectionsIdle outlasts the further connections that a stream limit calls for. They have a hundred
	// goroutines, and can be open at the end of many rounds in a row.
	connectionsIdle = 70 * time.Second
	// minSamples gives each quarter of the run enough rounds for a steady minimum, however short the soak.
	minSamples = 20
	// roundsPerMemoryCheck is how often the accounting of memory is checked, on a system of its own.
	roundsPerMemoryCheck = 5
)

// TestSoak runs rounds on one system. The first replica is never restarted, so whatever it leaks
// adds up. The second starts anew in each round, with a profile that the seed chooses.
func TestSoak(t *testing.T) {
	if *soakFlag == 0 {
		t.Skip("run it with make soak")
	}
	seed := *seedFlag
	if seed == 0 {
		seed = uint64(rand.Uint32()) + 1
	}
	s, exercised := startSystem(t, roomy, roomy), tally{}
	s.replicas[0].pinned = true

	var heap, goroutines []int
	for started := time.Now(); time.Since(started) < *soakFlag || len(heap) < minSamples; seed++ {
		t.Logf("round %d has seed %d; make soak SEED=%[2]d starts with it", len(heap)+1, seed)
		second := s.replicas[1]
		second.profile = pick(rand.New(rand.NewPCG(seed, 1)), roomy, shortHistory, modest, tightBudget)
		second.restart(t)
		if s.runRound(seed, exercised); t.Failed() {
			return
		}
		if len(heap)%roundsPerMemoryCheck == 0 && !t.Run(fmt.Sprint("memory, seed ", seed), func(t *testing.T) { checkMemory(t, seed) }) {
			return
		}
		heap, goroutines = append(heap, liveHeap()), append(goroutines, runtime.NumGoroutine())
		t.Logf("after %v: revision %d, heap %.1f MB, %d goroutines",
			time.Since(started).Round(time.Second), s.reached(), float64(heap[len(heap)-1])/(1<<20), goroutines[len(heap)-1])
	}
	time.Sleep(connectionsIdle)
	goroutines[len(goroutines)-1] = runtime.NumGoroutine()
	t.Logf("at rest: %d goroutines", goroutines[len(goroutines)-1])
	exercised.expectEnough(t, s)
	if err := checkLevel(heap, heapSlack); err != nil {
		t.Errorf("the heap, in bytes: %v", err)
	}
	if err := checkLevel(goroutines, goroutineSlack); err != nil {
		t.Errorf("goroutines: %v", err)
	}
}

func liveHeap() int {
	// The second collection frees what pools and finalizers held through the first.
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// checkLevel compares the last quarter of the samples with the second, the first being warm-up. It
// takes the lowest of each, which a leak raises and a sawtooth does not.
func checkLevel(samples []int, slack int) error {
	quarter := len(samples) / 4
	early, late := slices.Min(samples[quarter:2*quarter]), slices.Min(samples[len(samples)-quarter:])
	if late > early+slack {
		return fmt.Errorf("rose from %d to %d", early, late)
	}
	return nil
}
