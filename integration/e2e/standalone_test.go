//go:build e2e

package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/crowsnest/crowsnest/integration/testenv/program"
)

// TestPrintedCommands pastes into a shell what "make run" prints, then presses Ctrl-C with the watches open.
func TestPrintedCommands(t *testing.T) {
	server := program.Spawn(t, exec.Command(build(t, "crowsnest-example"), "--secure-port=0", "--data-dir="+filepath.Join(t.TempDir(), "it's quoted")))

	watches := []*program.Process{server.Paste(t, `curl .*sendInitialEvents`), server.Paste(t, `kubectl .* get --raw`)}
	for _, watch := range watches {
		watch.Expect(t, `"ADDED".*"albatross"`, `"ADDED".*"petrel"`, `"ADDED".*"tern"`, `"BOOKMARK".*initial-events-end`)
	}
	server.Paste(t, `kubectl .* annotate`).Succeeds(t)
	for _, watch := range watches {
		watch.Expect(t, `"BOOKMARK"`, `"MODIFIED".*"tern".*"seen"`)
	}
	server.Paste(t, `kubectl .* get ships`).Expect(t, `^NAME +HARBOR`, `^albatross +bergen +12 `)

	server.Stop(t, os.Interrupt)
	for _, watch := range watches {
		watch.Succeeds(t)
	}
}
