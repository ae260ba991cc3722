package testenv

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"

	"github.com/crowsnest/crowsnest/internal/expect"
)

// ErrClosed is what Stream.Next returns once the watch has ended.
var ErrClosed = errors.New("the watch has ended")

// Event is a watch event other than an error, with the object that a client would decode.
type Event struct {
	Type watch.EventType
	Pod  *example.Pod
}

func (e Event) String() string {
	return fmt.Sprintf("%s %s@%s", e.Type, ID(e.Pod), e.Pod.ResourceVersion)
}

// EndsInitialEvents reports whether the event is the bookmark that closes a watch-list's snapshot.
func (e Event) EndsInitialEvents() bool {
	return e.Type == watch.Bookmark && e.Pod.Annotations[metav1.InitialEventsAnnotationKey] == "true"
}

// Apply folds the event into a state, and refuses one that cannot follow that state.
func (s State) Apply(e Event) error {
	if e.Type == watch.Bookmark {
		return nil
	}
	id := ID(e.Pod)
	last, exists := s[id]
	if exists == (e.Type == watch.Added) || Revision(e.Pod) <= last {
		return fmt.Errorf("got %v for an object last seen at revision %d (0 if absent)", e, last)
	}
	if s[id] = Revision(e.Pod); e.Type == watch.Deleted {
		delete(s, id)
	}
	return nil
}

// Stream is an open watch. Nothing reads it but its methods, which wait for at most Timeout.
type Stream struct{ watch.Interface }

// WatchPods is Watch.
func (s *Store) WatchPods(ctx context.Context, q Query) (Stream, error) {
	key, opts, err := s.translate(q)
	if err != nil {
		return Stream{}, err
	}
	w, err := s.Watch(ctx, key, opts)
	return Stream{w}, err
}

// MustWatch is WatchPods that fails the test on an error, and stops the watch when the test ends.
func (s *Store) MustWatch(t testing.TB, q Query) Stream {
	t.Helper()
	stream, err := s.WatchPods(t.Context(), q)
	expect.NoError(t, err)
	t.Cleanup(stream.Stop)
	return stream
}

// AwaitExpired waits until a cache's history no longer reaches back to a revision that changes follow.
// History is trimmed in the background, some time after it has outgrown its limits.
func (s *Store) AwaitExpired(t testing.TB, revision int64) {
	t.Helper()
	Eventually(t, func() error {
		probe := s.MustWatch(t, From(revision))
		defer probe.Stop()
		if _, err := probe.Next(); !apierrors.IsResourceExpired(err) {
			return errors.Join(fmt.Errorf("history still reaches revision %d", revision), err)
		}
		return nil
	})
}

// Next returns the next event. An error event comes back as an API error.
func (s Stream) Next() (Event, error) {
	select {
	case e, open := <-s.ResultChan():
		if !open {
			return Event{}, ErrClosed
		}
		if e.Type == watch.Error {
			return Event{}, apierrors.FromObject(e.Object)
		}
		pod, ok := Unwrap(e.Object).(*example.Pod)
		if !ok {
			return Event{}, fmt.Errorf("a %s event carries a %T", e.Type, e.Object)
		}
		return Event{e.Type, pod}, nil
	case <-time.After(Timeout):
		return Event{}, fmt.Errorf("the watch was silent for %v", Timeout)
	}
}

// Unwrap returns the plain object that an event carries.
func Unwrap(obj runtime.Object) runtime.Object {
	if cacheable, ok := obj.(runtime.CacheableObject); ok {
		return cacheable.GetObject()
	}
	return obj
}

// NextChange is Next, passing over bookmarks.
func (s Stream) NextChange() (Event, error) {
	for {
		if e, err := s.Next(); err != nil || e.Type != watch.Bookmark {
			return e, err
		}
	}
}

// Expect fails the test unless the next change is of a type and carries exactly a Pod.
func (s Stream) Expect(t testing.TB, kind watch.EventType, pod *example.Pod) {
	t.Helper()
	want := Event{kind, pod}
	got, err := s.NextChange()
	if err != nil {
		t.Fatalf("waiting for %v: %v", want, err)
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("got %v, want %v (-want +got):\n%s", got, want, diff)
	}
}

// ExpectError fails the test unless the watch's next change is an error with an HTTP code,
// after which it ends.
func (s Stream) ExpectError(t testing.TB, code int32) metav1.Status {
	t.Helper()
	e, err := s.NextChange()
	if err == nil {
		t.Fatalf("got %v, want an error with code %d", e, code)
	}
	status := ExpectStatus(t, err, code)
	if e, err := s.Next(); !errors.Is(err, ErrClosed) {
		t.Fatalf("the watch went on after its error: %v, %v", e.Type, err)
	}
	return status
}

// Initial reads a watch-list up to the end of its initial events, and returns their state and revision.
func (s Stream) Initial() (State, int64, error) {
	state := State{}
	for {
		e, err := s.Next()
		switch {
		case err != nil:
			return nil, 0, err
		case e.EndsInitialEvents():
			return state, Revision(e.Pod), nil
		case e.Type != watch.Added:
			return nil, 0, fmt.Errorf("got %v among the initial events", e)
		}
		if err := state.Apply(e); err != nil {
			return nil, 0, err
		}
	}
}

// MustInitial is Initial that fails the test on an error.
func (s Stream) MustInitial(t testing.TB) (State, int64) {
	t.Helper()
	state, revision, err := s.Initial()
	expect.NoError(t, err)
	return state, revision
}
