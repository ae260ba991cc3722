package memory

const (
	// burstRoom is for 24 responses in progress and one large scan of etcd, beyond those that were seen. A new
	// limit takes a restart, after which all clients list at once. It is the load of the benchmark worst-limited.
	burstRoom = 24*4_000_000 + 15_000_000
	// adviceStep is what limits are rounded up to.
	adviceStep = 16 << 20
)

// Advice is limits that fit a process, and the budget that it has under them.
type Advice struct {
	GoMemLimit, ContainerLimit, Budget int64
}

// Advise applies the guide to sizing in docs/performance.md to the peaks of a process. GOMEMLIMIT is half
// more than is in use during a burst, when the budget and the bound on loans are both full. The container
// has a tenth more for what Go does not count, and the binary.
//
// A budget of 0 is the default one, which grows with GOMEMLIMIT. The limit then has room for the budget
// that it causes, and that budget holds what the present one has held.
func Advise(p Process, budget int64) Advice {
	needed := func(budget int64) int64 {
		inUse := p.Peak.Unbudgeted + burstRoom + budget + budget/loanShare
		return roundUp(inUse + inUse/2)
	}
	limit := needed(budget)
	if budget == 0 {
		limit = max(limit, roundUp(goMemLimitShare*min(p.Peak.Budgeted, maxDefaultBudget)))
		// Each round adds about half of what the last one did.
		for budget = budgetFor(limit, limit); limit < needed(budget); budget = budgetFor(limit, limit) {
			limit = needed(budget)
		}
	}
	return Advice{GoMemLimit: limit, ContainerLimit: roundUp(limit + max(limit/10, p.Foreign) + p.Binary), Budget: budget}
}

func roundUp(bytes int64) int64 { return (bytes + adviceStep - 1) / adviceStep * adviceStep }
