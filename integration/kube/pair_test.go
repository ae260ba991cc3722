//go:build kube

package kube

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/crowsnest/crowsnest/integration/testenv/program"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// pair is two servers, each on an etcd of its own, that are given the same commands in step. They
// must print the same, apart from what is incidental.
type pair struct {
	stock, crowsnest *server
	namespace        string
}

// incidental is what two runs of one server would not agree on either.
var incidental = []struct {
	pattern     *regexp.Regexp
	replacement string
}{
	{regexp.MustCompile(`[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}`), "UID"},
	{regexp.MustCompile(`\d{4}-\d\d-\d\dT[\d:.]+Z`), "TIME"},
	{regexp.MustCompile(`(resourceVersion"?: ?)"\d+"`), "${1}VERSION"},
	{regexp.MustCompile(`(?m)  (\d+[ms])+( |$)`), "  AGE$2"},
	// The allocator picks at random, above the addresses that it leaves for those who ask for one.
	{regexp.MustCompile(`\b10\.0\.0\.(1[7-9]|[2-9]\d|\d{3})\b`), "ADDRESS"},
	// The widths of columns depend on all of the above.
	{regexp.MustCompile(`(\S)  +`), "$1 "},
}

func essence(output string) string {
	for _, i := range incidental {
		output = i.pattern.ReplaceAllString(output, i.replacement)
	}
	return strings.TrimSpace(output)
}

func (p pair) servers() []*server { return []*server{p.stock, p.crowsnest} }

// in creates a namespace, and returns a pair whose commands run in it.
func (p pair) in(t *testing.T, namespace string) pair {
	t.Helper()
	p.namespace = namespace
	p.run(t, "create", "namespace", namespace)
	return p
}

func (p pair) scoped(args ...string) []string {
	return slices.Concat([]string{"--namespace=" + p.namespace}, args)
}

// same calls f for each server, and returns the essence of the output that they must agree on.
func (p pair) same(t *testing.T, what string, f func(*server) string) string {
	t.Helper()
	want, got := essence(f(p.stock)), essence(f(p.crowsnest))
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("%s (-stock +Crowsnest):\n%.4000s", what, diff)
	}
	return got
}

// run expects kubectl to succeed.
func (p pair) run(t *testing.T, args ...string) string {
	t.Helper()
	return p.same(t, fmt.Sprint("kubectl ", args), func(s *server) string { return s.admin.Run(t, p.scoped(args...)...) })
}

// create gives kubectl a manifest. To validate some kinds, it would have the server build all of OpenAPI v2.
func (p pair) create(t *testing.T, manifest string) {
	t.Helper()
	p.run(t, "create", "--validate=false", "-f", program.WriteFile(t, manifest))
}

// prints expects kubectl to succeed with these words.
func (p pair) prints(t *testing.T, want string, args ...string) {
	t.Helper()
	expect.Equal(t, fmt.Sprint("kubectl ", args), words(p.run(t, args...)), want)
}

// fails expects kubectl to fail with a message that mentions want.
func (p pair) fails(t *testing.T, want string, args ...string) {
	t.Helper()
	what := fmt.Sprint("kubectl ", args)
	expect.Contains(t, what, p.same(t, what, func(s *server) string {
		output, err := s.admin.Try(p.scoped(args...)...)
		if err == nil {
			t.Fatalf("%s succeeded on %s: %s", what, s.storage, output)
		}
		return output
	}), want)
}

// await repeats kubectl until it prints these words.
func (p pair) await(t *testing.T, want string, args ...string) {
	t.Helper()
	for _, s := range p.servers() {
		s.await(t, want, p.scoped(args...)...)
	}
}

func (s *server) await(t *testing.T, want string, args ...string) {
	t.Helper()
	program.Eventually(t, func() error {
		if output, _ := s.admin.Try(args...); words(output) != want {
			return fmt.Errorf("kubectl %v on %s printed %q, want %q", args, s.storage, output, want)
		}
		return nil
	})
}

// watch starts "kubectl get --watch", and waits for a line that matches first. The function that
// it returns waits for one that matches last, and returns all that was printed.
func (p pair) watch(t *testing.T, first string, args ...string) func(last string) string {
	t.Helper()
	watches := map[*server]*program.Process{}
	for _, s := range p.servers() {
		watches[s] = s.admin.Background(t, p.scoped(append([]string{"get", "--watch", "--output-watch-events", "--no-headers"}, args...)...)...)
		watches[s].Expect(t, first)
	}
	return func(last string) string {
		t.Helper()
		return p.same(t, fmt.Sprint("the watch of ", args), func(s *server) string {
			watches[s].Expect(t, last+`.*\n`)
			return watches[s].String()
		})
	}
}

func words(text string) string { return strings.Join(strings.Fields(text), " ") }

// names makes kubectl print only the names of a list's items.
const names = "--output=jsonpath={.items[*].metadata.name}"
