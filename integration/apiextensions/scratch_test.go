//go:build kube

package apiextensions

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
)

const (
	upstreamModule = "k8s.io/apiextensions-apiserver"
	ourModule      = "github.com/crowsnest/crowsnest"
	// clusterEnv holds the URL of the kube-apiserver that the servers under test believe they extend.
	clusterEnv = "CROWSNEST_TEST_CLUSTER"
)

// makeScratchCopy returns the directory of a copy of upstream whose servers run on Crowsnest. It is
// the same each time, so that Go's build cache applies.
func makeScratchCopy(t *testing.T, upstream string) string {
	root, err := filepath.Abs("../..")
	expect.NoError(t, err)
	dir := filepath.Join(root, "bin", "apiextensions")
	expect.NoError(t, os.RemoveAll(dir))
	expect.NoError(t, os.CopyFS(dir, os.DirFS(upstream)))

	fixture := filepath.Join(dir, "pkg/cmd/server/testing")
	write(t, filepath.Join(fixture, "crowsnest.go"), read(t, "testdata/crowsnest.go"))
	const completion = "config.Complete()"
	editLine(t, filepath.Join(fixture, "testserver.go"), completion, func(line string) string {
		return "defer useCrowsnest(t, config, &result)()\n" + line
	})
	// Upstream's servers call a fixed address, in the hope that nothing listens there.
	const nobody = "http://127.1.2.3:12345"
	editLine(t, filepath.Join(dir, "test/integration/fixtures/server.go"), nobody, func(line string) string {
		return strings.Replace(line, nobody, "` + os.Getenv(\""+clusterEnv+"\") + `", 1)
	})

	// Requiring this module raises the dependencies to its versions.
	goCommand(t, dir, "mod", "edit", "-require="+ourModule+"@v0.0.0", "-replace="+ourModule+"="+root)
	write(t, filepath.Join(dir, "go.sum"), read(t, filepath.Join(dir, "go.sum"))+read(t, filepath.Join(root, "go.sum")))
	return dir
}

// startAbsentCluster returns the URL of a server that fails every request.
func startAbsentCluster(t *testing.T) string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "there is no cluster", http.StatusServiceUnavailable)
	}))
	t.Cleanup(server.Close)
	return server.URL
}

// declaredTests returns the names of the tests in upstream's source, by the directory of their
// package. It disregards build constraints, so a test that does not get compiled is a failure.
func declaredTests(t *testing.T, upstream string) map[string][]string {
	tests := map[string][]string{}
	expect.NoError(t, fs.WalkDir(os.DirFS(upstream), "test/integration", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, "_test.go") {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), filepath.Join(upstream, path), nil, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		for _, declaration := range file.Decls {
			if f, ok := declaration.(*ast.FuncDecl); ok && f.Recv == nil && strings.HasPrefix(f.Name.Name, "Test") {
				tests[filepath.Dir(path)] = append(tests[filepath.Dir(path)], f.Name.Name)
			}
		}
		return nil
	}))
	return tests
}

// editLine changes the one line of a file that contains part.
func editLine(t *testing.T, path, part string, edit func(line string) string) {
	t.Helper()
	text := read(t, path)
	if n := strings.Count(text, part); n != 1 {
		t.Fatalf("%s has %q %d times, want once", path, part, n)
	}
	lines := strings.Split(text, "\n")
	i := slices.IndexFunc(lines, func(line string) bool { return strings.Contains(line, part) })
	lines[i] = edit(lines[i])
	write(t, path, strings.Join(lines, "\n"))
}

func read(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	expect.NoError(t, err)
	return string(content)
}

func write(t *testing.T, path, content string) {
	t.Helper()
	expect.NoError(t, os.WriteFile(path, []byte(content), 0o644))
}

// goCommand returns the standard output of the go command.
func goCommand(t *testing.T, dir string, args ...string) string {
	t.Helper()
	var complaints strings.Builder
	cmd := exec.CommandContext(t.Context(), "go", args...)
	cmd.Dir, cmd.Stderr = dir, &complaints
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("go %s: %v\n%s", strings.Join(args, " "), err, &complaints)
	}
	return strings.TrimSpace(string(out))
}
