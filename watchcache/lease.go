package watchcache

import (
	"sync/atomic"

	"github.com/crowsnest/crowsnest/internal/ready"
)

// lease is the place of one form in the budget.
type lease struct {
	origin *origin
	// lasting is set if idleness alone does not end it.
	lasting bool

	// These are set by start.
	tenant  ready.Tenant
	account *atomic.Int64 // the origin's figure that it counts towards
	size    int64

	usedAt atomic.Int64 // by the budget's clock
	reused atomic.Bool
}

// start hands the lease to the budget, which may evict the tenant at once.
func (l *lease) start(tenant ready.Tenant, account *atomic.Int64, size int) {
	l.tenant, l.account, l.size = tenant, account, int64(size)
	l.origin.budget.admit(l)
}

func (l *lease) end() {
	l.charge(-l.size)
	l.tenant.Evict()
}

// charge adds to the bytes that the cache reports.
func (l *lease) charge(size int64) {
	l.account.Add(size)
	l.origin.activity.signal()
}

// Touch implements ready.Lease. It avoids stores that change nothing, as many cores may be reading the form.
func (l *lease) Touch() {
	if now := l.origin.budget.clock.Load(); l.usedAt.Load() != now {
		l.usedAt.Store(now)
	}
	if !l.reused.Load() {
		l.reused.Store(true)
	}
}
