package watchcache

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/crowsnest/crowsnest/internal/ledger"
	"github.com/crowsnest/crowsnest/internal/telemetry"
)

const (
	// evictionStep is the most leases or events that are looked at under one hold of a lock.
	evictionStep = 256
	// maxVictims bounds the search for room for one lease.
	maxVictims = 8
	// recentShare is the part of the forms' room that the newest always get.
	recentShare = 8
)

// origin is what entries need of their cache: the leases of their forms. It is kept apart so that
// an entry left in some client's hands does not keep a closed cache alive.
//
// A new lease joins recent, so that the clients who want its form at about the same time share it.
// When the cache has to give way, all but the newest of those move on to kept if there is room or
// they can displace a less useful one. A scan larger than the room thus passes through, and leaves
// alone what is in use.
type origin struct {
	account *ledger.Account
	idle    time.Duration
	metrics *telemetry.Resource
	// activity is signalled when the figures below change, so that the cache reports them.
	activity     activity
	names        vocabulary
	confidential bool

	decodedBytes, frameBytes, sharedBytes atomic.Int64

	start   time.Time
	clock   atomic.Int64 // time since start, as of the last new lease or round of upkeep
	sweptAt int64        // belongs to upkeep

	mu           sync.Mutex // guards the fields below, and changes to the entries' lists of forms
	recent, kept leaseList
	closed       bool
}

func newOrigin(budget *Budget, metrics *telemetry.Resource, activity activity) *origin {
	o := &origin{idle: budget.idle, metrics: metrics, activity: activity, start: time.Now()}
	o.account = budget.ledger.Open(o.giveWay)
	return o
}

func (o *origin) now() int64 {
	// Whole ticks keep Touch from writing to a form each time that another is made.
	now := int64(time.Since(o.start).Truncate(min(maxTick, o.idle/8)))
	if o.clock.Load() != now {
		o.clock.Store(now)
	}
	return now
}

func (o *origin) admit(l *lease) {
	l.usedAt.Store(o.now())
	o.mu.Lock()
	// A form whose entry was retired while it was being made has nobody left to end its lease.
	admitted := !o.closed && !l.tenant.Gone()
	if admitted {
		o.recent.push(l)
		o.charge(l, l.size)
	}
	o.mu.Unlock()
	if admitted {
		o.account.Ledger().Settle()
	} else {
		l.tenant.Evict()
	}
}

func (o *origin) charge(l *lease, bytes int64) {
	l.kind.Add(bytes)
	o.account.Add(bytes)
	o.activity.signal()
}

// end needs mu.
func (o *origin) end(l *lease) {
	l.list.remove(l)
	o.charge(l, -l.size)
}

// drop ends a lease if it is running. One that is not may be yet to start, on another goroutine, so
// the caller evicts the tenant.
func (o *origin) drop(l *lease) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if l.list != nil {
		o.end(l)
	}
}

// evict calls step under the lock until it returns false, and lets go of the lock now and then.
// step hands over the leases that are to end.
func (o *origin) evict(step func(drop func(*lease)) (more bool)) {
	var dropped []*lease
	drop := func(l *lease) {
		o.end(l)
		dropped = append(dropped, l)
	}
	for more := true; more; dropped = dropped[:0] {
		o.mu.Lock()
		for i := 0; more && i < evictionStep; i++ {
			more = step(drop)
		}
		o.mu.Unlock()
		for _, l := range dropped {
			l.tenant.Evict()
		}
	}
}

func (o *origin) giveWay(target int64) {
	recentRoom := target / recentShare
	keptRoom, now := target-recentRoom, o.now()
	o.evict(func(drop func(*lease)) bool {
		switch l := o.recent.first; {
		case o.account.Bytes() <= target:
			return false
		case o.recent.bytes <= recentRoom:
			drop(o.kept.first)
		case o.makeRoom(l, keptRoom, now, drop):
			o.recent.remove(l)
			o.kept.push(l)
		default:
			drop(l)
		}
		return true
	})
}

func (o *origin) makeRoom(l *lease, keptRoom, now int64, drop func(*lease)) bool {
	for tried := 0; o.kept.bytes+l.size > keptRoom; tried++ {
		victim := o.kept.first
		if tried == maxVictims || victim == nil {
			return false
		}
		if displaces(l.reused.Load(), victim.reused.Load(), time.Duration(now-victim.usedAt.Load()), o.idle) {
			drop(victim)
		} else {
			o.kept.remove(victim)
			o.kept.push(victim)
		}
	}
	return true
}

// displaces says whether a newcomer takes the room of a victim that has gone unused for some time.
func displaces(newcomerReused, victimReused bool, unused, idle time.Duration) bool {
	return unused > idle || newcomerReused && (!victimReused || unused >= idle/3)
}

// sweep moves the clock on, and now and then drops the forms that are idle or have gone with their entries.
func (o *origin) sweep() {
	now := o.now()
	if now-o.sweptAt < int64(o.idle/4) || o.account.Bytes() == 0 {
		return
	}
	o.sweptAt = now
	o.dropIf(func(l *lease) bool { return !l.lasting && now-l.usedAt.Load() > int64(o.idle) || l.tenant.Gone() })
}

// dropIf is for one goroutine at a time.
func (o *origin) dropIf(unwanted func(*lease) bool) {
	for _, q := range []*leaseList{&o.recent, &o.kept} {
		// Leases that join meanwhile come last, and must not keep the sweep going for ever.
		var left int64
		started := false
		o.evict(func(drop func(*lease)) bool {
			if !started {
				q.cursor, left, started = q.first, q.bytes, true
			}
			l := q.cursor
			if l == nil || left <= 0 {
				q.cursor = nil
				return false
			}
			if q.cursor, left = l.next, left-l.size; unwanted(l) {
				drop(l)
			}
			return true
		})
	}
}

// close drops all forms, and admits no more.
func (o *origin) close() {
	o.mu.Lock()
	o.closed = true
	o.mu.Unlock()
	o.giveWay(0)
	o.account.Close()
}
