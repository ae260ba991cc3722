//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/testenv"
)

const howToGetKubernetes = `get it from https://kubernetes.io/releases/download/, or from conda-forge:

    micromamba create -y -p ~/k8s -c conda-forge kubernetes-server=1.34.3 kubernetes-client=1.34.3
    export PATH=~/k8s/bin:$PATH
`

func TestMain(m *testing.M) {
	for _, need := range []struct{ program, advice string }{
		{"kube-apiserver", howToGetKubernetes},
		{"kubectl", howToGetKubernetes},
		{"curl", "install it with your system's package manager"},
	} {
		if _, err := exec.LookPath(need.program); err != nil {
			fmt.Fprintf(os.Stderr, "These tests need %s on PATH; %s\n", need.program, need.advice)
			os.Exit(1)
		}
	}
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
