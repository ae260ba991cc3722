// Package e2e runs the example server as a user does: as a process, behind a
// real kube-apiserver, driven by kubectl and client-go. Everything is on loopback.
//
//	kubectl → kube-apiserver → balancer → two replicas → etcd
//
// The tests need kube-apiserver, kubectl and curl on PATH, so they sit behind
// the build tag e2e. Run them with "make e2e".
package e2e
