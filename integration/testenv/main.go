package testenv

import (
	"flag"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-logr/logr/funcr"
	"go.uber.org/goleak"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/klog/v2"
)

// Timeout is how long a test waits for something that must happen. It is far longer than
// anything takes, so that only a hang reaches it.
const Timeout = time.Minute

// Main is the body of a TestMain: it runs the tests with klog captured for Logged, and fails
// if they leave goroutines behind.
func Main(m *testing.M, allowed ...goleak.Option) {
	CaptureLogs()
	allowed = append(allowed, goleak.IgnoreCurrent())
	code := m.Run()
	if code == 0 {
		if err := FindLeaks(allowed...); err != nil {
			fmt.Fprintln(os.Stderr, err)
			code = 1
		}
	}
	os.Exit(code)
}

// SetParallelism replaces the default of go test's -parallel flag, the number of CPUs, which
// is too low for tests that mostly wait. Call it in TestMain.
func SetParallelism(n int) {
	utilruntime.Must(flag.Set("test.parallel", strconv.Itoa(n)))
}

// FindLeaks is goleak.Find with the patience that a busy machine needs.
func FindLeaks(allowed ...goleak.Option) error {
	deadline := time.Now().Add(Timeout / 4)
	for {
		if err := goleak.Find(allowed...); err == nil || time.Now().After(deadline) {
			return err
		}
	}
}

// Eventually polls check until it returns nil, and fails the test with its last error after Timeout.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	if err := Poll(check); err != nil {
		t.Fatal(err)
	}
}

// Poll is Eventually for code that does not know which subtest it runs in. It returns the error.
func Poll(check func() error) error {
	deadline := time.Now().Add(Timeout)
	for pause := time.Millisecond; ; pause = min(2*pause, 50*time.Millisecond) {
		err := check()
		if err == nil {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("still after %v: %w", Timeout, err)
		}
		time.Sleep(pause)
	}
}

// maxLogLines bounds the captured log; the older half is dropped when it is reached.
const maxLogLines = 100_000

var captured struct {
	sync.Mutex
	lines []string
}

// CaptureLogs diverts klog to the record that Logged searches. Call it before any test starts.
func CaptureLogs() {
	echo := os.Getenv(logsEnv) != ""
	klog.SetLogger(funcr.New(func(prefix, args string) {
		line := strings.TrimSpace(prefix + " " + args)
		if echo {
			fmt.Fprintln(os.Stderr, time.Now().Format(time.StampMilli), line)
		}
		captured.Lock()
		defer captured.Unlock()
		if len(captured.lines) == maxLogLines {
			captured.lines = append([]string(nil), captured.lines[maxLogLines/2:]...)
		}
		captured.lines = append(captured.lines, line)
	}, funcr.Options{}))
}

// Logged returns the lines that this process has logged and that contain every one of parts.
func Logged(parts ...string) []string {
	captured.Lock()
	defer captured.Unlock()
	var found []string
lines:
	for _, line := range captured.lines {
		for _, part := range parts {
			if !strings.Contains(line, part) {
				continue lines
			}
		}
		found = append(found, line)
	}
	return found
}
