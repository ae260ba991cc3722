package stream_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizerfactory"
	"k8s.io/apiserver/pkg/registry/rest"

	"github.com/crowsnest/crowsnest/cacher/stream"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func (s *server) awaitReturn(t *testing.T) {
	t.Helper()
	select {
	case <-s.returned:
	case <-time.After(testenv.Timeout):
		t.Fatal("the handler has not returned")
	}
}

func (c *client) expectCleanEnd(t *testing.T) {
	t.Helper()
	_, err := io.Copy(io.Discard, c.lines)
	expect.NoError(t, err)
}

func TestHeartbeats(t *testing.T) {
	c := newFixture(t).serve(t, stream.Config{Heartbeat: 5 * time.Millisecond}).open(t, "", podsPath)
	c.expect(t, "0 SYNCED")
	for beats := 0; beats < 3; {
		if c.line(t) == ": heartbeat" {
			beats++
		}
	}
}

func TestADisconnectFreesEverything(t *testing.T) {
	f := newFixture(t)
	s := f.serve(t, stream.Config{MaxStreams: 1})
	c := s.open(t, "", podsPath, buoysPath)
	f.awaitWatchers(t, 2)
	s.expectRefusal(t, query(podsPath), "", http.StatusTooManyRequests, "limit of 1 streams")
	s.awaitReturn(t)

	expect.NoError(t, c.Close())
	s.awaitReturn(t)
	f.awaitWatchers(t, 0)
	s.open(t, "", podsPath).expect(t, "0 SYNCED")
}

func TestNoUserTakesAllStreams(t *testing.T) {
	s := newFixture(t).serve(t, stream.Config{MaxStreams: 4})
	for range 3 {
		s.open(t, "", podsPath)
	}
	s.expectRefusal(t, query(podsPath), "", http.StatusTooManyRequests, `limit of 4 streams, of which user "sailor" holds 3`)
	expect.Equal(t, "the log names the client", len(testenv.Logged("Refused a request", `"user"="sailor"`, "limit of 4 streams")) > 0, true)
	s.user.Store(&user.DefaultInfo{Name: "pilot"})
	s.open(t, "", podsPath).expect(t, "0 SYNCED")
	s.user.Store(&user.DefaultInfo{Name: "cook"})
	s.expectRefusal(t, query(podsPath), "", http.StatusTooManyRequests, "limit of 4 streams")
	for _, exempt := range []*user.DefaultInfo{{Name: "captain", Groups: []string{user.SystemPrivilegedGroup}}, {Name: user.APIServerUser}} {
		s.user.Store(exempt)
		s.open(t, "", podsPath).expect(t, "0 SYNCED")
	}
}

// failingREST fails every watch as a broken webhook would, and counts its lists.
type failingREST struct {
	podREST
	lists *atomic.Int64
}

func (failingREST) Watch(context.Context, *internalversion.ListOptions) (watch.Interface, error) {
	return nil, apierrors.NewInternalError(testenv.ErrWebhookDown)
}

func (r failingREST) List(ctx context.Context, options *internalversion.ListOptions) (runtime.Object, error) {
	r.lists.Add(1)
	return r.podREST.List(ctx, options)
}

func TestAnInternalErrorIsNotTakenForALackOfWatchList(t *testing.T) {
	failing := failingREST{newREST(newFixture(t).pods), new(atomic.Int64)}
	s := serve(t, authorizerfactory.NewAlwaysAllowAuthorizer(), stream.Config{}, groupOf(map[string]rest.Storage{"pods": failing}), true)
	s.open(t, "", podsPath).expect(t, "0 ERROR", "0 ERROR")
	expect.Equal(t, "lists", failing.lists.Load(), 0)
}

func TestStreamsEndCleanly(t *testing.T) {
	f := newFixture(t)
	f.serve(t, stream.Config{MaxDuration: 50 * time.Millisecond}).open(t, "", podsPath).expectCleanEnd(t)

	s := f.serve(t, stream.Config{})
	c := s.open(t, "", podsPath)
	c.expect(t, "0 SYNCED")
	s.handler.Close()
	c.expectCleanEnd(t)
	s.open(t, "", podsPath).expectCleanEnd(t)
	f.awaitWatchers(t, 0)
}

type panickingREST struct{ podREST }

func (panickingREST) Watch(context.Context, *internalversion.ListOptions) (watch.Interface, error) {
	panic("the mast broke")
}

func TestAPanicInARegistryEndsOnlyItsStream(t *testing.T) {
	f := newFixture(t)
	group := groupOf(map[string]rest.Storage{"pods": newREST(f.pods), "buoys": panickingREST{newREST(f.buoys)}})
	s := serve(t, authorizerfactory.NewAlwaysAllowAuthorizer(), stream.Config{}, group, true)
	other := s.open(t, "", podsPath)
	other.expect(t, "0 SYNCED")

	s.open(t, "", podsPath, buoysPath).expectCleanEnd(t)
	if len(testenv.Logged("A registry panicked", buoysPath, "the mast broke")) == 0 {
		t.Error("the panic was not logged with its resource")
	}
	f.awaitWatchers(t, 1)
	f.pods.MustCreate(t, testenv.Pod("ns/a"))
	other.expect(t, "0 ADDED a")
}

func TestAStuckClientIsLetGo(t *testing.T) {
	f := newFixture(t)
	// Sixteen times this is more than the buffers between server and client hold.
	for i := range 4 {
		f.etcd.Seed(f.pods.Resource, testenv.ManyPods(fmt.Sprint("ns", i), 50, 10_000))
	}
	resources := make([]string, 16)
	for i := range resources {
		resources[i] = podsPath
	}
	for _, http2 := range []bool{false, true} {
		allow := authorizerfactory.NewAlwaysAllowAuthorizer()
		t.Run(fmt.Sprintf("at its timeout, HTTP/2=%t", http2), func(t *testing.T) {
			s := serve(t, allow, stream.Config{WriteTimeout: time.Second}, f.group(), http2)
			s.open(t, "", resources...)
			s.awaitReturn(t)
			f.awaitWatchers(t, 0)
		})
		t.Run(fmt.Sprintf("on Close, HTTP/2=%t", http2), func(t *testing.T) {
			s := serve(t, allow, stream.Config{WriteTimeout: time.Hour}, f.group(), http2)
			s.open(t, "", resources...)
			// By the time that another client has read everything, the first has run out of room.
			other := s.open(t, "", resources...)
			for synced := 0; synced < len(resources); {
				if other.next(t).Type == "SYNCED" {
					synced++
				}
			}
			s.handler.Close()
			s.awaitReturn(t)
			s.awaitReturn(t)
			f.awaitWatchers(t, 0)
		})
	}
}
