package cases

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// expectUnreadable checks that every kind of request whose range covers an object fails and names it.
func expectUnreadable(t *testing.T, r replica, id string) {
	t.Helper()
	namespace, name, _ := strings.Cut(id, "/")
	for _, resourceVersion := range []string{"", "0"} {
		if _, err := r.GetPod(t.Context(), id, resourceVersion); storage.IsNotFound(err) || !strings.Contains(fmt.Sprint(err), id) {
			t.Errorf("a get at %q gave %v", resourceVersion, err)
		}
		// Nobody can tell what labels the object has, so no selector rules it out.
		for _, q := range []testenv.Query{{}, {Namespace: namespace}, {Namespace: namespace, Name: name}, {Labels: "app=none"}} {
			q.RV = resourceVersion
			_, err := r.ListPods(t.Context(), q)
			expect.Contains(t, fmt.Sprintf("the answer to list %+v", q), fmt.Sprint(err), id)

			// A request gets 429 unless the value has been decoded once more within a second.
			testenv.Eventually(t, func() error {
				stream, refusal := r.WatchPods(t.Context(), q.WatchList())
				if refusal != nil {
					testenv.ExpectStatus(t, refusal, http.StatusTooManyRequests)
					return refusal
				}
				defer stream.Stop()
				_, _, err = stream.Initial()
				return nil
			})
			status := testenv.ExpectStatus(t, err, http.StatusInternalServerError)
			expect.Contains(t, fmt.Sprintf("the answer to watch-list %+v", q), status.Message, id)
		}
	}
}

func unsafeDelete(t *testing.T, r replica, id string) {
	t.Helper()
	expect.NoError(t, r.Delete(t.Context(), r.Key(id), &example.Pod{}, nil, storage.ValidateAllObjectFunc, nil,
		storage.DeleteOptions{ExpectTransformOrDecodeError: true}))
}

// https://github.com/kubernetes/kubernetes/issues/127772
func TestOneUnreadableObjectBlocksTheResource(t *testing.T) {
	for name, resolve := range map[string]func(*testing.T, *scene, replica){
		"deleted": func(t *testing.T, _ *scene, r replica) { unsafeDelete(t, r, "bad/x") },
		"mended":  func(_ *testing.T, s *scene, _ replica) { s.etcd.Seed(s.pods, []*example.Pod{testenv.Pod("bad/x")}) },
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			s.etcd.Seed(s.pods, testenv.ManyPods("good", 1000, 0))
			good := s.state()
			s.etcd.Put(s.pods.EtcdKey("bad/x"), "garbage")
			r := s.open(patient, impatient)

			expectUnreadable(t, r, "bad/x")
			scans := s.proxy.Counts().Scans
			expect.NoError(t, testenv.StateOf(r.MustList(t, testenv.Query{Namespace: "good"})).Equal(good))
			elsewhere := r.MustWatch(t, testenv.Query{Namespace: "good"}.WatchList())
			state, _ := elsewhere.MustInitial(t)
			expect.NoError(t, state.Equal(good))
			expect.Equal(t, "scans of etcd for other namespaces", s.proxy.Counts().Scans, scans)
			elsewhere.Expect(t, watch.Modified, r.MustUpdate(t, "good/pod-00000", testenv.Touch))

			informer := testenv.NewServer(r.Store).StartInformer(t, testenv.Query{})
			resolve(t, s, r)
			elsewhere.Expect(t, watch.Modified, r.MustUpdate(t, "good/pod-00001", testenv.Touch))
			s.etcd.ExpectCurrent(t, r.Store)
			informer.Await(t, s.state())
		})
	}
}

