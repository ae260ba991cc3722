package suite

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/crowsnest/crowsnest/internal/embedetcd"
)

const (
	roleVariable  = "CROWSNEST_BENCH_ROLE"
	etcdRole      = "etcd"
	contenderRole = "contender"
)

// RunIfChild does the work of a process that the driver started, and exits. In any other it returns.
func RunIfChild() {
	var err error
	switch os.Getenv(roleVariable) {
	case etcdRole:
		err = runEtcd(filepath.Join(os.TempDir(), "etcd"))
	case contenderRole:
		err = runContender()
	default:
		return
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// A pipe is one end of the link between driver and child: the child's standard input and output.
type pipe struct {
	io.Reader
	io.WriteCloser
}

// lifeline is a child's standard input. It ends when the driver does, even if that was killed, and
// takes the child with it.
type lifeline struct{}

func (lifeline) Read(p []byte) (int, error) {
	n, err := os.Stdin.Read(p)
	if err != nil {
		os.Exit(1)
	}
	return n, nil
}

// startChild gives the child dir for its temporary files, which the caller removes even if it is killed.
func startChild(ctx context.Context, role, dir string, logs *os.File) (cmd *exec.Cmd, link pipe, err error) {
	self, err := os.Executable()
	if err != nil {
		return nil, link, err
	}
	cmd = exec.CommandContext(ctx, self)
	cmd.Env, cmd.Stderr = append(os.Environ(), roleVariable+"="+role, "TMPDIR="+dir), logs
	if link.WriteCloser, err = cmd.StdinPipe(); err != nil {
		return nil, link, err
	}
	if link.Reader, err = cmd.StdoutPipe(); err != nil {
		return nil, link, err
	}
	return cmd, link, cmd.Start()
}

// startEtcd starts the run's one etcd process, and returns its URL.
func startEtcd(ctx context.Context, logs *os.File) (_ string, stop func(), err error) {
	dir, err := os.MkdirTemp("", "crowsnest-bench-")
	if err != nil {
		return "", nil, err
	}
	cmd, link, err := startChild(ctx, etcdRole, dir, logs)
	if err != nil {
		_ = os.RemoveAll(dir)
		return "", nil, err
	}
	stop = func() {
		_ = link.Close()
		_ = cmd.Wait()
		_ = os.RemoveAll(dir)
	}
	line, err := bufio.NewReader(link).ReadString('\n')
	if err != nil {
		stop()
		return "", nil, err
	}
	return strings.TrimSpace(line), stop, nil
}

func runEtcd(dir string) error {
	config := embedetcd.NewConfig(dir, url.URL{Scheme: "http", Host: "127.0.0.1:0"})
	config.ZapLoggerBuilder, config.LogLevel = nil, "error"
	config.UnsafeNoFsync, config.QuotaBackendBytes, config.MaxTxnOps = true, 8<<30, maxBatch
	config.MaxRequestBytes = 4 << 20                     // An object may be larger as JSON than it was in its cluster.
	config.WatchProgressNotifyInterval = 5 * time.Second // As kubeadm sets it.
	etcd, err := embedetcd.Start(config)
	if err != nil {
		return err
	}
	if err := etcd.WaitReady(context.Background()); err != nil {
		return fmt.Errorf("starting etcd: %w", err)
	}
	fmt.Println("http://" + etcd.Clients[0].Addr().String())
	_, _ = io.Copy(io.Discard, os.Stdin)
	return os.RemoveAll(dir)
}
