// Package testenv starts what the integration tests run against: etcd on loopback, a proxy
// that makes etcd misbehave, and stores of example Pods.
//
// Everything that it starts is stopped when the test ends. It imports none of the library,
// so any package's tests may use it; package testenv/crowsnest opens the library's stores.
//
// Three environment variables change it:
//
//	CROWSNEST_TEST_ETCD  path of an etcd binary to run in place of the embedded server
//	CROWSNEST_TEST_KINE  path of a kine binary to run, on SQLite, in place of etcd
//	CROWSNEST_TEST_LOGS  if not empty, klog's and etcd's output goes to standard error
package testenv

const (
	etcdBinaryEnv = "CROWSNEST_TEST_ETCD"
	kineBinaryEnv = "CROWSNEST_TEST_KINE"
	logsEnv       = "CROWSNEST_TEST_LOGS"
)
