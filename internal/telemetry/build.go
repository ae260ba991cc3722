package telemetry

import (
	"cmp"
	"fmt"
	"reflect"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"

	"k8s.io/component-base/metrics"
	"k8s.io/component-base/metrics/legacyregistry"
)

const devel = "(devel)"

var thisModule = strings.TrimSuffix(reflect.TypeFor[Resource]().PkgPath(), "/internal/telemetry")

// linkedVersion is set by apiserver/ldflags.sh. That server takes this module from a folder, so Go records no version for it.
var linkedVersion string

func registerBuildInfo() {
	gauge := metrics.NewGaugeVec(&metrics.GaugeOpts{
		Namespace: namespace, Name: "build_info", StabilityLevel: metrics.ALPHA,
		Help: "Always 1. Its labels are the versions of Crowsnest, k8s.io/apiserver and Go in this binary.",
	}, []string{"version", "apiserver_version", "go_version"})
	legacyregistry.MustRegister(gauge)
	build, _ := debug.ReadBuildInfo()
	gauge.WithLabelValues(cmp.Or(linkedVersion, moduleVersion(build, thisModule)), moduleVersion(build, "k8s.io/apiserver"), runtime.Version()).Set(1)
}

// moduleVersion returns the version of a module's code. One that comes from a folder has none, and
// is "(devel)", followed by the binary's commit if Go recorded that.
func moduleVersion(build *debug.BuildInfo, path string) string {
	if build == nil {
		return "unknown"
	}
	modules := append([]*debug.Module{&build.Main}, build.Deps...)
	i := slices.IndexFunc(modules, func(m *debug.Module) bool { return m.Path == path })
	if i < 0 {
		return "unknown"
	}
	if version := cmp.Or(modules[i].Replace, modules[i]).Version; version != "" && version != devel {
		return version
	}
	for _, s := range build.Settings {
		if s.Key == "vcs.revision" {
			return fmt.Sprintf("%s %.12s", devel, s.Value)
		}
	}
	return devel
}
