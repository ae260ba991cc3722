// Package localkube runs a crowsnest-apiserver binary on loopback, for its smoke test and the benchmark.
package localkube

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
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
	// Flags are added to those that a server on loopback needs.
	Flags []string
	// Log receives the server's output.
	Log io.Writer
}

// A Server is a running process. On Linux it does not outlive its parent.
type Server struct {
	// URL is where it listens, and Token that of a member of system:masters.
	URL, Token string
	// Certificate and Key are what it serves with, as PEM.
	Certificate, Key []byte
	// Client trusts the server, and sends the token.
	Client *http.Client
	PID    int

	process *os.Process
	dir     string
	exited  chan struct{}
	exitErr error // set before exited is closed
}

// Start returns once /readyz passes. The caller must call Stop or Kill.
func Start(ctx context.Context, config Config) (_ *Server, err error) {
	port, err := freePort()
	if err != nil {
		return nil, err
	}
	s := &Server{URL: "https://127.0.0.1:" + port, Token: rand.Text(), exited: make(chan struct{})}
	if s.Certificate, s.Key, err = selfSigned(); err != nil {
		return nil, err
	}
	if s.Client, err = rest.HTTPClientFor(s.RESTConfig()); err != nil {
		return nil, err
	}
	if s.dir, err = os.MkdirTemp("", "crowsnest-apiserver-"); err != nil {
		return nil, err
	}
	if err := s.spawn(config, port); err != nil {
		return nil, errors.Join(err, os.RemoveAll(s.dir))
	}
	if _, err := s.Await(ctx, "/readyz"); err != nil {
		s.Kill()
		return nil, err
	}
	return s, nil
}

func (s *Server) spawn(config Config, port string) error {
	certificate, key, tokens := filepath.Join(s.dir, "tls.crt"), filepath.Join(s.dir, "tls.key"), filepath.Join(s.dir, "tokens.csv")
	for path, content := range map[string][]byte{certificate: s.Certificate, key: s.Key, tokens: []byte(s.Token + ",admin,1,system:masters\n")} {
		if err := os.WriteFile(path, content, 0o600); err != nil {
			return err
		}
	}
	cmd := exec.Command(config.Binary, slices.Concat([]string{
		"--crowsnest=" + strconv.FormatBool(config.Crowsnest), "--etcd-servers=" + config.Etcd,
		"--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--secure-port=" + port,
		"--endpoint-reconciler-type=none", // Endpoints may not hold a loopback address.
		"--service-cluster-ip-range=10.0.0.0/24",
		"--tls-cert-file=" + certificate, "--tls-private-key-file=" + key,
		"--token-auth-file=" + tokens, "--authorization-mode=RBAC",
		"--service-account-issuer=https://127.0.0.1", "--service-account-key-file=" + key, "--service-account-signing-key-file=" + key,
	}, config.Flags)...)
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = config.Log, config.Log, dieWithParent()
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

// RESTConfig returns the configuration of a client with every right and no rate limit.
func (s *Server) RESTConfig() *rest.Config {
	return &rest.Config{Host: s.URL, BearerToken: s.Token, QPS: -1, TLSClientConfig: rest.TLSClientConfig{CAData: s.Certificate}}
}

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

// freePort is needed because the server takes --secure-port=0 to mean no port at all.
func freePort() (string, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	return strconv.Itoa(listener.Addr().(*net.TCPAddr).Port), listener.Close()
}
