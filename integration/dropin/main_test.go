package dropin

import (
	"fmt"
	"os"
	"regexp"
	"runtime/pprof"
	"slices"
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

// awaitStacks waits until so many of the library's goroutines are in each function, and returns all
// that it had at that moment. It is for a delegated test.
func awaitStacks(t *testing.T, want map[string]int) (stacks []string) {
	t.Helper()
	testenv.Eventually(t, func() error {
		stacks = libraryGoroutines()
		for function, n := range want {
			if got := len(slices.DeleteFunc(slices.Clone(stacks), func(s string) bool { return !strings.Contains(s, function) })); got != n {
				return fmt.Errorf("%d goroutines are in %s, want %d", got, function, n)
			}
		}
		return nil
	})
	return stacks
}

// restingStreams is how many watch streams a server with one resource keeps on etcd: the cache's and the compactor's.
const restingStreams = 2

// restingGoroutines counts the library's goroutines in such a server. It waits for those that may start after readiness.
func restingGoroutines(t *testing.T) int {
	t.Helper()
	return len(awaitStacks(t, map[string]int{
		"(*Watch).stream(": restingStreams, "(*settingsConn).Read(": 2, "pollStatus(": 1, "(*Scheduler).audit(": 1, "(*Cache).maintain(": 1,
	}))
}

// delegated makes the test parallel, and is otherwise testenv.Delegated. Metrics, goroutines and what is
// known of etcd's features are global, so a stock server in another test could do what is expected of Crowsnest.
func delegated(t *testing.T) bool {
	t.Helper()
	t.Parallel()
	return testenv.Delegated(t)
}
