package watchcache

import (
	"time"

	"github.com/crowsnest/crowsnest/internal/ledger"
)

// Budget bounds all the memory that caches hold beside their live objects: history, forms,
// indexes that selectors cause, old snapshots, and values on their way in.
//
// Each cache has an account for each of these (memory.go). When all together pass the limit, the
// largest give way, so no resource starves another. A budget needs no closing.
type Budget struct {
	ledger *ledger.Ledger
	idle   time.Duration
}

// NewBudget returns a budget of limit bytes, which drops decoded objects and the frames of events
// that go unused for idle.
func NewBudget(limit int64, idle time.Duration) *Budget {
	return &Budget{ledger: ledger.New(limit), idle: idle}
}
