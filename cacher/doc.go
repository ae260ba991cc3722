// Package cacher gives an API server built on k8s.io/apiserver its storage: a watch cache in
// front of etcd, with the semantics and the stored data of the stock one.
//
// Adopting it is one line, after the etcd options have been applied to the configuration:
//
//	config.RESTOptionsGetter = cacher.Wrap(config.RESTOptionsGetter)
//
// No option is needed. [Of] leads from the wrapped getter to a readiness check, a status view,
// and the resources that packages subscriber and stream serve.
//
// # Guarantees
//
//  1. Initial events equal etcd's content at one revision, and the watch goes on from exactly there.
//  2. After that, every matching change arrives once and in order. A gap ends the watch with 410.
//  3. No read, snapshot or bookmark shows part of an etcd revision.
//  4. A bookmark follows every matching event up to its revision, and advances on quiet watches too.
//  5. Reads without a resource version are linearizable, on any replica.
//  6. A slow client delays nobody, and holds bounded memory.
//  7. Stock and Crowsnest replicas can serve one etcd together.
//
// # Inside
//
// Each resource is a store (store.go), which runs one session at a time (session.go): a feed from
// package etcd3 going into a cache from package watchcache. When a session can no longer be
// trusted, its watchers get 410 and a new one starts from nothing. Requests go to the cache or to
// etcd as route.go decides.
package cacher
