// Package cacher gives an API server built on k8s.io/apiserver its storage: a watch cache in
// front of etcd or another store, with the semantics and the stored data of the stock one.
//
// Adopting it is one line, after the etcd options have been applied to the configuration:
//
//	caches, err := cacher.Install(config)
//
// No option is needed. [Install] also adds a readiness check and a status view, and serves lists from
// bytes that all clients share. Its result leads to the resources that packages subscriber and stream
// serve. [Wrap] and [Decorator] give the storage alone, and [WithBackend] puts it over another store.
//
// Package cachertest gives unit tests such storage, on an etcd in the process.
//
// What clients can rely on is in docs/guarantees.md, and how it works in docs/architecture.md.
package cacher
