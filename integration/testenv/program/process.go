package program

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
)

// Process is a program that runs beside the test.
type Process struct {
	cmd    *exec.Cmd
	exited chan struct{}
	err    error // written before exited is closed

	mu     sync.Mutex
	output bytes.Buffer
}

// Spawn starts cmd. It is killed when t ends, and its last lines are shown if t failed.
func Spawn(t *testing.T, cmd *exec.Cmd) *Process {
	t.Helper()
	p := &Process{cmd: cmd, exited: make(chan struct{})}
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

func (p *Process) Write(data []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.Write(data)
}

// String returns all that the process has printed.
func (p *Process) String() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.String()
}

// Until polls condition, and gives up at once if the process exits without meeting it.
func (p *Process) Until(t *testing.T, condition func() error) {
	t.Helper()
	Eventually(t, func() error {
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

// Expect waits for lines that match the patterns in this order. Others may come between them.
func (p *Process) Expect(t *testing.T, patterns ...string) {
	t.Helper()
	lines := regexp.MustCompile(`(?m)` + strings.Join(patterns, `.*\n(?:.*\n)*?.*`))
	p.Until(t, func() error {
		if !lines.MatchString(p.String()) {
			return fmt.Errorf("no lines match %q", patterns)
		}
		return nil
	})
}

// Paste waits for an indented line that starts with the pattern, and runs it in a shell.
func (p *Process) Paste(t *testing.T, pattern string) *Process {
	t.Helper()
	pattern = `^  ` + pattern + `.*$`
	p.Expect(t, pattern)
	cmd := exec.Command("sh", "-c", "exec "+regexp.MustCompile(`(?m)`+pattern).FindString(p.String()))
	cmd.Env = append(os.Environ(), "HOME="+t.TempDir())
	return Spawn(t, cmd)
}

// Succeeds waits for the process to exit with status 0.
func (p *Process) Succeeds(t *testing.T) {
	t.Helper()
	select {
	case <-p.exited:
	case <-time.After(Timeout):
		t.Fatalf("%s is still running", p.cmd.Path)
	}
	if p.err != nil {
		t.Fatalf("%s: %v", p.cmd.Path, p.err)
	}
}

// Stop sends the signal and expects a clean exit.
func (p *Process) Stop(t *testing.T, signal os.Signal) {
	t.Helper()
	expect.NoError(t, p.cmd.Process.Signal(signal))
	p.Succeeds(t)
}
