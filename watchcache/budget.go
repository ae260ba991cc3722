package watchcache

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/crowsnest/crowsnest/ringbuffer"
)

// maxVictims bounds the search for room, and with it the time for which the budget is locked.
const maxVictims = 8

// sweepInterval is how often the budget's clock moves.
const sweepInterval = time.Second

// Budget bounds the memory that caches spend on history and on forms: decoded objects, wire frames
// and shared bytes. Shared bytes stay for as long as there is room, and the others until they are idle.
//
// History may take half; a cache gives some up only while that half is exceeded and it holds
// more than an equal share. Forms get whatever history leaves.
//
// A new form always enters the recent queue, an eighth of the budget, so that the clients who
// want it at about the same time share it. When it leaves, it is kept if there is room, or if
// it can displace a less useful one. A scan larger than the budget thus passes through the recent
// queue and leaves alone what is in use.
//
// A timer sweeps the budget for as long as it holds forms, so it needs no closing.
type Budget struct {
	limit int64
	idle  time.Duration

	start time.Time
	clock atomic.Int64 // time since start, as of the last sweep

	historyBytes   atomic.Int64
	historyHolders atomic.Int64

	mu           sync.Mutex // guards the fields below
	recent, kept leaseQueue
	sweptAt      int64
	sweeping     bool // a sweep is scheduled
}

// NewBudget returns a budget of limit bytes, which drops forms that go unused for idle.
func NewBudget(limit int64, idle time.Duration) *Budget {
	return &Budget{limit: limit, idle: idle, start: time.Now()}
}

func (b *Budget) admit(l *lease) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if l.origin.closed.Load() {
		l.tenant.Evict()
		return
	}
	if !b.sweeping {
		b.sweeping = true
		b.clock.Store(int64(time.Since(b.start)))
		time.AfterFunc(sweepInterval, b.sweep)
	}
	l.usedAt.Store(b.clock.Load())
	l.charge(l.size)
	b.recent.push(l)
	b.enforce()
}

func (b *Budget) enforce() {
	recentLimit := b.limit / 8
	keptLimit := max(0, b.limit-recentLimit-b.historyBytes.Load())
	for b.recent.bytes > recentLimit {
		if l := b.recent.pop(); b.makeRoom(l, keptLimit) {
			b.kept.push(l)
		} else {
			l.end()
		}
	}
	for b.kept.bytes > keptLimit {
		b.kept.pop().end()
	}
}

func (b *Budget) makeRoom(l *lease, keptLimit int64) bool {
	for tried := 0; b.kept.bytes+l.size > keptLimit; tried++ {
		if tried == maxVictims || b.kept.leases.Len() == 0 {
			return false
		}
		victim := b.kept.pop()
		if displaces(l.reused.Load(), victim.reused.Load(), time.Duration(b.clock.Load()-victim.usedAt.Load()), b.idle) {
			victim.end()
		} else {
			b.kept.push(victim)
		}
	}
	return true
}

// displaces says whether a newcomer takes the room of a victim that has gone unused for some time.
func displaces(newcomerReused, victimReused bool, unused, idle time.Duration) bool {
	return unused > idle || newcomerReused && (!victimReused || unused >= idle/3)
}

// sweep moves the clock on, and now and then drops the forms that are idle or have gone with their entries.
func (b *Budget) sweep() {
	b.mu.Lock()
	defer b.mu.Unlock()
	clock := int64(time.Since(b.start))
	b.clock.Store(clock)
	b.enforce()
	if clock-b.sweptAt >= int64(b.idle/4) {
		b.sweptAt = clock
		b.dropIf(func(l *lease) bool { return !l.lasting && clock-l.usedAt.Load() > int64(b.idle) || l.tenant.Gone() })
	}
	if b.sweeping = b.recent.leases.Len()+b.kept.leases.Len() > 0; b.sweeping {
		time.AfterFunc(sweepInterval, b.sweep)
	}
}

// release drops the forms of a cache that is closing, and admits no more.
func (b *Budget) release(o *origin) {
	b.mu.Lock()
	defer b.mu.Unlock()
	o.closed.Store(true)
	if o.decodedBytes.Load()+o.frameBytes.Load()+o.sharedBytes.Load() > 0 {
		b.dropIf(func(l *lease) bool { return l.origin == o })
	}
}

func (b *Budget) dropIf(unwanted func(*lease) bool) {
	for _, q := range []*leaseQueue{&b.recent, &b.kept} {
		for range q.leases.Len() {
			if l := q.pop(); unwanted(l) {
				l.end()
			} else {
				q.push(l)
			}
		}
	}
}

// resizeHistory records that one cache's history went from one size to another.
func (b *Budget) resizeHistory(from, to int64) {
	b.historyBytes.Add(to - from)
	switch {
	case from == 0 && to > 0:
		b.historyHolders.Add(1)
	case from > 0 && to == 0:
		b.historyHolders.Add(-1)
	}
}

// historyExceeds reports whether a cache with a history of this size must shorten it.
func (b *Budget) historyExceeds(size int64) bool {
	return b.historyBytes.Load() > b.limit/2 && size > b.limit/2/max(1, b.historyHolders.Load())
}

type leaseQueue struct {
	leases ringbuffer.Buffer[*lease]
	bytes  int64
}

func (q *leaseQueue) push(l *lease) {
	q.leases.Push(l)
	q.bytes += l.size
}

func (q *leaseQueue) pop() *lease {
	l := q.leases.Pop()
	q.bytes -= l.size
	return l
}
