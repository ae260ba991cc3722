package dropin

import (
	"fmt"
	"os"
	"regexp"
	"runtime/pprof"
	"strings"
	"testing"
	"time"

	"github.com/crowsnest/crowsnest/integration/testenv"
)

// TestMain looks for leaks among the library's goroutines only: API servers leave some of theirs behind.
func TestMain(m *testing.M) {
	testenv.CaptureLogs()
	// Under the race detector, more would finish no sooner on two cores, and bring each request nearer to its deadline.
	testenv.SetParallelism(4)
	code := m.Run()
	for deadline := time.Now().Add(testenv.Timeout / 4); code == 0; time.Sleep(20 * time.Millisecond) {
		leaked := libraryGoroutines()
		if len(leaked) == 0 {
			break
		}
		if time.Now().After(deadline) {
			fmt.Fprintf(os.Stderr, "leaked goroutines:\n%s\n", strings.Join(leaked, "\n\n"))
			code = 1
		}
	}
	os.Exit(code)
}

var libraryFrame = regexp.MustCompile(`crowsnest/(cacher|watchcache|etcd3|internal)[./]`)

// libraryGoroutines returns the stacks that run in the library or were started by it.
func libraryGoroutines() (stacks []string) {
	var dump strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&dump, 2) // a Builder does not fail
	for stack := range strings.SplitSeq(dump.String(), "\n\n") {
		if libraryFrame.MatchString(stack) {
			stacks = append(stacks, stack)
		}
	}
	return stacks
}

// delegated makes the test parallel, and is otherwise testenv.Delegated. Metrics, goroutines and what is
// known of etcd's features are global, so a stock server in another test could do what is expected of Crowsnest.
func delegated(t *testing.T) bool {
	t.Helper()
	t.Parallel()
	return testenv.Delegated(t)
}
