//go:build install

package install

import (
	"bufio"
	"context"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestGoGetByGitBuildsTheReadmeSnippet(t *testing.T) { buildSnippet(t, releaseByGit(t)) }

func TestGoGetOfAZipBuildsTheReadmeSnippet(t *testing.T) { buildSnippet(t, releaseByZip(t)) }

// buildSnippet makes the README's first Go block the only file of a new module.
func buildSnippet(t *testing.T, r *release) {
	_, snippet, _ := strings.Cut(committed(t, "README.md"), "```go\n")
	snippet, _, _ = strings.Cut(snippet, "```")
	if !regexp.MustCompile(`cacher\.(Install|Wrap)\(`).MatchString(snippet) {
		t.Fatalf("the README's first Go block calls neither cacher.Install nor cacher.Wrap:\n%s", snippet)
	}
	dir := t.TempDir()
	expect.NoError(t, os.WriteFile(filepath.Join(dir, "snippet.go"), []byte(snippet), 0o644))

	run(t, dir, r.env, "go", "mod", "init", "example.com/adopter")
	run(t, dir, r.env, "go", "get", module+"/cacher@"+r.version)
	run(t, dir, r.env, "go", "get", ".") // for what the snippet imports besides
	run(t, dir, r.env, "go", "build", ".")
	if got := run(t, dir, r.env, "go", "list", "-f", "{{.Module.Version}}", module+"/cacher"); got != r.version {
		t.Errorf("built against version %q, want %s", got, r.version)
	}
	// Only the kube-apiserver's module may need it: it cannot be required without exclusions.
	if graph := run(t, dir, r.env, "go", "mod", "graph"); strings.Contains(graph, " k8s.io/kubernetes@") {
		t.Error("an adopter's module graph holds k8s.io/kubernetes")
	}
}

func TestGoInstallGivesAnExampleThatRuns(t *testing.T) {
	r, bin, dir := releaseByZip(t), t.TempDir(), t.TempDir()
	run(t, dir, append(r.env, "GOBIN="+bin), "go", "install", module+"/example/cmd/crowsnest-example@"+r.version)

	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	server := exec.CommandContext(ctx, filepath.Join(bin, "crowsnest-example"), "--secure-port=0")
	server.Dir, server.Stderr = dir, t.Output()
	stdout, err := server.StdoutPipe()
	expect.NoError(t, err)
	expect.NoError(t, server.Start())
	defer func() {
		cancel()
		_ = server.Wait() // already done, unless the test failed early
	}()
	for lines := bufio.NewScanner(stdout); !strings.HasPrefix(lines.Text(), "Serving on"); {
		if !lines.Scan() {
			t.Fatal("the server never said that it serves")
		}
	}

	config, err := clientcmd.BuildConfigFromFlags("", filepath.Join(dir, ".run", "kubeconfig"))
	expect.NoError(t, err)
	_, err = dynamic.NewForConfigOrDie(config).Resource(v1alpha1.Ships).Namespace("default").Get(ctx, "albatross", metav1.GetOptions{})
	expect.NoError(t, err)

	expect.NoError(t, server.Process.Signal(os.Interrupt))
	_, err = io.Copy(io.Discard, stdout)
	expect.NoError(t, err)
	expect.NoError(t, server.Wait())
}