// https://github.com/kubernetes/kubernetes/issues/127772
func TestObjectBecomesUnreadableUnderWatchers(t *testing.T) {
	s := newScene(t)
	s.pods.Config.Transformer = testenv.Encryption(t, "k1")
	r := s.open(patient, impatient)
	r.MustCreate(t, testenv.Pod("a/first"))
	r.MustCreate(t, testenv.Pod("a/second"))
	before := testenv.Revision(r.MustCreate(t, testenv.Pod("bad/x")))
	informer := testenv.NewServer(r.Store).StartInformer(t, testenv.Query{})
	informer.Await(t, s.state())
	covering, elsewhere := r.watchNow(t, testenv.Query{}), r.watchNow(t, testenv.Query{Namespace: "a"})

	s.etcd.Put(s.pods.EtcdKey("bad/x"), testenv.EncryptionPrefix("k1")+"not what that key would write")
	for _, stream := range []testenv.Stream{covering, r.MustWatch(t, testenv.From(before))} {
		status := stream.ExpectError(t, http.StatusInternalServerError)
		expect.Equal(t, "reason", status.Reason, metav1.StatusReasonStoreReadError)
		expect.Contains(t, "the watcher's error", status.Message, "bad/x")
	}
	expectUnreadable(t, r, "bad/x")
	expect.NoError(t, testenv.StateOf(r.MustList(t, testenv.At(before))).Equal(s.etcd.State(s.pods, before)))

	// Paging works up to the object, and does not step over it.
	q := testenv.Query{Limit: 1}
	for {
		page, err := r.ListPods(t.Context(), q)
		if err != nil {
			expect.Contains(t, "the page's error", err.Error(), "bad/x")
			break
		}
		if q.Continue = page.Continue; q.Continue == "" {
			t.Fatal("paging left the object out")
		}
	}

	unsafeDelete(t, r, "bad/x")
	informer.Await(t, s.state())
	elsewhere.Expect(t, watch.Deleted, r.MustDelete(t, "a/first"))
}

func TestPassingKMSFailureHeals(t *testing.T) {
	s := newScene(t)
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", 10, 0))
	transformer := s.transform()
	r := s.open(patient, impatient)
	elsewhere := r.watchNow(t, testenv.Query{Namespace: "ns"})
	informer := testenv.NewServer(r.Store).StartInformer(t, testenv.Query{})
	informer.Await(t, s.state())

	heal := transformer.BeforeRead(func(string) error { return errors.New("the KMS plugin is down") })
	awaitCached(t, r.Store, s.etcd.Seed(s.pods, []*example.Pod{testenv.Pod("unlucky/x", "app=web")}))
	expectUnreadable(t, r, "unlucky/x")
	heal()

	// Nothing is written from here on, so the cache has to try again by itself.
	informer.Await(t, s.state())
	expect.Equal(t, "objects found by label", len(r.MustList(t, testenv.Query{Labels: "app=web"}).Items), 1)
	expect.Equal(t, "unreadable objects", r.status().Unreadable, 0)
	elsewhere.Expect(t, watch.Modified, r.MustUpdate(t, "ns/pod-00000", testenv.Touch))
}

// https://github.com/kubernetes/kubernetes/issues/110936
func TestFailingConversionWebhookCausesAHotLoop(t *testing.T) {
	// After the fill, each retry tries one batch. Backing off, seven of them take half a minute;
	// at the first delay they would take under three seconds.
	const objects, outage, batch, retries = 200, 4 * time.Second, 32, 7
	s := newScene(t)
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", objects, 0))
	codec := &testenv.Codec{Codec: testenv.ProtobufCodec}
	codec.Failing.Store(true)
	s.pods.Config.Codec = codec
	r := s.start(patient, impatient)

	// Clients that keep asking must not turn into calls to the webhook.
	stop := testenv.Repeat(t, 20*time.Millisecond, func(ctx context.Context) error {
		if _, err := r.ListPods(ctx, testenv.Query{}); err == nil {
			return errors.New("a list succeeded while nothing can be decoded")
		}
		return nil
	})
	testenv.Eventually(t, func() error {
		if _, err := r.ListPods(t.Context(), testenv.Query{}); !strings.Contains(fmt.Sprint(err), testenv.ErrWebhookDown.Error()) {
			return fmt.Errorf("clients see %v, not the cause", err)
		}
		return nil
	})
	time.Sleep(outage)
	stop()
	expect.AtMost(t, "scans of etcd", s.proxy.Counts().Scans, 1)
	expect.AtMost(t, "calls to the webhook", codec.Decodes.Load(), objects+retries*batch)

	codec.Failing.Store(false)
	expect.NoError(t, testenv.StateOf(firstAnswer(t, r.Store)).Equal(s.state()))
}
