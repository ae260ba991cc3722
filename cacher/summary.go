package cacher

import (
	"fmt"
	"slices"
	"strings"

	"github.com/crowsnest/crowsnest/internal/memory"
)

// Summary says whether all is well, what the caches hold, and how the process fits its memory.
type Summary struct {
	// Healthy is set if there are no Problems. Those are phrases for people, and their words may change.
	Healthy  bool     `json:"healthy"`
	Problems []string `json:"problems,omitempty"`
	// Caches counts the stores that have one.
	Caches int `json:"caches"`
	// Objects are the cached ones, and StoredBytes the size of their values in etcd. Both count an object
	// once, in however many versions it is cached. HeldBytes is the memory that they take in all of those.
	Objects     int64 `json:"objects"`
	StoredBytes int64 `json:"storedBytes"`
	HeldBytes   int64 `json:"heldBytes"`

	Process ProcessMemory `json:"process"`
	Advice  MemoryAdvice  `json:"advice"`
}

// ProcessMemory is in bytes, and covers the whole process.
type ProcessMemory struct {
	// InUse is the stacks, and the heap that the last garbage collection found live. PeakInUse is the
	// most that this has been since the Cacher was made.
	InUse     int64 `json:"inUse"`
	PeakInUse int64 `json:"peakInUse"`
	// Runtime is all that the Go runtime has of the system's memory, garbage included. GoMemLimit bounds
	// it, and is 0 if there is none.
	Runtime    int64 `json:"runtime"`
	GoMemLimit int64 `json:"goMemLimit,omitempty"`
	// Resident is known only on Linux. ContainerLimit is that of the cgroup, and 0 if none was found.
	Resident       int64 `json:"resident,omitempty"`
	ContainerLimit int64 `json:"containerLimit,omitempty"`
}

// MemoryAdvice is a pair of limits, in bytes, that fit the heaviest load seen so far with a full budget.
// More objects, watches or requests than that need more.
type MemoryAdvice struct {
	GoMemLimit     int64 `json:"goMemLimit"`
	ContainerLimit int64 `json:"containerLimit"`
	// Budget is the one that was set, or else what the default comes to under these limits.
	Budget int64 `json:"budget"`
}

// summarize takes the budget that was set, which is 0 for the default.
func summarize(status Status, process memory.Process, budget int64) Summary {
	// The caches know of objects that came after the last collection.
	process.Peak.Unbudgeted = max(process.Peak.Unbudgeted, status.Memory.Entries)
	s := Summary{
		HeldBytes: status.Memory.Entries,
		Process: ProcessMemory{
			InUse: process.InUse, PeakInUse: process.Peak.InUse, Runtime: process.Runtime, GoMemLimit: process.GoMemLimit,
			Resident: process.Resident, ContainerLimit: process.ContainerLimit,
		},
		Advice: MemoryAdvice(memory.Advise(process, budget)),
	}
	fullest := map[string]ResourceStatus{}
	for _, r := range status.Resources {
		if r.State != StateUncached {
			s.Caches++
		}
		if r.Objects > fullest[r.name()].Objects {
			fullest[r.name()] = r
		}
	}
	for _, r := range fullest {
		s.Objects += int64(r.Objects)
		s.StoredBytes += r.StoredBytes
	}
	s.Problems = append(resourceProblems(status.Resources), s.Process.problems()...)
	if status.WhyNoClients == filterBypassed {
		s.Problems = append(s.Problems, filterBypassed)
	}
	s.Healthy = len(s.Problems) == 0
	return s
}

// problems leaves out a reduced mode, which may last for good and changes no answer, and a slow
// watcher, which is its client's problem.
func (r ResourceStatus) problems() (problems []string) {
	if r.State != StateReady && r.State != StateUncached {
		problems = append(problems, strings.ToLower(string(r.State)))
	}
	if r.Unreadable > 0 {
		problems = append(problems, "unreadable objects")
	}
	if r.SharingStopped {
		problems = append(problems, "sharing stopped")
	}
	return problems
}

// resourceProblems gives each problem once, with the resources that have it.
func resourceProblems(resources []ResourceStatus) []string {
	var problems groups
	for _, r := range resources {
		for _, problem := range r.problems() {
			problems.add(problem, r.name())
		}
	}
	var phrases []string
	for _, g := range problems {
		phrases = append(phrases, g.text+": "+strings.Join(firstFew(g.names), ", "))
	}
	return phrases
}

// problems names a limit of which the process needs over nine tenths. Unless GOMEMLIMIT holds it back, it
// needs at least twice what is in use, as the heap doubles between collections. What is resident says nothing: a healthy
// process fills its limits with garbage and mapped files.
func (p ProcessMemory) problems() []string {
	near := func(needed, limit int64) bool { return limit > 0 && needed > limit-limit/10 }
	short := "short of memory: " + byteCount(p.InUse) + " in use, and "
	switch {
	case (p.GoMemLimit == 0 || p.GoMemLimit > p.ContainerLimit) && near(2*p.InUse, p.ContainerLimit):
		return []string{short + "no GOMEMLIMIT keeps garbage within the container's " + byteCount(p.ContainerLimit)}
	case near(p.InUse, p.GoMemLimit):
		return []string{short + "GOMEMLIMIT is " + byteCount(p.GoMemLimit)}
	}
	return nil
}

// groups are texts in the order of their first use, each with the resources that it is about.
type groups []group

type group struct {
	text  string
	names []string
}

// add takes names in order, and drops one that repeats.
func (gs *groups) add(text, name string) {
	i := slices.IndexFunc(*gs, func(g group) bool { return g.text == text })
	if i < 0 {
		*gs = append(*gs, group{text, []string{name}})
	} else if g := &(*gs)[i]; g.names[len(g.names)-1] != name {
		g.names = append(g.names, name)
	}
}

// firstFew counts the names that it leaves out.
func firstFew(names []string) []string {
	const few = 3
	if len(names) <= few+1 {
		return names
	}
	return append(names[:few:few], fmt.Sprintf("(%d more)", len(names)-few))
}
