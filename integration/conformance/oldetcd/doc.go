// Package oldetcd tests the cacher on an etcd whose progress notifications can overtake events.
//
// It is a package of its own because one such etcd turns off a process-wide switch of
// k8s.io/apiserver for good. "make compat" runs it on a real one. Otherwise a proxy makes
// the embedded etcd claim that version.
package oldetcd
