package cases

import (
	"errors"
	"sync/atomic"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"

	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/testenv"
	"github.com/crowsnest/crowsnest/internal/testenv/crowsnest"
)

// hookedCodec calls a function before each decode, and fails if that does.
type hookedCodec struct {
	runtime.Codec
	before func() error
}

func (c hookedCodec) Decode(data []byte, defaults *schema.GroupVersionKind, into runtime.Object) (runtime.Object, *schema.GroupVersionKind, error) {
	if err := c.before(); err != nil {
		return nil, nil, err
	}
	return c.Codec.Decode(data, defaults, into)
}

// https://github.com/kubernetes/kubernetes/issues/130898
func TestOneFailedCallEndsEveryWatch(t *testing.T) {
	hooks := map[string]func(*scene, func() error){
		"KMS":     func(s *scene, call func() error) { s.transform().BeforeRead(func(string) error { return call() }) },
		"webhook": func(s *scene, call func() error) { s.pods.Config.Codec = hookedCodec{s.pods.Config.Codec, call} },
	}
	layers := map[string]func(*scene) *testenv.Store{
		"cached":   func(s *scene) *testenv.Store { return s.open(patient).Store },
		"uncached": func(s *scene) *testenv.Store { return crowsnest.OpenUncached(s.t, s.pods, nil) },
	}
	for dependency, hook := range hooks {
		for layer, open := range layers {
			t.Run(dependency+"/"+layer, func(t *testing.T) {
				s := newScene(t)
				writer := s.direct()
				var failNext atomic.Bool
				hook(s, func() error {
					if failNext.Swap(false) {
						return errors.New("connection reset by peer")
					}
					return nil
				})
				store, start := open(s), testenv.From(s.etcd.Revision())
				stream := store.MustWatch(t, start)

				var all []testenv.Event
				// The changes after the unlucky one are readable at once, and must wait for it.
				expectInOrder := func(write func() []testenv.Event) {
					failNext.Store(true)
					events := write()
					for _, e := range events {
						stream.Expect(t, e.Type, e.Pod)
					}
					expect.Equal(t, "a failure is still to come", failNext.Load(), false)
					all = append(all, events...)
				}
				event := func(kind watch.EventType, pod *example.Pod) testenv.Event { return testenv.Event{Type: kind, Pod: pod} }
				expectInOrder(func() []testenv.Event {
					return []testenv.Event{event(watch.Added, writer.MustCreate(t, testenv.Pod("ns/a")))}
				})
				expectInOrder(func() []testenv.Event {
					return []testenv.Event{
						event(watch.Added, writer.MustCreate(t, testenv.Pod("ns/b"))),
						event(watch.Modified, writer.MustUpdate(t, "ns/a", testenv.Touch)),
						event(watch.Modified, writer.MustUpdate(t, "ns/b", testenv.Touch)),
						event(watch.Deleted, writer.MustDelete(t, "ns/b")),
					}
				})

				resumed := store.MustWatch(t, start)
				for _, e := range all {
					resumed.Expect(t, e.Type, e.Pod)
				}
				s.etcd.ExpectCurrent(t, store)
			})
		}
	}
}
