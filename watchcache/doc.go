// Package watchcache holds one resource in memory, and serves reads and watches from it. It is a
// building block that knows nothing of etcd or the network. Servers use package cacher, which
// connects it to both.
//
// One writer fills a [Cache] and then applies whole revisions. Each takes this path:
//
//	Apply (cache.go) → history (history.go) → snapshot (snapshot.go) → dispatch (dispatch.go) → a watcher's channel
//
// # Reading
//
// A [Snapshot] is the resource at one revision. It is immutable and found behind one atomic
// pointer, so reads take no lock. Earlier snapshots are made on demand, by undoing history.
// Indexes are part of a snapshot: the declared ones, and a few that selectors earn (indexer.go).
//
// # Watching
//
// A [Watcher] that keeps up has no goroutine and no queue: dispatch sends straight into its
// channel. One that is starting or lagging holds a position in the shared history, from which a
// goroutine of its own feeds it until it has caught up. If history passes that position, the
// watch ends with 410, unless its own events among those can be kept for it (retention.go).
// Dispatch evaluates only cheap selectors, and only so many for one event
// (audience.go). A watcher with any other keeps its goroutine and serves itself (selfserve.go).
//
// # Goroutines
//
// One goroutine dispatches, for as long as there are events. Another does the upkeep (upkeep.go):
// bookmarks, aging and gauges. It sleeps while the cache is idle.
//
// # Memory
//
// An [Entry] holds its object packed. Decoded objects, wire frames and shared bytes are forms
// derived from it, made once however many clients ask. A [Budget] bounds those, and all else that
// its caches hold beside their live objects (memory.go).
//
// # Locks
//
// Cache.mu and dispatcher.mu are never held together. Either may be held while taking
// history.mu, and retention.mu while taking dispatcher.mu or history.mu. indexer.mu and origin.mu are
// held alone. None is held while a client's code runs, or while the budget is settled, which may
// take any lock of any cache.
package watchcache
