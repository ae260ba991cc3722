//go:build kube

package apiextensions

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/crowsnest/crowsnest/internal/testenv"
)

func TestMain(m *testing.M) {
	testenv.SetParallelism(3)
	testenv.Main(m)
}

// What testdata/crowsnest.go prints, and what upstream's fixture does.
var (
	serverStarted       = regexp.MustCompile(`Starting apiextensions-apiserver on port`)
	definitionsAreOurs  = regexp.MustCompile(`on Crowsnest: customresourcedefinitions\.apiextensions\.k8s\.io\n`)
	sharedCustomObjects = regexp.MustCompile(`crowsnest_shared_reads_total\{group="[\w.]*example\.com",outcome="shared",.*\} [1-9]`)
	mismatch            = regexp.MustCompile(`crowsnest_shared_mismatches_total\{.*\} [1-9]`)
	skipped             = regexp.MustCompile(`--- SKIP: .*`)
)

// TestUpstream gives each of upstream's tests a process, since they change feature gates and so
// cannot run side by side in one. They share an etcd, in which each server takes a random prefix.
func TestUpstream(t *testing.T) {
	upstream := goCommand(t, ".", "list", "-m", "-f", "{{.Dir}}", upstreamModule)
	scratch := makeScratchCopy(t, upstream)
	env := append(os.Environ(),
		"KUBE_INTEGRATION_ETCD_URL="+testenv.StartEtcd(t).Endpoints()[0], clusterEnv+"="+startAbsentCluster(t), "TMPDIR="+t.TempDir())

	var declared int64
	var passed, shared atomic.Int64
	for dir, names := range declaredTests(t, upstream) {
		// A test looks for the name that "go test" gives its binary, as a field manager.
		binary := filepath.Join(t.TempDir(), filepath.Base(dir)+".test")
		goCommand(t, scratch, "test", "-c", "-mod=mod", "-vet=off", "-ldflags=-s -w", "-o", binary, "./"+dir)
		declared += int64(len(names))
		for _, name := range names {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				cmd := exec.CommandContext(t.Context(), binary, "-test.v", "-test.timeout=10m", "-test.run=^"+name+"$")
				cmd.Dir, cmd.Env = filepath.Join(scratch, dir), env
				if output := expectPass(t, cmd, name); sharedCustomObjects.MatchString(output) {
					shared.Add(1)
				}
				passed.Add(1)
			})
		}
	}
	t.Cleanup(func() {
		t.Logf("%d of upstream's %d tests passed; %d ended with custom resources that were served from shared bytes", passed.Load(), declared, shared.Load())
		if passed.Load() < declared {
			t.Error("not all of upstream's tests ran and passed")
		}
		if shared.Load() == 0 {
			t.Error("no custom resource went through Crowsnest's cache and its filter")
		}
	})
}

// expectPass runs one test, which must pass in full and on Crowsnest, and returns its output.
func expectPass(t *testing.T, cmd *exec.Cmd, name string) string {
	combined, err := cmd.CombinedOutput()
	output := string(combined)
	started, ours := len(serverStarted.FindAllString(output, -1)), len(definitionsAreOurs.FindAllString(output, -1))
	switch {
	case err != nil || !strings.Contains(output, "--- PASS: "+name+" ("):
		t.Fatalf("it did not pass (%v):\n%s", err, output)
	case skipped.MatchString(output):
		t.Fatalf("it ran only in part: %s", skipped.FindString(output))
	case started == 0 || ours < started:
		t.Fatalf("it started %d servers, of which %d were on Crowsnest", started, ours)
	case mismatch.MatchString(output):
		t.Fatalf("shared bytes differed from the encoder's:\n%s", output)
	}
	return output
}
