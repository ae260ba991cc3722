package bookmark

import (
	"time"

	"github.com/tidwall/btree"
)

// deadlineLead is how long before its watch times out a client gets a last bookmark, so that
// it resumes from a recent revision.
const deadlineLead = 2 * time.Second

// Schedule says when each watcher's next bookmark is due: once per interval, and shortly before
// its deadline. It has no clock or goroutine of its own, and is not safe for concurrent use.
type Schedule[W comparable] struct {
	interval  time.Duration
	byWatcher map[W]turn[W]
	byTime    *btree.BTreeG[turn[W]]
	serial    uint64
}

type turn[W comparable] struct {
	watcher  W
	due      time.Time
	deadline time.Time
	serial   uint64 // orders turns that are due at once
}

// NewSchedule returns an empty schedule.
func NewSchedule[W comparable](interval time.Duration) *Schedule[W] {
	earlier := func(a, b turn[W]) bool {
		return a.due.Before(b.due) || a.due.Equal(b.due) && a.serial < b.serial
	}
	return &Schedule[W]{
		interval:  interval,
		byWatcher: map[W]turn[W]{},
		byTime:    btree.NewBTreeGOptions(earlier, btree.Options{NoLocks: true}),
	}
}

// Add schedules a watcher's next bookmark. A zero deadline means none.
func (s *Schedule[W]) Add(watcher W, now, deadline time.Time) {
	s.Remove(watcher)
	due := now.Add(s.interval)
	if last := deadline.Add(-deadlineLead); !deadline.IsZero() && last.After(now) && last.Before(due) {
		due = last
	}
	s.serial++
	t := turn[W]{watcher: watcher, due: due, deadline: deadline, serial: s.serial}
	s.byWatcher[watcher] = t
	s.byTime.Set(t)
}

// Remove forgets a watcher.
func (s *Schedule[W]) Remove(watcher W) {
	if t, ok := s.byWatcher[watcher]; ok {
		delete(s.byWatcher, watcher)
		s.byTime.Delete(t)
	}
}

// Next returns the first time after now at which a bookmark falls due, or zero if none does.
func (s *Schedule[W]) Next(now time.Time) (due time.Time) {
	s.byTime.Ascend(turn[W]{due: now.Add(time.Nanosecond)}, func(t turn[W]) bool {
		due = t.due
		return false
	})
	return due
}

// Offer calls send for each watcher whose bookmark is due. If send returns false, the watcher
// stays due; otherwise its next bookmark is scheduled.
func (s *Schedule[W]) Offer(now time.Time, send func(W) bool) {
	var served []turn[W]
	s.byTime.Scan(func(t turn[W]) bool {
		if t.due.After(now) {
			return false
		}
		if send(t.watcher) {
			served = append(served, t)
		}
		return true
	})
	for _, t := range served {
		s.Add(t.watcher, now, t.deadline)
	}
}
