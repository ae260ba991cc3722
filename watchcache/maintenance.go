package watchcache

import (
	"time"

	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/internal/worker"
	"github.com/crowsnest/crowsnest/watchcache/internal/fanout"
	"github.com/crowsnest/crowsnest/watchcache/internal/history"
)

// maxIdleInterval is the time between two rounds of maintenance in a quiet cache that holds something which ages.
const maxIdleInterval = 5 * time.Second

// pendingWork is what a round of maintenance leaves for later ones.
type pendingWork struct {
	// behind is set if some watcher needs history, or had no room for its bookmark.
	behind bool
	// aging is set if the cache holds history, encoded bytes, kept snapshots or indexes that may be dropped.
	aging bool
	// untilBookmark is the time until the next one is due, or zero if none is.
	untilBookmark time.Duration
}

// pause returns the time until the next round if nothing happens, or zero if none is needed.
func (w pendingWork) pause(tick, idleInterval time.Duration) time.Duration {
	if w.behind {
		return tick
	}
	var pause time.Duration
	if w.untilBookmark > 0 {
		pause = max(tick, w.untilBookmark-fanout.NoticeTicks*tick)
	}
	if w.aging && (pause == 0 || idleInterval < pause) {
		pause = max(tick, idleInterval)
	}
	return pause
}

// maintain is the cache's one lasting goroutine. It sends bookmarks and drops what has
// aged: within a tick of any activity, and otherwise only for pending work.
// An idle cache never wakes it.
func (c *Cache) maintain() {
	tick := c.config.Tick()
	timer := time.NewTimer(tick)
	defer timer.Stop()
	var woken worker.Signal // nil while the next round is at most a tick away
	var due time.Time       // of the next round, or zero
	for {
		select {
		case <-c.ctx.Done():
			return
		case <-woken:
			if woken = nil; due.IsZero() || time.Until(due) > tick {
				timer.Reset(tick)
			}
			continue
		case <-timer.C:
		}
		select {
		case <-c.activity: // This round covers it.
		default:
		}
		now := time.Now()
		woken, due = c.activity, time.Time{}
		if pause := c.round(now).pause(tick, min(maxIdleInterval, c.config.History.Window, c.config.EncodedIdle/4)); pause > 0 {
			due = now.Add(pause)
			timer.Reset(pause)
		}
	}
}

func (c *Cache) round(now time.Time) (next pendingWork) {
	due, overdue := c.dispatcher.SendBookmarks(now)
	if !due.IsZero() {
		next.untilBookmark = due.Sub(now)
	}
	c.dropHistory(history.Expired(now, c.dispatcher.FirstStarting()))
	c.encoded.Sweep()
	c.entries.DropUnusedBases()
	// What refers to the events that history has let go follows them.
	next.behind = c.dispatcher.ReviewBehind(now) || overdue
	next.aging = c.snapshots.Expire(now)
	c.enforceLimits()

	usage := c.tracker.Usage()
	next.aging = next.aging || usage[memory.History]+usage[memory.Frames]+usage[memory.Shared] > 0
	c.config.Metrics.CacheState(c.Snapshot().Revision(), c.config.History.MaxEvents)
	return next
}
