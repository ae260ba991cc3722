// Package fanout sends a cache's events to its watchers.
//
// A [Watcher] that keeps up has no goroutine and no queue: the [Dispatcher] reads history, finds the
// watchers that an event concerns (index.go), and sends straight into their channels (outbox.go).
//
// One that is starting or lagging holds a position in history, from which a goroutine of its own feeds
// it until it has caught up (catchup.go). If history passes that position, the watch ends with 410,
// unless its own events among those can be kept for it (retention.go).
//
// The dispatcher evaluates only cheap selectors, and only so many for one event. A watcher with any
// other keeps its goroutine and filters for itself (notifier.go).
package fanout
