package testenv

import (
	"bytes"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
)

const ownProcessEnv = "CROWSNEST_TEST_OWN_PROCESS"

// Delegated runs the test in a process of its own and returns true, unless this is that process.
func Delegated(t *testing.T) bool {
	t.Helper()
	if os.Getenv(ownProcessEnv) == t.Name() {
		return false
	}
	self, err := os.Executable()
	expect.NoError(t, err)
	pattern := "^" + strings.ReplaceAll(t.Name(), "/", "$/^") + "$"
	cmd := exec.CommandContext(t.Context(), self, "-test.v", "-test.timeout=8m", "-test.run="+pattern)
	cmd.Env = append(os.Environ(), ownProcessEnv+"="+t.Name())
	output, err := cmd.CombinedOutput()
	t.Logf("%s", output)
	expect.NoError(t, err)
	if !bytes.Contains(output, []byte("--- PASS: "+t.Name()+" ")) {
		t.Fatal("the process did not run the test")
	}
	return true
}
