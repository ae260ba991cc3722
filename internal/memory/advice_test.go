package memory

import (
	"fmt"
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
)

const mib = 1 << 20

func TestAdvice(t *testing.T) {
	// All figures are in MiB.
	for name, c := range map[string]struct {
		unbudgeted, budgeted, foreign, budget int64
		want                                  Advice
	}{
		"an empty server":                  {unbudgeted: 60, want: Advice{480, 640, 120}},
		"the same with a set budget":       {unbudgeted: 60, budget: 16, want: Advice{288, 432, 16}},
		"a set budget counts full":         {unbudgeted: 1000, budgeted: 1, budget: 600, want: Advice{2784, 3168, 600}},
		"however much of it is used":       {unbudgeted: 1000, budgeted: 600, budget: 600, want: Advice{2784, 3168, 600}},
		"the default grows with the limit": {unbudgeted: 1000, want: Advice{3136, 3568, 784}},
		"and keeps what it holds":          {unbudgeted: 60, budgeted: 300, want: Advice{1200, 1440, 300}},
		"but stops growing":                {unbudgeted: 10_000, want: Advice{19008, 21024, 2048}},
		"memory that is not Go's":          {unbudgeted: 60, foreign: 500, want: Advice{480, 1088, 120}},
	} {
		p := Process{Binary: 105 * mib, Foreign: c.foreign * mib, Peak: Peak{Unbudgeted: c.unbudgeted * mib, Budgeted: c.budgeted * mib}}
		expect.Equal(t, name, Advise(p, c.budget*mib), Advice{c.want.GoMemLimit * mib, c.want.ContainerLimit * mib, c.want.Budget * mib})
	}
}

// The figures are those of docs/performance.md. The advice may pass them only by its rounding.
func TestAdviceAgreesWithTheGuideAndTheBenchmark(t *testing.T) {
	const mb, pods = 1000_000, 5000
	for name, c := range map[string]struct {
		// seen is all that is in use but the budget, the loans and a burst.
		seen, budget, goMemLimit, container int64
	}{
		"the guide's example":         {seen: (2168-600-150)*mb - burstRoom, budget: 600 * mb, goMemLimit: 3100 * mib, container: 3500 * mib},
		"worst-limited, typed":        {seen: 60*mb + pods*(1300+1200), budget: 16 * mib, goMemLimit: 306 * mb, container: 447 * mb},
		"worst-limited, unstructured": {seen: 60*mb + pods*1300 + 700_000, budget: 16 * mib, goMemLimit: 298 * mb, container: 439 * mb},
	} {
		got := Advise(Process{Binary: kubeAPIServerBytes, Peak: Peak{Unbudgeted: c.seen}}, c.budget)
		expect.AtMost(t, name+": its GOMEMLIMIT, against the advice", c.goMemLimit, got.GoMemLimit)
		expect.AtMost(t, name+": the advised GOMEMLIMIT", got.GoMemLimit, c.goMemLimit+adviceStep)
		expect.AtMost(t, name+": its container, against the advice", c.container, got.ContainerLimit)
		expect.AtMost(t, name+": the advised container", got.ContainerLimit, c.container+2*adviceStep)
	}
}

func TestAdviceHoldsOnceItIsFollowed(t *testing.T) {
	for unbudgeted := int64(1); unbudgeted < 1<<40; unbudgeted += unbudgeted/7 + 1 {
		what, p := fmt.Sprint("with ", unbudgeted, " bytes, "), Process{Binary: 105 * mib, Peak: Peak{Unbudgeted: unbudgeted}}
		advice := Advise(p, 0)
		budget := NewBudget(budgetFor(advice.GoMemLimit, advice.ContainerLimit))
		expect.Equal(t, what+"the default budget", budget.Limit(), advice.Budget)
		expect.AtMost(t, what+"in use plus half", (unbudgeted+budget.Limit()+budget.Loans().room)*3/2, advice.GoMemLimit)
		expect.AtMost(t, what+"resident", advice.GoMemLimit*11/10+p.Binary, advice.ContainerLimit)
		p.Peak.Budgeted = budget.Limit()
		expect.Equal(t, what+"the advice when that budget is full", Advise(p, 0), advice)
	}
}
