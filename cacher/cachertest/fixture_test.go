package cachertest_test

import (
	"context"
	"flag"
	"fmt"
	"net/http"
	"os"
	"runtime"
	"strings"
	"sync"
	"testing"

	"go.uber.org/goleak"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/registry/generic"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/cacher/cachertest"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestStoreIsReadyWhenOpened(t *testing.T) {
	t.Parallel()
	f, first := start(t)
	expect.NoError(t, first.ReadinessCheck())
	create(t, first, "a")
	first.Destroy()

	second := mustOpen(t, f, podsName)
	expect.NoError(t, second.ReadinessCheck())
	expect.Equal(t, "cached pods", statusOf(f, second).Objects, 1)
	f.Rebuild(t)
	expect.Equal(t, "open stores", len(f.Cacher().Status().Resources), 1)
}

func TestFixturesShareNoDataAndNoLag(t *testing.T) {
	t.Parallel()
	first, held := start(t)
	second, pods := start(t)
	first.Lag(t)
	create(t, held, "a")
	create(t, pods, "a")
	second.Sync(t)
	expect.Equal(t, "cached pods of each", []int{cached(t, held), cached(t, pods)}, []int{0, 1})
}

func TestOptionsApply(t *testing.T) {
	t.Parallel()
	f := cachertest.New(t, codec, cacher.WithMemoryBudget(1<<20))
	expect.Equal(t, "the budget", f.Cacher().Status().Memory.Budget, 1<<20)

	edited := optionsOf(t, f, podsName)
	edited.StorageConfig.Prefix, edited.ResourcePrefix = "elsewhere/", "/minions"
	pods := mustOpen(t, edited, podsName)
	stream := pods.MustWatch(t, after(create(t, pods, "a")))
	f.Rebuild(t)
	stream.ExpectError(t, http.StatusGone)
	expect.Equal(t, "pods under the usual prefix", cached(t, mustOpen(t, f, podsName)), 0)
}

func TestNothingIsLeftOrLoggedElsewhere(t *testing.T) {
	temp, running, logged := t.TempDir(), goleak.IgnoreCurrent(), len(testenv.Logged())
	t.Setenv("TMPDIR", temp)
	t.Setenv("GOTMPDIR", temp)
	var log *recorder
	outer := t
	t.Run("a careless test", func(t *testing.T) {
		log = &recorder{TB: t}
		f := cachertest.New(log, codec)
		pods, err := newPodREST(f)
		expect.NoError(t, err)
		_, err = pods.Watch(context.Background(), &internalversion.ListOptions{})
		expect.NoError(t, err)
		others := mustOpen(t, f, otherName)
		f.Compact(t)
		expect.Equal(t, "the log before any fault", log.String(), "")
		f.Rebuild(t)
		f.Lag(outer) // It outlasts the fixture.
		create(t, others, "held")
	})
	expect.NoError(t, testenv.FindLeaks(running))
	files, err := os.ReadDir(temp)
	expect.NoError(t, err)
	expect.Equal(t, "files", len(files), 0)
	for _, line := range testenv.Logged()[logged:] {
		// gRPC's logger belongs to the process, and etcd's server tells it of a client that closed with a stream open.
		if !strings.Contains(line, "failed to write status: connection error") {
			t.Errorf("klog got %s", line)
		}
	}
	expect.Contains(t, "the test's log", log.String(), "rebuilding the cache")
}

func TestNoFlagIsRegistered(t *testing.T) {
	flag.VisitAll(func(f *flag.Flag) {
		if !strings.HasPrefix(f.Name, "test.") {
			t.Errorf("the flag -%s is registered", f.Name)
		}
	})
}

func TestMisuseIsNamed(t *testing.T) {
	t.Parallel()
	for cause, misuse := range map[string]func(testing.TB){
		"the codec is nil":                  func(t testing.TB) { cachertest.New(t, nil) },
		"WithMaxWatchers must be at least":  func(t testing.TB) { cachertest.New(t, codec, cacher.WithMaxWatchers(0)) },
		"cacher.WithBackend cannot be used": func(t testing.TB) { cachertest.New(t, codec, cacher.WithBackend(generic.UndecoratedStorage)) },
		"Lag: no store is open":             func(t testing.TB) { cachertest.New(t, codec).Lag(t) },
		`Rebuild: "pod" has no store: those open are [pods]`: func(t testing.TB) {
			f, _ := start(t)
			f.Rebuild(t, schema.GroupResource{Resource: "pod"})
		},
		"Lag: pods is lagging":     func(t testing.TB) { lagging(t).Lag(t) },
		"Sync: pods is lagging":    func(t testing.TB) { lagging(t).Sync(t) },
		"Compact: pods is lagging": func(t testing.TB) { lagging(t).Compact(t) },
		"pods was opened through Cacher.Wrap": func(t testing.TB) {
			f := cachertest.New(t, codec)
			mustOpen(t, f.Cacher().Wrap(optionsOf(t, f, podsName)), podsName)
			f.Sync(t)
		},
		"name another etcd": func(t testing.TB) {
			options := optionsOf(t, cachertest.New(t, codec), podsName)
			options.StorageConfig.Transport = optionsOf(t, cachertest.New(t, codec), podsName).StorageConfig.Transport
			mustOpen(t, options, podsName)
		},
	} {
		t.Run(cause, func(t *testing.T) { expect.Contains(t, "the failure", failureOf(t, misuse), cause) })
	}
}

func TestUseAfterTheTestIsNamed(t *testing.T) {
	t.Parallel()
	var f *cachertest.Fixture
	t.Run("owner", func(t *testing.T) { f, _ = start(t) })
	const cause = "the test that called cachertest.New has ended"
	expect.Contains(t, "the failure of a control", failureOf(t, func(t testing.TB) { f.Sync(t) }), cause)
	expect.Contains(t, "the failure of a registry", failureOf(t, func(t testing.TB) { mustOpen(t, f, podsName) }), cause)
}

func lagging(t testing.TB) *cachertest.Fixture {
	f, _ := start(t)
	f.Lag(t)
	return f
}

// failureOf returns what a test logs up to its fatal failure, or nothing if it has none.
func failureOf(t *testing.T, test func(testing.TB)) string {
	r, passed := &recorder{TB: t}, false
	var running sync.WaitGroup
	running.Go(func() {
		test(r)
		passed = true
	})
	if running.Wait(); passed {
		return ""
	}
	return r.String()
}

// recorder keeps a test's log, and its fatal failures, from the test.
type recorder struct {
	testing.TB
	mu    sync.Mutex // guards lines
	lines []string
}

func (r *recorder) Log(args ...any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lines = append(r.lines, fmt.Sprint(args...))
}

func (r *recorder) Fatal(args ...any) {
	r.Log(args...)
	runtime.Goexit()
}

func (r *recorder) Fatalf(format string, args ...any) { r.Fatal(fmt.Sprintf(format, args...)) }

func (r *recorder) String() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return strings.Join(r.lines, "\n")
}
