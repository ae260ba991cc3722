package cases

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

// dependencies each make a resource call a function before it reads a value, and fail if that does.
var dependencies = map[string]func(*scene, func() error){
	"KMS": func(s *scene, call func() error) { s.transform().BeforeRead(func(string) error { return call() }) },
	"webhook": func(s *scene, call func() error) {
		s.pods.Config.Codec = &testenv.Codec{Codec: s.pods.Config.Codec, Before: call}
	},
}

// failsWhile is a dependency that is away for as long as the flag is set.
func failsWhile(away *atomic.Bool) func() error {
	return func() error {
		if away.Load() {
			return testenv.ErrWebhookDown
		}
		return nil
	}
}

// https://github.com/kubernetes/kubernetes/issues/130898
func TestOneFailedCallEndsEveryWatch(t *testing.T) {
	layers := map[string]func(*scene) *testenv.Store{
		"cached":   func(s *scene) *testenv.Store { return s.open(patient).Store },
		"uncached": func(s *scene) *testenv.Store { return crowsnest.OpenUncached(s.t, s.pods, nil) },
	}
	for dependency, hook := range dependencies {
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

func TestAnOutageOfSecondsReachesNoWatch(t *testing.T) {
	const outage = 8 * time.Second
	for dependency, hook := range dependencies {
		t.Run(dependency, func(t *testing.T) {
			s := newScene(t)
			writer := s.direct()
			writer.MustCreate(t, testenv.Pod("ns/a", "app=web"))
			before := s.state()
			var away atomic.Bool
			hook(s, failsWhile(&away))
			r := s.open()
			covering, excluding := r.watchNow(t, testenv.Query{}), r.watchNow(t, testenv.Query{Labels: "app=other"})

			away.Store(true)
			written := writer.MustUpdate(t, "ns/a", testenv.Touch)
			for until := time.Now().Add(outage); time.Now().Before(until); time.Sleep(outage / 20) {
				expect.NoError(t, testenv.StateOf(r.MustList(t, testenv.Query{RV: "0"})).Equal(before))
			}
			expect.Equal(t, "items of another namespace, consistently", len(r.MustList(t, testenv.Query{Namespace: "none"}).Items), 0)
			expect.Contains(t, "the status view", r.status().Cause, "ns/a")
			away.Store(false)

			covering.Expect(t, watch.Modified, written)
			excluding.Expect(t, watch.Added, writer.MustCreate(t, testenv.Pod("ns/b", "app=other")))
		})
	}
}

// https://github.com/kubernetes-sigs/cluster-api/pull/10201
func TestNoRequestGetsARememberedError(t *testing.T) {
	for name, first := range map[string]func(*testing.T, replica) testenv.State{
		"list": func(t *testing.T, r replica) testenv.State {
			return testenv.StateOf(r.MustList(t, testenv.Query{RV: "0"}))
		},
		"watch-list": func(t *testing.T, r replica) testenv.State {
			state, _ := r.MustWatch(t, testenv.Query{}.WatchList()).MustInitial(t)
			return state
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			s.etcd.Seed(s.pods, testenv.ManyPods("ns", 100, 0))
			var away atomic.Bool
			away.Store(true)
			dependencies["webhook"](s, failsWhile(&away))
			r := s.open(impatient)
			expectUnreadable(t, r, "ns/pod-00000")
			away.Store(false)
			expect.NoError(t, first(t, r).Equal(s.state()))
		})
	}
}

func TestAServerThatStartsInAnOutageAsksClientsToRetry(t *testing.T) {
	s := newScene(t)
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", 10, 0))
	var away atomic.Bool
	away.Store(true)
	dependencies["KMS"](s, failsWhile(&away))
	r := s.open(func(s *settings.Settings) { s.DecodePatience = time.Hour })

	_, listErr := r.ListPods(t.Context(), testenv.Query{})
	_, watchErr := r.WatchPods(t.Context(), testenv.Query{}.WatchList())
	for _, err := range []error{listErr, watchErr} {
		expect.Contains(t, "the refusal", testenv.ExpectStatus(t, err, http.StatusTooManyRequests).Message, testenv.ErrWebhookDown.Error())
	}
	expect.Contains(t, "/readyz", fmt.Sprint(r.cacher.ReadyzCheck().Check(nil)), "cannot be decrypted")
	away.Store(false)
	expect.NoError(t, testenv.StateOf(firstAnswer(t, r.Store)).Equal(s.state()))
	expect.NoError(t, r.cacher.ReadyzCheck().Check(nil))
}

func TestAWebhookThatHangsIsNamedAndHoldsUpNoShutdown(t *testing.T) {
	s := newScene(t)
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", 1, 0))
	dependencies["webhook"](s, func() error {
		<-t.Context().Done()
		return nil
	})
	r := s.start()
	testenv.Eventually(t, func() error {
		if _, err := r.ListPods(t.Context(), testenv.Query{}); !apierrors.IsTooManyRequests(err) || !strings.Contains(err.Error(), "conversion webhook hangs") {
			return fmt.Errorf("a list gets %v", err)
		}
		return nil
	})
	r.Destroy()
}

// The cache lags, so the initial events come from etcd, and their decoding is cut short.
func TestAClientLeavesWhileItsInitialEventsAreDecoded(t *testing.T) {
	s := newScene(t)
	kms := s.transform()
	r := s.open(freshnessTimeout(50 * time.Millisecond))
	releaseWatches := s.proxy.HoldWatches()
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", 10, 0))

	ctx, leave := context.WithCancel(t.Context())
	defer leave()
	undo := kms.BeforeRead(func(string) error {
		leave()
		return nil
	})
	stream, err := r.WatchPods(ctx, testenv.Query{}.WatchList())
	expect.NoError(t, err)
	if _, err := stream.Next(); !errors.Is(err, testenv.ErrClosed) {
		t.Errorf("the watch of a client that has left gives %v, want its end", err)
	}

	undo()
	releaseWatches()
	s.etcd.ExpectCurrent(t, r.Store)
}
