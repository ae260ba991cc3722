package cacher

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/crowsnest/crowsnest/internal/settings"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/watchcache"
)

// budget is a memory budget, which crowsnest_memory_budget_bytes counts while it has resources.
type budget struct {
	*watchcache.Budget
	limit     int64
	resources atomic.Int64
}

// defaultBudgets has a *budget for each budgetTerms. The default is a share of the process's
// memory, so all Cachers that were given no budget have the same one, however many there are.
var defaultBudgets sync.Map

type budgetTerms struct {
	limit int64
	idle  time.Duration
}

func budgetOf(s settings.Settings) *budget {
	b := &budget{Budget: watchcache.NewBudget(s.MemoryBudget, s.FormIdle), limit: s.MemoryBudget}
	if s.MemoryBudget != s.DefaultBudget {
		return b
	}
	shared, _ := defaultBudgets.LoadOrStore(budgetTerms{s.MemoryBudget, s.FormIdle}, b)
	return shared.(*budget)
}

func (b *budget) acquire() {
	if b.resources.Add(1) == 1 {
		telemetry.Register()
		telemetry.BudgetBytes.Add(float64(b.limit))
	}
}

func (b *budget) release() {
	if b.resources.Add(-1) == 0 {
		telemetry.BudgetBytes.Add(-float64(b.limit))
	}
}
