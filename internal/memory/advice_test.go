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
		"an empty server":                  {unbudgeted: 60, want: Advice{352, 496, 88}},
		"the same with a set budget":       {unbudgeted: 60, budget: 16, want: Advice{224, 352, 16}},
		"a set budget counts full":         {unbudgeted: 1000, budgeted: 1, budget: 600, want: Advice{2736, 3120, 600}},
		"however much of it is used":       {unbudgeted: 1000, budgeted: 600, budget: 600, want: Advice{2736, 3120, 600}},
		"the default grows with the limit": {unbudgeted: 1000, want: Advice{3008, 3424, 752}},
		"and keeps what it holds":          {unbudgeted: 60, budgeted: 300, want: Advice{1200, 1440, 300}},
		"but stops growing":                {unbudgeted: 10_000, want: Advice{18_944, 20_944, 2048}},
		"memory that is not Go's":          {unbudgeted: 60, foreign: 500, want: Advice{352, 960, 88}},
	} {
		p := Process{Binary: 105 * mib, Foreign: c.foreign * mib, Peak: Peak{Unbudgeted: c.unbudgeted * mib, Budgeted: c.budgeted * mib}}
		expect.Equal(t, name, Advise(p, c.budget*mib), Advice{c.want.GoMemLimit * mib, c.want.ContainerLimit * mib, c.want.Budget * mib})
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
