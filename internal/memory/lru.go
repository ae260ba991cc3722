package memory

import (
	"cmp"
	"sync/atomic"
	"time"
)

const (
	// EvictionStep is the most that is evicted under one hold of a lock.
	EvictionStep = 256
	// maxVictims bounds the search for room for one item.
	maxVictims = 8
	// probationShare is the part of the room that the newest items always get.
	probationShare = 8
)

// LRU charges items to an account, and chooses which to evict. Its owner guards it with a lock,
// which only Touch does not need.
//
// A new item is on probation, so that the clients who want it at about the same time share it. Under
// pressure, all but the newest of those become protected if there is room or they can displace a less
// useful item. A scan that is larger than the room thus passes through, and leaves alone what is in use.
type LRU[T any] struct {
	account *Account
	idle    time.Duration
	// evict is told of an item that has been taken out.
	evict func(T)

	start time.Time
	clock atomic.Int64 // 1 + the time since start, as of the last call that was given a time

	probation, protected itemList[T]
	sweptAt              int64
}

// Item is a value's place in an LRU. Embedding it spares the allocation that container/list would need.
type Item[T any] struct {
	value         T
	size, addedAt int64
	evictWhenIdle bool
	usedAt        atomic.Int64 // 0 until it is used again

	list       *itemList[T] // nil unless the item is in the LRU
	prev, next *Item[T]
}

// NewLRU returns an empty one. An item counts as idle when it has gone unused for that long.
func NewLRU[T any](account *Account, idle time.Duration, evict func(T)) *LRU[T] {
	return &LRU[T]{account: account, idle: idle, evict: evict, start: time.Now()}
}

// Add charges an item. Unless evictWhenIdle is set, it stays for as long as there is room.
func (l *LRU[T]) Add(item *Item[T], value T, size int64, evictWhenIdle bool) {
	item.value, item.size, item.evictWhenIdle, item.addedAt = value, size, evictWhenIdle, l.now()
	l.probation.push(item)
	l.account.Add(size)
}

// Remove takes an item out, if it is in.
func (l *LRU[T]) Remove(item *Item[T]) {
	if item.list != nil {
		item.list.remove(item)
		l.account.Add(-item.size)
	}
}

// Touch records a use. It avoids stores that change nothing, as many cores may be reading the item.
func (l *LRU[T]) Touch(item *Item[T]) {
	if now := l.clock.Load(); item.usedAt.Load() != now {
		item.usedAt.Store(now)
	}
}

// now moves the clock on, in whole ticks for the sake of Touch.
func (l *LRU[T]) now() int64 {
	now := 1 + int64(time.Since(l.start).Truncate(min(time.Second, l.idle/8)))
	l.clock.Store(now)
	return now
}

func (item *Item[T]) reused() bool { return item.usedAt.Load() != 0 }

func (item *Item[T]) unusedFor(now int64) time.Duration {
	return time.Duration(now - max(item.addedAt, item.usedAt.Load()))
}

func (l *LRU[T]) drop(item *Item[T]) {
	l.Remove(item)
	l.evict(item.value)
}

// Shrink takes one step towards a balance of at most target, and reports whether another is needed.
func (l *LRU[T]) Shrink(target int64) (more bool) {
	probationRoom, now := target/probationShare, l.now()
	for range EvictionStep {
		switch item := l.probation.first; {
		case l.account.Bytes() <= target:
			return false
		case l.probation.bytes <= probationRoom:
			l.drop(l.protected.first)
		case l.makeRoom(item, target-probationRoom, now):
			l.probation.remove(item)
			l.protected.push(item)
		default:
			l.drop(item)
		}
	}
	return true
}

func (l *LRU[T]) makeRoom(item *Item[T], room, now int64) bool {
	for tried := 0; l.protected.bytes+item.size > room; tried++ {
		switch victim := l.protected.first; {
		case tried == maxVictims || victim == nil:
			return false
		case displaces(item.reused(), victim.reused(), victim.unusedFor(now), l.idle):
			l.drop(victim)
		default:
			l.protected.remove(victim)
			l.protected.push(victim)
		}
	}
	return true
}

// displaces says whether a newcomer takes the room of a victim that has gone unused for some time.
func displaces(newcomerReused, victimReused bool, unused, idle time.Duration) bool {
	return unused > idle || newcomerReused && (!victimReused || unused >= idle/3)
}

// Sweep takes one step of the search for idle items, if one is due, and reports whether another is
// needed. It is for one goroutine at a time.
func (l *LRU[T]) Sweep() (more bool) {
	now := l.now()
	if now-l.sweptAt >= int64(l.idle/4) && l.probation.cursor == nil && l.protected.cursor == nil {
		l.sweptAt, l.probation.cursor, l.protected.cursor = now, l.probation.last, l.protected.last
	}
	// Going backwards, a sweep ends however many items join meanwhile.
	for range EvictionStep {
		item := cmp.Or(l.probation.cursor, l.protected.cursor)
		if item == nil {
			return false
		}
		if item.list.cursor = item.prev; item.evictWhenIdle && item.unusedFor(now) > l.idle {
			l.drop(item)
		}
	}
	return true
}

type itemList[T any] struct {
	first, last *Item[T]
	bytes       int64
	// cursor is where a sweep goes on, whatever has been removed since it let go of the lock.
	cursor *Item[T]
}

func (q *itemList[T]) push(l *Item[T]) {
	l.list, l.prev = q, q.last
	if q.last == nil {
		q.first = l
	} else {
		q.last.next = l
	}
	q.last = l
	q.bytes += l.size
}

func (q *itemList[T]) remove(l *Item[T]) {
	if q.cursor == l {
		q.cursor = l.prev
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
