package watchcache

import (
	"sync/atomic"

	"github.com/crowsnest/crowsnest/internal/ready"
)

// lease is the place of one form among a cache's leases.
type lease struct {
	origin *origin
	// lasting is set if idleness alone does not end it.
	lasting bool

	// These are set by start.
	tenant ready.Tenant
	kind   *atomic.Int64 // the origin's figure that it counts towards
	size   int64

	usedAt atomic.Int64 // by the clock of the leases
	reused atomic.Bool

	// These are guarded by origin.mu. list is nil unless the lease is running.
	list       *leaseList
	prev, next *lease
}

// start charges the lease to the budget, which may evict the tenant at once. The caller must hold no lock of a cache.
func (l *lease) start(tenant ready.Tenant, kind *atomic.Int64, size int) {
	l.tenant, l.kind, l.size = tenant, kind, int64(size)
	l.origin.admit(l)
}

// Touch implements ready.Lease. It avoids stores that change nothing, as many cores may be reading the form.
func (l *lease) Touch() {
	if now := l.origin.clock.Load(); l.usedAt.Load() != now {
		l.usedAt.Store(now)
	}
	if !l.reused.Load() {
		l.reused.Store(true)
	}
}

// End implements ready.Lease.
func (l *lease) End() {
	l.origin.drop(l)
	l.tenant.Evict()
}

// leaseList is a queue from which any lease can be taken. container/list would cost each form another allocation.
type leaseList struct {
	first, last *lease
	bytes       int64
	// cursor is where a sweep goes on, whatever has been removed since it let go of the lock.
	cursor *lease
}

func (q *leaseList) push(l *lease) {
	l.list, l.prev = q, q.last
	if q.last == nil {
		q.first = l
	} else {
		q.last.next = l
	}
	q.last = l
	q.bytes += l.size
}

func (q *leaseList) remove(l *lease) {
	if q.cursor == l {
		q.cursor = l.next
	}
	if l.prev == nil {
		q.first = l.next
	} else {
		l.prev.next = l.next
	}
	if l.next == nil {
		q.last = l.prev
	} else {
		l.next.prev = l.prev
	}
	l.list, l.prev, l.next = nil, nil, nil
	q.bytes -= l.size
}
