// Package cacher gives an API server built on k8s.io/apiserver its storage: a watch cache in
// front of etcd, with the semantics and the stored data of the stock one.
//
// Adopting it is one line, after the etcd options have been applied to the configuration:
//
//	caches, err := cacher.Install(config)
//
// No option is needed. [Install] also adds a readiness check and a status view, and serves lists from
// bytes that all clients share. Its result leads to the resources that packages subscriber and stream
// serve. [Wrap] and [Decorator] give the storage alone.
//
// What clients can rely on is in docs/guarantees.md.
//
// # Inside
//
// Each resource is a store (store.go), which runs one session at a time (lifecycle.go): a feed from
// package etcd3 going into a cache from package watchcache (session.go). When a session can no
// longer be trusted, its watchers get 410 and a new one starts from nothing. Reads go to the cache
// or to etcd as route.go decides.
//
// A session's parts each have one job, and can be run without an etcd:
//
//	decoder        makes entries of stored values, and waits out a passing fault
//	freshness      keeps the cache up with etcd's revision
//	auditor        compares its keys and revisions with etcd's
//	healer         decodes unreadable values again
//	backfill       reads history from before the fill
//	futureWatches  ends watches from revisions that etcd does not have
package cacher
