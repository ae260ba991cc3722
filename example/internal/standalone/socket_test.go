package standalone

import (
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestKilledServersLeaveNoSocketFolders(t *testing.T) {
	// Not t.TempDir, whose path is too long for a socket.
	root, err := os.MkdirTemp("", "t")
	expect.NoError(t, err)
	t.Cleanup(func() { expect.NoError(t, os.RemoveAll(root)) })
	temp := filepath.Join(root, "t")
	expect.NoError(t, os.Mkdir(temp, 0o700))
	t.Setenv("TMPDIR", temp)
	entries := func(dir string) int {
		all, err := os.ReadDir(dir)
		expect.NoError(t, err)
		return len(all)
	}

	for name, elsewhere := range map[string]int{"short": 0, strings.Repeat("long", 30): 1, "a b": 1} {
		d, err := OpenDir(filepath.Join(root, name))
		expect.NoError(t, err)
		for range 3 {
			socket, err := d.prepareSocket()
			expect.NoError(t, err)
			listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket.Path})
			expect.NoError(t, err)
			listener.SetUnlinkOnClose(false) // as when the process is killed
			expect.NoError(t, listener.Close())
			info, err := os.Stat(filepath.Dir(socket.Path))
			expect.NoError(t, err)
			expect.Equal(t, "the folder's mode", info.Mode().Perm(), 0o700)
			expect.Equal(t, name+": folders outside the data directory", entries(temp), elsewhere)
		}
		expect.NoError(t, d.removeSocket())
		expect.Equal(t, name+": what is left, with the lock", entries(temp)+entries(d.path), 1)
		expect.NoError(t, d.Close())
	}
}
