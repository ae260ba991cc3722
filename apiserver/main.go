// Crowsnest-apiserver is kube-apiserver with Crowsnest as its watch cache and etcd store.
// docs/kube-apiserver.md says how to build and run it.
package main

import (
	"os"

	"k8s.io/apiserver/pkg/server/signals"
	"k8s.io/component-base/cli"

	// What upstream's binary links for its side effects: zone names, a log format and metrics.
	_ "k8s.io/component-base/logs/json/register"
	_ "k8s.io/component-base/metrics/prometheus/clientgo"
	_ "k8s.io/component-base/metrics/prometheus/version"
	_ "time/tzdata"
)

func main() {
	command := newCommand()
	command.SetContext(signals.SetupSignalContext())
	os.Exit(cli.Run(command))
}
