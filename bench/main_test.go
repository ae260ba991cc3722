package main

import (
	"bytes"
	"log"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/crowsnest/crowsnest/bench/internal/suite"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestMain(m *testing.M) {
	suite.RunIfChild()
	m.Run()
}

const twoKinds = `[
	{"apiVersion":"apps/v1","kind":"Deployment","metadata":{"name":"web"}},
	{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"settings"}}
]`

// runLogged runs the benchmark on twoKinds, from standard input.
func runLogged(t *testing.T, args ...string) (stdout, logged string, err error) {
	var out, logs bytes.Buffer
	log.SetOutput(&logs)
	defer log.SetOutput(os.Stderr)
	err = run(append(args, "-from", "-", "-kind", "deployments", "-out", t.TempDir()), strings.NewReader(twoKinds), &out)
	return out.String(), logs.String(), err
}

func TestMemoryOfAFewObjectsFromStandardInputNeedsNoServer(t *testing.T) {
	stdout, logged, err := runLogged(t, "-rows", "^heap-", "-objects", "20", "-apiserver", filepath.Join(t.TempDir(), "absent"))
	if err != nil {
		t.Fatalf("%v\n%s", err, logged)
	}
	for _, want := range []string{
		"1 × Deployment in standard input", "With 20 objects like yours (Deployment)", "of heap in the cache at rest", "after a write to each object",
	} {
		expect.Contains(t, "the output", stdout, want)
	}
	expect.Equal(t, "the run points to itself", strings.Contains(logged, "bench-memory"), false)
}

func TestALongRunFirstPointsToTheQuickAnswer(t *testing.T) {
	_, logged, err := runLogged(t, "-apiserver", filepath.Join(t.TempDir(), "absent"))
	expect.Contains(t, "the log", logged, "make bench-memory")
	if err == nil || !strings.Contains(err.Error(), "make crowsnest-apiserver builds it") {
		t.Errorf("got the error %v, want one about the missing server", err)
	}
}

func TestAFailedProcessDoesNotLoseTheOthers(t *testing.T) {
	stdout, logged, err := runLogged(t, "-rows", "^(kube-first|heap-fill)$", "-objects", "20", "-apiserver", "false", "-extended")
	if err == nil || !strings.Contains(err.Error(), "2 of the processes failed") {
		t.Errorf("got the error %v, want one that counts the failures\n%s", err, logged)
	}
	expect.Contains(t, "the output", stdout, "(`kube-first`) | typed | void | void |")
	expect.Contains(t, "the output", stdout, "of heap in the cache at rest")
}
