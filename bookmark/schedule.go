package bookmark

import (
	"cmp"
	"time"

	"github.com/crowsnest/crowsnest/internal/btree"
)

// deadlineLead is how long before its watch times out a client gets a last bookmark, so that
// it resumes from a recent revision.
const deadlineLead = 2 * time.Second

// Schedule says when each watcher's next bookmark is due: once per interval, and shortly before
// its deadline. It has no clock or goroutine of its own, and is not safe for concurrent use.
type Schedule[W comparable] struct {
	interval  time.Duration
	byWatcher map[W]scheduled[W]
	byTime    *btree.Tree[scheduled[W]]
	serial    uint64
}

type scheduled[W comparable] struct {
	watcher  W
	due      time.Time
	deadline time.Time
	serial   uint64 // orders bookmarks that are due at once
}

// NewSchedule returns an empty schedule.
func NewSchedule[W comparable](interval time.Duration) *Schedule[W] {
	return &Schedule[W]{
		interval:  interval,
		byWatcher: map[W]scheduled[W]{},
		byTime:    btree.New(func(a, b scheduled[W]) int { return cmp.Or(a.due.Compare(b.due), cmp.Compare(a.serial, b.serial)) }),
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
	t := scheduled[W]{watcher: watcher, due: due, deadline: deadline, serial: s.serial}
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
func (s *Schedule[W]) Next(now time.Time) time.Time {
	for t := range s.byTime.From(scheduled[W]{due: now.Add(time.Nanosecond)}) {
		return t.due
	}
	return time.Time{}
}

// Offer calls send for each watcher whose bookmark is due. If send returns false, the watcher
// stays due; otherwise its next bookmark is scheduled.
func (s *Schedule[W]) Offer(now time.Time, send func(W) bool) {
	var served []scheduled[W]
	for t := range s.byTime.All() {
		if t.due.After(now) {
			break
		}
		if send(t.watcher) {
			served = append(served, t)
		}
	}
	for _, t := range served {
		s.Add(t.watcher, now, t.deadline)
	}
}

// delaySamples is how many revisions a Delay remembers. It can be late by that fraction of its length.
const delaySamples = 16

// Delay tells which revision a cache had reached some time ago. It is not safe for concurrent use.
type Delay struct {
	length  time.Duration
	pending []sample // oldest first
	passed  int64
}

type sample struct {
	at       time.Time
	revision int64
}

// NewDelay returns a delay that has seen no revision. With a length of 0 it holds none back.
func NewDelay(length time.Duration) *Delay { return &Delay{length: length} }

// Revision notes the current revision, and returns the latest that is at least the delay old, or 0.
func (d *Delay) Revision(now time.Time, current int64) int64 {
	if n := len(d.pending); n == 0 || now.Sub(d.pending[n-1].at) >= d.length/delaySamples {
		d.pending = append(d.pending, sample{now, current})
	}
	for len(d.pending) > 0 && now.Sub(d.pending[0].at) >= d.length {
		d.passed, d.pending = d.pending[0].revision, d.pending[1:]
	}
	return d.passed
}
