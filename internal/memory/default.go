package memory

import (
	"math"
	"runtime/debug"
	"sync"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

const (
	minDefaultBudget = 16 << 20
	maxDefaultBudget = 2 << 30
)

// Default returns the budget of all caches that were given none. It is a share of the process's
// memory, so there is one however many ask.
var Default = sync.OnceValue(func() *Budget {
	return NewBudget(budgetFor(debug.SetMemoryLimit(-1), lowestLimit(memlimit.FromCgroup, memlimit.FromSystem)))
})

// lowestLimit passes over the sources that fail, as one does that has no limit.
func lowestLimit(sources ...memlimit.Provider) int64 {
	lowest := uint64(math.MaxInt64)
	for _, source := range sources {
		if limit, err := source(); err == nil {
			lowest = min(lowest, limit)
		}
	}
	return int64(lowest)
}

// budgetFor takes math.MaxInt64 for "no limit". Without GOMEMLIMIT the heap grows to twice
// its live size, so the share of the container or machine is half as large. So it does with a
// GOMEMLIMIT that the process cannot reach.
func budgetFor(goMemLimit, available int64) int64 {
	budget := available / 8
	if goMemLimit != math.MaxInt64 && goMemLimit <= available {
		budget = goMemLimit / 4
	}
	return min(max(budget, minDefaultBudget), maxDefaultBudget)
}
