// Package program lets tests run other programs, kubectl above all.
package program

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/crowsnest/crowsnest/internal/expect"
)

// Timeout is like testenv.Timeout, for programs that may themselves wait a minute between attempts.
const Timeout = 4 * time.Minute

const howToGetKubernetes = `get it from https://kubernetes.io/releases/download/, or from conda-forge:

    micromamba create -y -p ~/k8s -c conda-forge kubernetes-server=1.34.3 kubernetes-client=1.34.3
    export PATH=~/k8s/bin:$PATH
`

// Require ends the process, with advice, unless all the programs are on PATH. Call it in TestMain.
func Require(names ...string) {
	for _, name := range names {
		if _, err := exec.LookPath(name); err != nil {
			advice := "install it with your system's package manager"
			if strings.HasPrefix(name, "kube") {
				advice = howToGetKubernetes
			}
			fmt.Fprintf(os.Stderr, "These tests need %s on PATH; %s\n", name, advice)
			os.Exit(1)
		}
	}
}

// Eventually is like testenv.Eventually, but waits for Timeout. Its pauses grow to a second,
// since a check may start a process.
func Eventually(t *testing.T, check func() error) {
	t.Helper()
	for start := time.Now(); ; time.Sleep(min(10*time.Millisecond+time.Since(start)/4, time.Second)) {
		err := check()
		if err == nil {
			return
		}
		if time.Since(start) > Timeout {
			t.Fatalf("still after %v: %v", Timeout, err)
		}
	}
}

// WriteFile returns the path of a new temporary file.
func WriteFile(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	expect.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}
