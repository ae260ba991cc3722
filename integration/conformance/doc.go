// Package conformance tests that the etcd3 store and the cacher do what an API server expects
// of its storage: they pass upstream's own suite, and share an etcd with the stock store.
package conformance
