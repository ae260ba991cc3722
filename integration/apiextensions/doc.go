// Package apiextensions runs the integration tests of k8s.io/apiextensions-apiserver on Crowsnest.
//
// It copies that module to bin/apiextensions, and adds testdata/crowsnest.go and a call of it to the
// fixture that starts the tests' servers. No test is changed or left out.
//
// That takes minutes, so it sits behind the build tag kube. Run it with "make kube-test".
package apiextensions
