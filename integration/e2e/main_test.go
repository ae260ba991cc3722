//go:build e2e

package e2e

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/program"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestMain(m *testing.M) {
	program.Require("kube-apiserver", "kubectl", "curl")
	testenv.Main(m)
}

// build returns the path of an example's binary, in the folder that "make run" uses.
func build(t *testing.T, name string) string {
	t.Helper()
	binary, err := filepath.Abs("../../bin/" + name)
	expect.NoError(t, err)
	if out, err := exec.Command("go", "build", "-o", binary, "../../example/cmd/"+name).CombinedOutput(); err != nil {
		t.Fatalf("building the example: %v\n%s", err, out)
	}
	return binary
}
