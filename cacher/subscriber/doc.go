// Package subscriber feeds controllers that run inside an API server straight from its cache. It
// takes the place of a loopback informer, without the second, decoded copy of every object. For
// code that wants client-go's interfaces and an external version, there is package informer.
//
// [For] returns the typed [Source] of a resource. Its Get and List stand in for a lister,
// Subscribe registers a [Handler], and AddEventHandler registers a handler written for client-go.
//
// # Ownership
//
// Every object that a handler, Get or List is given is a private copy, to keep or to modify.
//
// # Delivery
//
// A handler is told of every object that exists, then that it is synced, and then of each change
// once, in revision order. Its functions are called one at a time, on the subscription's own
// goroutine. One that is slow or panics is logged, and affects no other subscription.
//
// # Resynchronization
//
// A subscription has no queue. It keeps a reference to the cache's entry for each object that it has
// reported. If it falls out of the cache's history, or the cache is rebuilt or replaced, it compares
// those with a new snapshot and reports what was deleted, added and changed meanwhile.
package subscriber
