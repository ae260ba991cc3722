//go:build e2e

package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"
)

// TestPrintedCommands pastes into a shell what "make run" prints, then presses Ctrl-C with the watches open.
func TestPrintedCommands(t *testing.T) {
	server := spawn(t, exec.Command(buildExample(t), "--secure-port=0", "--data-dir="+filepath.Join(t.TempDir(), "it's quoted")))
	paste := func(pattern string) *process {
		pattern = `^  ` + pattern + `.*$`
		server.expect(t, pattern)
		cmd := exec.Command("sh", "-c", "exec "+regexp.MustCompile(`(?m)`+pattern).FindString(server.String()))
		cmd.Env = append(os.Environ(), "HOME="+t.TempDir())
		return spawn(t, cmd)
	}

	watches := []*process{paste(`curl .*sendInitialEvents`), paste(`kubectl .* get --raw`)}
	for _, watch := range watches {
		watch.expect(t, `"ADDED".*"albatross"`, `"ADDED".*"petrel"`, `"ADDED".*"tern"`, `"BOOKMARK".*initial-events-end`)
	}
	paste(`kubectl .* annotate`).succeeds(t)
	for _, watch := range watches {
		watch.expect(t, `"BOOKMARK"`, `"MODIFIED".*"tern".*"seen"`)
	}
	paste(`kubectl .* get ships`).expect(t, `^NAME +HARBOR`, `^albatross +bergen +12 `)

	server.stop(t, os.Interrupt)
	for _, watch := range watches {
		watch.succeeds(t)
	}
}
