package watchcache

import (
	"math"
	"time"
)

const (
	// maxTick is the time between two rounds of upkeep in a cache that is busy.
	maxTick = time.Second
	// maxRest is that time in a quiet cache that holds something which ages.
	maxRest = 5 * time.Second
	// noticeTicks is how long before a bookmark Config.BookmarksDue is called.
	noticeTicks = 2
)

// activity tells a cache's upkeep that something has changed. It has room for one signal.
type activity chan struct{}

func (a activity) signal() {
	select {
	case a <- struct{}{}:
	default:
	}
}

// outlook is what a round of upkeep leaves for later ones.
type outlook struct {
	// behind is set if some watcher is starting or lagging, has much to read, or had no room for its bookmark.
	behind bool
	// aging is set if the cache holds history, forms, kept snapshots or indexes that may be dropped.
	aging bool
	// untilBookmark is the time until the next one is due, or zero if none is.
	untilBookmark time.Duration
}

// pause returns the time until the next round if nothing happens, or zero if none is needed.
func (o outlook) pause(tick, rest time.Duration) time.Duration {
	if o.behind {
		return tick
	}
	var pause time.Duration
	if o.untilBookmark > 0 {
		pause = max(tick, o.untilBookmark-noticeTicks*tick)
	}
	if o.aging && (pause == 0 || rest < pause) {
		pause = max(tick, rest)
	}
	return pause
}

func (c *Cache) tick() time.Duration { return min(maxTick, c.config.BookmarkInterval) }

// keepUp is the cache's one lasting goroutine. It sends bookmarks, drops what has aged, and
// reports the gauges: within a tick of any activity, and otherwise only when the outlook says so.
// An idle cache never wakes it.
func (c *Cache) keepUp() {
	var reported Stats
	defer func() { c.report(reported, Stats{}) }()
	tick := c.tick()
	timer := time.NewTimer(tick)
	defer timer.Stop()
	var woken activity // nil while the next round is at most a tick away
	var due time.Time  // of the next round, or zero
	for {
		select {
		case <-c.stop:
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
		stats, next := c.round(now)
		c.report(reported, stats)
		reported, woken, due = stats, c.activity, time.Time{}
		if pause := next.pause(tick, min(maxRest, c.config.HistoryWindow, c.origin.idle/4)); pause > 0 {
			due = now.Add(pause)
			timer.Reset(pause)
		}
	}
}

func (c *Cache) round(now time.Time) (Stats, outlook) {
	var next outlook
	due, overdue := c.dispatcher.sendBookmarks(now, c.Snapshot())
	if !due.IsZero() {
		next.untilBookmark = due.Sub(now)
	}
	c.announceBookmark(now, due)
	c.history.expire(now, c.dispatcher.firstStarting())
	c.origin.sweep()
	// What refers to the events that history has let go follows them.
	c.dispatcher.retention.review(now)
	backlogs := c.dispatcher.backlogs.review(now, c.history.extent().start)
	kept, indexes := c.dropKept(now), c.dropIdleIndexes(now)
	repacking := c.considerRepacking(now)
	c.shrinkSnapshots(math.MaxInt64)
	c.settle()
	stats := c.Stats()
	next.behind = overdue || stats.Starting+stats.Lagging+backlogs > 0
	next.aging = stats.HistoryEvents+kept+indexes > 0 || c.origin.account.Bytes()+stats.IncomingBytes > 0 || repacking
	return stats, next
}

func (c *Cache) announceBookmark(now, due time.Time) {
	if c.config.BookmarksDue != nil && !due.IsZero() && due.Sub(now) <= noticeTicks*c.tick() {
		c.config.BookmarksDue()
	}
}
