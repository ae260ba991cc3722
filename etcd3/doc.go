// Package etcd3 stores Kubernetes objects in etcd, in the format of the stock API server.
//
// It is a building block of package cacher, which is all that a server needs. What it exports
// is shaped by the cache's needs, and may change.
//
// A [Store] is an uncached storage.Interface for one resource. Stores opened from one [Pool]
// share two clients per etcd cluster: one for requests, and one for the streams that would
// otherwise queue in front of them. Where etcd limits the streams on a connection, each client
// opens as many connections as it takes (lanes.go). No wait for etcd outlasts the pool's timeout
// (deadline.go).
//
//	var pool etcd3.Pool
//	store, err := pool.Open(etcd3.Config{Storage: config, ResourcePrefix: "/widgets", NewFunc: newWidget})
//
// A [Feed] is what a cache needs on top of that: the resource's content at one revision, then
// every later revision, whole and in order, across broken streams.
//
// # Timelines
//
// Revisions only mean something within one history of one cluster. The pool remembers each
// cluster's ID and the highest revision it has shown. When a linearizable read contradicts
// either, etcd was restored or replaced: every feed and watch that began earlier ends with
// [ErrRestored].
package etcd3
