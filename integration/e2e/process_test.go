//go:build e2e

package e2e

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/testenv"
)

// process is a program that runs beside the test.
type process struct {
	cmd    *exec.Cmd
	exited chan struct{}
	err    error // written before exited is closed

	mu     sync.Mutex
	output bytes.Buffer
}

// spawn starts cmd. It is killed when t ends, and its last lines are shown if t failed.
func spawn(t *testing.T, cmd *exec.Cmd) *process {
	t.Helper()
	p := &process{cmd: cmd, exited: make(chan struct{})}
	cmd.Stdout, cmd.Stderr = p, p
	expect.NoError(t, cmd.Start())
	go func() {
		defer close(p.exited)
		p.err = cmd.Wait()
	}()
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		<-p.exited
		if t.Failed() {
			lines := strings.Split(p.String(), "\n")
			t.Logf("%s ended with:\n%s", cmd.Path, strings.Join(lines[max(0, len(lines)-25):], "\n"))
		}
	})
	return p
}

func (p *process) Write(data []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.Write(data)
}

// String returns all that the process has printed.
func (p *process) String() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.String()
}

// until polls condition, and gives up at once if the process exits without meeting it.
func (p *process) until(t *testing.T, condition func() error) {
	t.Helper()
	testenv.Eventually(t, func() error {
		select {
		case <-p.exited:
			if err := condition(); err != nil {
				t.Fatalf("%s exited (%v): %v", p.cmd.Path, p.err, err)
			}
			return nil
		default:
			return condition()
		}
	})
}

// expect waits for lines that match the patterns in this order. Others may come between them.
func (p *process) expect(t *testing.T, patterns ...string) {
	t.Helper()
	lines := regexp.MustCompile(`(?m)` + strings.Join(patterns, `.*\n(?:.*\n)*?.*`))
	p.until(t, func() error {
		if !lines.MatchString(p.String()) {
			return fmt.Errorf("no lines match %q", patterns)
		}
		return nil
	})
}

// succeeds waits for the process to exit with status 0.
func (p *process) succeeds(t *testing.T) {
	t.Helper()
	select {
	case <-p.exited:
	case <-time.After(testenv.Timeout):
		t.Fatalf("%s is still running", p.cmd.Path)
	}
	if p.err != nil {
		t.Fatalf("%s: %v", p.cmd.Path, p.err)
	}
}

// stop sends the signal and expects a clean exit.
func (p *process) stop(t *testing.T, signal os.Signal) {
	t.Helper()
	expect.NoError(t, p.cmd.Process.Signal(signal))
	p.succeeds(t)
}
