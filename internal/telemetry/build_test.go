package telemetry

import (
	"runtime/debug"
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestModuleVersion(t *testing.T) {
	build := &debug.BuildInfo{
		Main: debug.Module{Path: "main", Version: "v1.0.0"},
		Deps: []*debug.Module{
			{Path: "required", Version: "v2.0.0"},
			{Path: "forked", Version: "v0.0.0", Replace: &debug.Module{Path: "fork", Version: "v3.0.0"}},
			{Path: "local", Version: "v4.0.0", Replace: &debug.Module{Path: "../local"}},
		},
	}
	for path, want := range map[string]string{"main": "v1.0.0", "required": "v2.0.0", "forked": "v3.0.0", "local": "(devel)", "absent": "unknown"} {
		expect.Equal(t, path, moduleVersion(build, path), want)
	}
	build.Settings = []debug.BuildSetting{{Key: "vcs", Value: "git"}, {Key: "vcs.revision", Value: "0123456789abcdef"}}
	expect.Equal(t, "a folder, with a commit", moduleVersion(build, "local"), "(devel) 0123456789ab")
	expect.Equal(t, "without build information", moduleVersion(nil, "main"), "unknown")
}
