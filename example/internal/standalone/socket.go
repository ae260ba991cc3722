package standalone

import (
	"errors"
	"io/fs"
	"net"
	"net/url"
	"os"
	"path/filepath"
)

const (
	// socketDir is the private folder of etcd's socket in the data directory, or a link to it.
	socketDir  = "socket"
	socketFile = "etcd.sock"
)

// prepareSocket returns where etcd is to listen. That is in the data directory if it can be, so
// that a server that is killed leaves nothing elsewhere. Otherwise the next start clears up.
func (d *Dir) prepareSocket() (url.URL, error) {
	if err := d.removeSocket(); err != nil {
		return url.URL{}, err
	}
	dir := d.file(socketDir)
	if err := os.Mkdir(dir, 0o700); err != nil {
		return url.URL{}, err
	}
	if socket := socketIn(dir); canListen(socket) {
		return socket, nil
	}
	temp, err := os.MkdirTemp("", "crowsnest-")
	if err != nil {
		return url.URL{}, err
	}
	if err := errors.Join(os.Remove(dir), os.Symlink(temp, dir)); err != nil {
		return url.URL{}, errors.Join(err, os.Remove(temp))
	}
	return socketIn(temp), nil
}

func socketIn(dir string) url.URL {
	return url.URL{Scheme: "unix", Path: filepath.Join(dir, socketFile)}
}

// canListen is false for a path of more than about 100 bytes, on a file system without sockets,
// and for a path that a URL would have to escape.
func canListen(socket url.URL) bool {
	if socket.EscapedPath() != socket.Path {
		return false
	}
	listener, err := net.Listen("unix", socket.Path)
	return err == nil && listener.Close() == nil
}

// removeSocket removes only what prepareSocket and etcd made, wherever the link may lead.
func (d *Dir) removeSocket() error {
	dir := d.file(socketDir)
	if target, err := os.Readlink(dir); err == nil {
		// The temporary folder may have been cleared, and its name taken by another user.
		if info, err := os.Lstat(target); err == nil && info.IsDir() {
			_ = os.Remove(filepath.Join(target, socketFile))
			_ = os.Remove(target)
		}
		return os.Remove(dir)
	}
	for _, path := range []string{filepath.Join(dir, socketFile), dir} {
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}
