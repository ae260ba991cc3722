package smoke

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	utilversion "k8s.io/apimachinery/pkg/util/version"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestVersionFollowsTheCheckout(t *testing.T) {
	script, err := filepath.Abs("../ldflags.sh")
	expect.NoError(t, err)
	dir := filepath.Join(t.TempDir(), "apiserver")
	expect.NoError(t, os.Mkdir(dir, 0o700))
	const commit = "git -c user.name=test -c user.email=test@example.com commit -q --allow-empty -m change"
	for _, step := range []struct{ command, want string }{
		{"true", "v0.0.0.dev"},
		{"git init -q .. && " + commit, "v0.0.0.dev.gCOMMIT"},
		{"git tag v0.1.0-rc.1 && git tag apiserver/v0.1.0-rc.1", "v0.1.0.rc.1.gCOMMIT"},
		{commit + " && git tag v0.1.0", "v0.1.0.gCOMMIT"},
		{commit, "v0.1.0.dev.gCOMMIT"},
		{"touch new.go", "v0.1.0.dev.gCOMMIT.dirty"},
	} {
		shell := exec.CommandContext(t.Context(), "sh", "-c", step.command+` && "$0" v1.38.0-rc.0`, script)
		shell.Dir, shell.Env = dir, append(os.Environ(), "GIT_CONFIG_GLOBAL="+os.DevNull)
		flags, err := shell.CombinedOutput()
		if err != nil {
			t.Fatalf("%s: %v\n%s", step.command, err, flags)
		}
		values := map[string]string{}
		for flag := range strings.FieldsSeq(string(flags)) {
			name, value, _ := strings.Cut(flag, "=")
			values[name] = value
		}
		hash := regexp.MustCompile(`^[0-9a-f]{12}`).FindString(values["k8s.io/component-base/version.gitCommit"])
		metadata := "+crowsnest." + strings.Replace(step.want, "COMMIT", hash, 1)
		full := values["k8s.io/component-base/version.gitVersion"]
		expect.Equal(t, step.command, full, "v1.38.0-rc.0"+metadata)
		expect.Equal(t, "for the user agent", values["k8s.io/client-go/pkg/version.gitVersion"], "v1.38.0"+metadata)
		expectKubernetesRelease(t, full, "v1.38.0-rc.0")
	}
}

// expectKubernetesRelease parses a version as kubectl and kubeadm do. It must compare equal to the release.
func expectKubernetesRelease(t *testing.T, version, release string) {
	t.Helper()
	parsed, err := utilversion.ParseSemantic(version)
	expect.NoError(t, err)
	if !parsed.EqualTo(utilversion.MustParseSemantic(release)) {
		t.Errorf("%s does not count as %s", version, release)
	}
}
