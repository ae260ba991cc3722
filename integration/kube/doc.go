// Package kube runs bin/crowsnest-apiserver on loopback, under kubectl, client-go and a real
// kube-controller-manager. The same binary with --crowsnest=false is the stock server to compare with.
//
// The tests need that binary, and kubectl, kube-controller-manager and curl on PATH, so they sit
// behind the build tag kube. "make kube-test" runs them on etcd and on kine.
package kube
