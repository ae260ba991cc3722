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

// Budget bounds the memory that caches spend on history and on forms.
//
// History may take half; a cache gives some up only while that half is exceeded and it holds
// more than an equal share. Forms get whatever history leaves.
//
// A new form always enters the recent queue, an eighth of the budget, so that the clients who
// want it at about the same time share it. When it leaves, it is kept if there is room, or if
// it has been used again and can displace a less useful one. A scan larger than the budget thus
// passes through the recent queue and leaves the rest alone.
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
	recent, kept formQueue
	sweptAt      int64
	sweeping     bool // a sweep is scheduled
}

// NewBudget returns a budget of limit bytes, which drops forms that go unused for idle.
func NewBudget(limit int64, idle time.Duration) *Budget {
	return &Budget{limit: limit, idle: idle, start: time.Now()}
}

func (b *Budget) admit(f *form) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if f.entry.origin.closed.Load() {
		f.evict()
		return
	}
	if !b.sweeping {
		b.sweeping = true
		b.clock.Store(int64(time.Since(b.start)))
		time.AfterFunc(sweepInterval, b.sweep)
	}
	f.usedAt.Store(b.clock.Load())
	f.charge(f.size)
	b.recent.push(f)
	b.enforce()
}

func (b *Budget) enforce() {
	recentLimit := b.limit / 8
	keptLimit := max(0, b.limit-recentLimit-b.historyBytes.Load())
	for b.recent.bytes > recentLimit {
		if f := b.recent.pop(); b.makeRoom(f, keptLimit) {
			b.kept.push(f)
		} else {
			drop(f)
		}
	}
	for b.kept.bytes > keptLimit {
		drop(b.kept.pop())
	}
}

func (b *Budget) makeRoom(f *form, keptLimit int64) bool {
	cold := b.clock.Load() - int64(b.idle/3)
	for tried := 0; b.kept.bytes+f.size > keptLimit; tried++ {
		if !f.reused.Load() || tried == maxVictims || b.kept.forms.Len() == 0 {
			return false
		}
		if victim := b.kept.pop(); victim.reused.Load() && victim.usedAt.Load() > cold {
			b.kept.push(victim)
		} else {
			drop(victim)
		}
	}
	return true
}

// sweep moves the clock on, and now and then drops the idle forms.
func (b *Budget) sweep() {
	b.mu.Lock()
	defer b.mu.Unlock()
	clock := int64(time.Since(b.start))
	b.clock.Store(clock)
	b.enforce()
	if clock-b.sweptAt >= int64(b.idle/4) {
		b.sweptAt = clock
		b.dropIf(func(f *form) bool { return clock-f.usedAt.Load() > int64(b.idle) })
	}
	if b.sweeping = b.recent.forms.Len()+b.kept.forms.Len() > 0; b.sweeping {
		time.AfterFunc(sweepInterval, b.sweep)
	}
}

// release drops the forms of a cache that is closing, and admits no more.
func (b *Budget) release(o *origin) {
	b.mu.Lock()
	defer b.mu.Unlock()
	o.closed.Store(true)
	if o.decodedBytes.Load()+o.frameBytes.Load() > 0 {
		b.dropIf(func(f *form) bool { return f.entry.origin == o })
	}
}

func (b *Budget) dropIf(unwanted func(*form) bool) {
	for _, q := range []*formQueue{&b.recent, &b.kept} {
		for range q.forms.Len() {
			if f := q.pop(); unwanted(f) {
				drop(f)
			} else {
				q.push(f)
			}
		}
	}
}

func drop(f *form) {
	f.charge(-f.size)
	f.evict()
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

type formQueue struct {
	forms ringbuffer.Buffer[*form]
	bytes int64
}

func (q *formQueue) push(f *form) {
	q.forms.Push(f)
	q.bytes += f.size
}

func (q *formQueue) pop() *form {
	f := q.forms.Pop()
	q.bytes -= f.size
	return f
}
