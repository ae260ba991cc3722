// Package localkube runs a crowsnest-apiserver binary on loopback, for tests, the benchmark and "make kube-run".
package localkube

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"k8s.io/client-go/rest"
)

// Config says which server to start.
type Config struct {
	Binary string
	// Etcd is a client URL.
	Etcd      string
	Crowsnest bool
	// Identity says where it listens. The caller keeps others off that address; see package ports.
	Identity *Identity
	// Dir is a folder to make for the credentials, which is removed with the server. If it is empty, a temporary one is used.
	Dir string
	// Users are known to the server beside its administrator, each with its groups. See Identity.TokenOf.
	Users map[string][]string
	// Flags are added to those that a server on loopback needs.
	Flags []string
	// Env is added to this process's environment.
	Env []string
	// Log receives the server's output.
	Log io.Writer
}

// A Server is a running process. On Linux it does not outlive its parent.
type Server struct {
	Identity
	// Client trusts the server, and sends the token.
	Client *http.Client
	PID    int

	process *os.Process
	dir     string
	exited  chan struct{}
	exitErr error // set before exited is closed
}

// Start returns once the server is ready. The caller must call Stop or Kill.
func Start(ctx context.Context, config Config) (*Server, error) {
	s, err := Launch(config)
	if err != nil {
		return nil, err
	}
	if err := s.AwaitReady(ctx); err != nil {
		s.Kill()
		return nil, err
	}
	return s, nil
}

// Launch is like Start, but returns before the server listens.
func Launch(config Config) (_ *Server, err error) {
	s := &Server{Identity: *config.Identity, exited: make(chan struct{})}
	if s.Client, err = rest.HTTPClientFor(s.RESTConfig()); err != nil {
		return nil, err
	}
	if s.dir = config.Dir; s.dir == "" {
		s.dir, err = os.MkdirTemp("", "crowsnest-apiserver-")
	} else {
		err = os.MkdirAll(s.dir, 0o700)
	}
	if err != nil {
		return nil, err
	}
	if err := s.spawn(config); err != nil {
		return nil, errors.Join(err, os.RemoveAll(s.dir))
	}
	return s, nil
}

func (s *Server) spawn(config Config) error {
	address, err := url.Parse(s.URL)
	if err != nil {
		return err
	}
	certificate, key, tokens := filepath.Join(s.dir, "tls.crt"), filepath.Join(s.dir, "tls.key"), filepath.Join(s.dir, "tokens.csv")
	users := []byte(s.Token + ",admin,1,system:masters\n")
	for name, groups := range config.Users {
		users = fmt.Appendf(users, "%s,%s,%[2]s,%q\n", s.TokenOf(name), name, strings.Join(groups, ","))
	}
	for path, content := range map[string][]byte{certificate: s.Certificate, key: s.Key, tokens: users} {
		if err := os.WriteFile(path, content, 0o600); err != nil {
			return err
		}
	}
	cmd := exec.Command(config.Binary, slices.Concat([]string{
		"--crowsnest=" + strconv.FormatBool(config.Crowsnest), "--etcd-servers=" + config.Etcd,
		"--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--secure-port=" + address.Port(),
		"--endpoint-reconciler-type=none", // Endpoints may not hold a loopback address.
		"--service-cluster-ip-range=10.0.0.0/24",
		"--shutdown-watch-termination-grace-period=2s", // Otherwise an open watch holds up Stop for a minute.
		"--tls-cert-file=" + certificate, "--tls-private-key-file=" + key,
		"--token-auth-file=" + tokens,
		"--service-account-issuer=https://127.0.0.1", "--service-account-key-file=" + key, "--service-account-signing-key-file=" + key,
	}, config.Flags)...)
	// The flag adds to its earlier values.
	if !slices.ContainsFunc(config.Flags, func(flag string) bool { return strings.HasPrefix(flag, "--authorization-mode") }) {
		cmd.Args = append(cmd.Args, "--authorization-mode=RBAC")
	}
	cmd.Env = append(os.Environ(), config.Env...)
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = config.Log, config.Log, childAttributes()
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("%w; make crowsnest-apiserver builds it", err)
	}
	s.process, s.PID = cmd.Process, cmd.Process.Pid
	go func() {
		s.exitErr = cmd.Wait()
		close(s.exited)
	}()
	return nil
}

// Exited is closed once the process has ended.
func (s *Server) Exited() <-chan struct{} { return s.exited }

// Stop shuts the server down in good order, and fails unless it exits with status 0.
func (s *Server) Stop() error {
	s.end(syscall.SIGTERM)
	return s.exitErr
}

// Kill ends the server at once. It may follow Stop.
func (s *Server) Kill() { s.end(syscall.SIGKILL) }

func (s *Server) end(signal os.Signal) {
	s.Client.CloseIdleConnections()
	_ = s.process.Signal(signal) // fails only if the process has exited
	overdue := time.AfterFunc(2*time.Minute, func() { _ = s.process.Kill() })
	defer overdue.Stop()
	<-s.exited
	_ = os.RemoveAll(s.dir)
}
