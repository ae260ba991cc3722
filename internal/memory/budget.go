// Package memory accounts for what caches hold, and keeps it within a budget.
//
// Each holder of memory has an [Account] of some [Kind]. Most can evict: history can be shortened,
// and encoded bytes and indexes can be made again. When the accounts of all caches together pass
// the limit, the largest are cut down to one level, at which all fit. So a holder loses nothing
// while another has more. Values on their way in cannot be evicted, and ask before they grow.
//
// A budget has no goroutine. Whoever has added to an account calls [Budget.Enforce], at a point where
// it holds no lock and nobody's events wait for it, and so pays for the room that it took.
//
// A [Meter] measures the whole process, and [Advise] says which limits would fit it.
package memory

import (
	"math"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

const (
	// Enforce frees 1/slack of the limit more than it must, so that it is not needed for each addition.
	slack = 32
	// Incoming values may grow while they hold less than 1/incomingShare of the limit together.
	incomingShare = 4
)

// Budget is a limit on the accounts of any number of caches. It is safe for concurrent use, and
// needs no closing.
type Budget struct {
	limit          int64
	used, incoming atomic.Int64
	loans          Loans

	mu        sync.Mutex // guards evictable
	evictable []*Account
}

// NewBudget returns a budget of limit bytes.
func NewBudget(limit int64) *Budget {
	return &Budget{limit: limit, loans: Loans{room: limit / loanShare}}
}

// Loans is the bound on what requests hold outside the budget.
func (b *Budget) Loans() *Loans { return &b.loans }

// Limit is as given to NewBudget.
func (b *Budget) Limit() int64 { return b.limit }

// Used is the sum of the accounts that count against the limit.
func (b *Budget) Used() int64 { return b.used.Load() }

// Enforce has the largest holders evict if the limit is passed. It may take any lock of any cache.
func (b *Budget) Enforce() {
	if b.Used() <= b.limit {
		return
	}
	accounts, sizes := b.holders()
	target := level(sizes, b.room())
	for _, a := range accounts {
		if a.Bytes() > target {
			a.evict(target)
		}
	}
}

// holders returns the evictable accounts that hold anything, and how much.
func (b *Budget) holders() (accounts []*Account, sizes []int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, a := range b.evictable {
		if size := a.Bytes(); size > 0 {
			accounts, sizes = append(accounts, a), append(sizes, size)
		}
	}
	return accounts, sizes
}

// room is what the evictable accounts may hold together. One revision that is larger than the limit
// is gone again in a moment, and must not cost every cache its history.
func (b *Budget) room() int64 { return max(b.limit-b.limit/slack-b.incoming.Load(), b.limit/4) }

// level returns the highest size at which the holders fit the room, if all that are larger are cut to it.
func level(sizes []int64, room int64) int64 {
	sizes = slices.Sorted(slices.Values(sizes))
	for i, size := range sizes {
		if share := room / int64(len(sizes)-i); size > share || i == len(sizes)-1 {
			return share
		}
		room -= size
	}
	return room
}

const (
	minDefaultBudget = 16 << 20
	maxDefaultBudget = 2 << 30
	// Between those, the default budget is 1/goMemLimitShare of GOMEMLIMIT.
	goMemLimitShare = 4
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
		budget = goMemLimit / goMemLimitShare
	}
	return min(max(budget, minDefaultBudget), maxDefaultBudget)
}
