//go:build kube

package kube

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv/program"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// TestKubeRun pastes into a shell what "make kube-run" prints, presses Ctrl-C with the watch open,
// and finds its Pod again after another start. It starts the program from another folder, by a link.
func TestKubeRun(t *testing.T) {
	t.Parallel()
	dir := filepath.Join(t.TempDir(), "it's quoted")
	built, err := filepath.Abs("../../bin/kube-run")
	expect.NoError(t, err)
	link := filepath.Join(t.TempDir(), "kube-run")
	expect.NoError(t, os.Symlink(built, link))
	start := func() *program.Process {
		starting.Lock()
		defer starting.Unlock()
		cmd := exec.Command(link, "--secure-port=0", "--data-dir="+dir, "--", "--crowsnest-memory-budget=48Mi")
		// This is all that a shell tells a program which it found on PATH.
		cmd.Args[0], cmd.Dir = "kube-run", t.TempDir()
		p := program.Spawn(t, cmd)
		p.Expect(t, `^Serving on https://127\.0\.0\.1:`)
		return p
	}

	first := start()
	watch := first.Paste(t, `kubectl .* --watch`)
	// kubectl lists first, and fails if the server stops before its watch is open.
	watch.Until(t, func() error {
		curl := first.Paste(t, `curl`)
		curl.Succeeds(t)
		var status cacher.Status
		expect.NoError(t, json.Unmarshal([]byte(curl.String()), &status))
		if !slices.ContainsFunc(status.Clients, func(c cacher.ClientStatus) bool { return c.User == "admin" && c.Watches > 0 }) {
			return errors.New("kubectl has not opened its watch")
		}
		return nil
	})
	first.Paste(t, `kubectl .* run`).Succeeds(t)
	watch.Expect(t, `^tern +0/1 +Pending`)
	first.Paste(t, `curl`).Expect(t, `"budget": 50331648`, `"resource": "pods"`)
	first.Stop(t, os.Interrupt)
	watch.Succeeds(t)

	second := start()
	second.Paste(t, `kubectl .* --watch`).Expect(t, `^tern +0/1 +Pending`)
	second.Stop(t, os.Interrupt)
}
