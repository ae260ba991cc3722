package conformance

import (
	"go/ast"
	"go/parser"
	"go/token"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/crowsnest/crowsnest/internal/expect"
)

// TestUpstreamSuiteIsComplete reads upstream's source, so that moving to a release with new
// tests fails here until they are run or listed in leftOut.
func TestUpstreamSuiteIsComplete(t *testing.T) {
	t.Parallel()
	const maxLeftOut = 3
	root := goList(t, "-f={{.Dir}}", "k8s.io/apiserver/pkg/storage")[0]
	exported := declaredTests(t, root+"/testing/*.go", root+"/testing/correctness/*.go")
	runByStock := map[string]sets.Set[string]{
		"etcd3":  mentionedNames(t, root+"/etcd3/*_test.go").Intersection(exported),
		"cacher": mentionedNames(t, root+"/cacher/*_test.go", root+"/cacher/*/*_test.go").Intersection(exported),
	}

	accounted, omitted := sets.New[string](), 0
	for _, l := range layers {
		ours := sets.New[string]()
		for _, u := range upstreamTests() {
			if u.runsOn(l) {
				ours.Insert(u.name)
			}
		}
		stock, listed := runByStock[l.name], sets.KeySet(leftOut[l.name])
		t.Logf("%s runs %d of upstream's %d tests; stock's runs %d", l.name, ours.Len(), exported.Len(), stock.Len())
		if stock.Len() == 0 {
			t.Errorf("found no test that stock's %s runs", l.name)
		}
		expect.Equal(t, "tests that stock's "+l.name+" runs and ours does not", sets.List(stock.Difference(ours)), sets.List(listed))
		accounted, omitted = accounted.Union(ours).Union(listed), omitted+listed.Len()
	}
	expect.Equal(t, "tests that are run or listed", sets.List(accounted), sets.List(exported))
	if omitted > maxLeftOut {
		t.Errorf("%d tests are left out, and at most %d may be", omitted, maxLeftOut)
	}
	if unused := exported.Difference(mentionedNames(t, "upstream_test.go")); unused.Len() > 0 {
		t.Errorf("named in the table but never called: %v", sets.List(unused))
	}
}

func goList(t *testing.T, args ...string) []string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), "go", append([]string{"list"}, args...)...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v: %v\n%s", cmd, err, &stderr)
	}
	return strings.Split(strings.TrimSpace(string(out)), "\n")
}

func declaredTests(t *testing.T, patterns ...string) sets.Set[string] {
	names := sets.New[string]()
	inspect(t, patterns, func(node ast.Node) {
		f, ok := node.(*ast.FuncDecl)
		if ok && f.Recv == nil && strings.HasPrefix(f.Name.Name, "Run") && !strings.HasPrefix(f.Name.Name, "RunBenchmark") {
			names.Insert(f.Name.Name)
		}
	})
	return names
}

func mentionedNames(t *testing.T, patterns ...string) sets.Set[string] {
	names := sets.New[string]()
	inspect(t, patterns, func(node ast.Node) {
		if selector, ok := node.(*ast.SelectorExpr); ok {
			names.Insert(selector.Sel.Name)
		}
	})
	return names
}

func inspect(t *testing.T, patterns []string, visit func(ast.Node)) {
	t.Helper()
	for _, pattern := range patterns {
		paths, err := filepath.Glob(pattern)
		if len(paths) == 0 {
			t.Fatalf("no file matches %s: %v", pattern, err)
		}
		for _, path := range paths {
			file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
			expect.NoError(t, err)
			for node := range ast.Preorder(file) {
				visit(node)
			}
		}
	}
}
