package subscriber_test

import (
	"context"
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
)

// serverWithPods returns the storage of a server, and the function that stops it.
func serverWithPods(ids ...string) (*cacher.Cacher, func()) {
	t := &exampleTB{}
	replica := crowsnest.NewReplica(t)
	store := replica.Open(testenv.Pods(testenv.StartEtcd(t).Transport()))
	for _, id := range ids {
		store.MustCreate(t, testenv.Pod(id))
	}
	return replica.Cacher, func() {
		for _, cleanup := range slices.Backward(t.cleanups) {
			cleanup()
		}
	}
}

// exampleTB is as much of a test as package testenv needs, for examples, which have none.
type exampleTB struct {
	testing.TB
	cleanups []func()
}

func (t *exampleTB) Helper()                           {}
func (t *exampleTB) Context() context.Context          { return context.Background() }
func (t *exampleTB) Cleanup(f func())                  { t.cleanups = append(t.cleanups, f) }
func (t *exampleTB) Fatal(args ...any)                 { panic(fmt.Sprint(args...)) }
func (t *exampleTB) Fatalf(format string, args ...any) { panic(fmt.Sprintf(format, args...)) }
func (t *exampleTB) Errorf(format string, args ...any) { panic(fmt.Sprintf(format, args...)) }

func (t *exampleTB) TempDir() string {
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		panic(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}
