package stream_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/authorization/authorizerfactory"
	"k8s.io/apiserver/pkg/registry/rest"

	"github.com/crowsnest/crowsnest/cacher/stream"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/testenv"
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
