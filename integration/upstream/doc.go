// Package upstream runs Kubernetes' own integration tests on Crowsnest.
//
// It copies a module to a folder under bin, and adds a file from testdata and a call of it to each
// fixture that starts the tests' servers. No assertion is changed. In apiextensions-apiserver, the update of a
// definition also waits until it is in force, as some tests assume; testdata/definitions.go says why.
// Two tests there are also made to wait for the events and the schema that they check.
//
// That takes minutes, so it sits behind the build tag kube. "make kube-test" runs the tests of
// k8s.io/apiextensions-apiserver, and "make upstream-test" those of k8s.io/kubernetes.
package upstream
