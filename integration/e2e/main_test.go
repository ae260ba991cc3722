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

// buildExample returns the path of the example's binary, the one that "make run" uses.
func buildExample(t *testing.T) string {
	t.Helper()
	binary, err := filepath.Abs("../../bin/crowsnest-example")
	expect.NoError(t, err)
	if out, err := exec.Command("go", "build", "-o", binary, "../../example/cmd/crowsnest-example").CombinedOutput(); err != nil {
		t.Fatalf("building the example: %v\n%s", err, out)
	}
	return binary
}
