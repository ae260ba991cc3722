package telemetry

import (
	"cmp"
	"reflect"
	"runtime"
	"runtime/debug"
	"strings"

	"k8s.io/component-base/metrics"
	"k8s.io/component-base/metrics/legacyregistry"
)

var thisModule = strings.TrimSuffix(reflect.TypeFor[Resource]().PkgPath(), "/internal/telemetry")

func registerBuildInfo() {
	gauge := metrics.NewGaugeVec(&metrics.GaugeOpts{
		Namespace: namespace, Name: "build_info", StabilityLevel: metrics.ALPHA,
		Help: "Always 1. Its labels are the versions of Crowsnest, k8s.io/apiserver and Go in this binary.",
	}, []string{"version", "apiserver_version", "go_version"})
	legacyregistry.MustRegister(gauge)
	build, _ := debug.ReadBuildInfo()
	gauge.WithLabelValues(moduleVersion(build, thisModule), moduleVersion(build, "k8s.io/apiserver"), runtime.Version()).Set(1)
}

// moduleVersion returns the version of a module's code, which for one replaced by a folder is "(devel)".
func moduleVersion(build *debug.BuildInfo, path string) string {
	if build != nil {
		for _, m := range append([]*debug.Module{&build.Main}, build.Deps...) {
			if m.Path == path {
				return cmp.Or(cmp.Or(m.Replace, m).Version, "(devel)")
			}
		}
	}
	return "unknown"
}
