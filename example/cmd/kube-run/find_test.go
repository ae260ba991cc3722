package main

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestFindServer(t *testing.T) {
	root, err := filepath.EvalSymlinks(t.TempDir())
	expect.NoError(t, err)
	t.Chdir(root)
	t.Setenv("PATH", filepath.Join(root, "path"))
	install := func(path ...string) string {
		file := filepath.Join(path...)
		expect.NoError(t, os.MkdirAll(filepath.Dir(file), 0o700))
		expect.NoError(t, os.WriteFile(file, nil, 0o700))
		return file
	}
	finds := func(chosen, self, want string) {
		t.Helper()
		got, err := findServer(chosen, self)
		expect.NoError(t, err)
		expect.Equal(t, "the server", got, want)
	}
	self := install(root, "opt", "kube-run")

	// Each place wins over those before it.
	finds("", self, install(root, "path", serverName))
	finds("", self, install("bin", serverName))
	finds("", "", filepath.Join("bin", serverName))
	beside := install(root, "opt", serverName)
	finds("", self, beside)
	link := filepath.Join(root, "path", "kube-run")
	expect.NoError(t, os.Symlink(self, link))
	finds("", link, beside)
	other := install(root, "other")
	finds(other, self, other)

	_, err = findServer(filepath.Join(root, "missing"), self)
	expect.Contains(t, "the error for a wrong --binary", fmt.Sprint(err), "--binary: ")
}

func TestWithoutAServerNothingIsCreated(t *testing.T) {
	t.Chdir(t.TempDir())
	t.Setenv("PATH", t.TempDir())
	err := run(t.Context(), options{dataDir: "data"}, nil, io.Discard)
	expect.Contains(t, "the error", fmt.Sprint(err), "crowsnest-apiserver is not beside this program, in ./bin or on PATH")
	created, err := os.ReadDir(".")
	expect.NoError(t, err)
	expect.Equal(t, "files created", len(created), 0)
}
