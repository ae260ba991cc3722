// Package cases reproduces failures that users of watch caches have reported, and the outages
// that the cacher is meant to ride out. A test that comes from a report cites it.
//
// The tests count what can be counted, such as reads of etcd and encodes of an object. How long
// things take is for the benchmarks.
package cases
