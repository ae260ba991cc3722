//go:build kube

package upstream

import (
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestMain(m *testing.M) {
	testenv.SetParallelism(3)
	testenv.Main(m)
}

const ourModule = "github.com/crowsnest/crowsnest"

// scratch is a copy of an upstream module. Its directory is the same each time, so that Go's build cache applies.
type scratch struct {
	t         *testing.T
	root, dir string
}

// repository returns the root of this checkout.
func repository(t *testing.T) string {
	root, err := filepath.Abs("../..")
	expect.NoError(t, err)
	return root
}

// copyModule copies a module at the version that the module in the directory user requires.
func copyModule(t *testing.T, module, user string) scratch {
	goCommand(t, user, "mod", "download", module)
	s := scratch{t: t, root: repository(t)}
	s.dir = filepath.Join(s.root, "bin", path.Base(module))
	expect.NoError(t, os.RemoveAll(s.dir))
	expect.NoError(t, os.CopyFS(s.dir, os.DirFS(goCommand(t, user, "list", "-m", "-f", "{{.Dir}}", module))))
	// A module's zip has only the stubs of these.
	for _, name := range []string{"vendor", "go.work"} {
		expect.NoError(t, os.RemoveAll(s.path(name)))
	}
	return s
}

func (s scratch) path(name string) string { return filepath.Join(s.dir, name) }

// requireCrowsnest also raises the dependencies to this checkout's versions.
func (s scratch) requireCrowsnest(user string) {
	goCommand(s.t, s.dir, "mod", "edit", "-require="+ourModule+"@v0.0.0", "-replace="+ourModule+"="+s.root)
	write(s.t, s.path("go.sum"), read(s.t, s.path("go.sum"))+read(s.t, filepath.Join(user, "go.sum")))
}

// insertBefore puts a statement in front of the one line of a file that contains part.
func (s scratch) insertBefore(file, part, statement string) {
	editLine(s.t, s.path(file), part, func(line string) string { return statement + "\n" + line })
}

// upstreamTest is one test function of upstream's.
type upstreamTest struct {
	name string
	// source is the text of the file that declares it.
	source      string
	dir, binary string
}

// compile builds a package's tests, and returns those in its source. It disregards build
// constraints, so a test that does not get compiled is a failure.
func (s scratch) compile(pkg string) (tests []upstreamTest) {
	// A test looks for the name that "go test" gives its binary, as a field manager.
	binary := filepath.Join(s.t.TempDir(), path.Base(pkg)+".test")
	goCommand(s.t, s.dir, "test", "-c", "-mod=mod", "-vet=off", "-ldflags=-s -w", "-o", binary, "./"+pkg)
	files, err := filepath.Glob(s.path(pkg + "/*_test.go"))
	expect.NoError(s.t, err)
	for _, name := range files {
		source := read(s.t, name)
		file, err := parser.ParseFile(token.NewFileSet(), name, source, parser.SkipObjectResolution)
		expect.NoError(s.t, err)
		for _, declaration := range file.Decls {
			if f, ok := declaration.(*ast.FuncDecl); ok && f.Recv == nil && strings.HasPrefix(f.Name.Name, "Test") && f.Name.Name != "TestMain" {
				tests = append(tests, upstreamTest{name: f.Name.Name, source: source, dir: s.path(pkg), binary: binary})
			}
		}
	}
	return tests
}

// run gives the test a process, since upstream's change feature gates and so cannot run side by side in one.
func (u upstreamTest) run(t *testing.T, env ...string) (output string, passed bool) {
	cmd := exec.CommandContext(t.Context(), u.binary, "-test.v", "-test.timeout=10m", "-test.run=^"+u.name+"$")
	cmd.Dir, cmd.Env = u.dir, append(os.Environ(), env...)
	combined, err := cmd.CombinedOutput()
	output = string(combined)
	return output, err == nil && strings.Contains(output, "--- PASS: "+u.name+" (")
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
