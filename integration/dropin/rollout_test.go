package dropin

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/watch"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/util/compatibility"

	"github.com/crowsnest/crowsnest/integration/testenv"
)

const (
	rolloutPodSize = 8000
	// rolloutStage is how many writes each mix of servers has to take.
	rolloutStage = 60
)

func withEncryptionAndCompression(t *testing.T) func(*podSetup) {
	return func(s *podSetup) {
		s.etcd.EncryptionProviderConfigFilepath = writeFile(t, `
apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
- resources: ["*.*"]
  providers: [{aesgcm: {keys: [{name: first, secret: `+base64.StdEncoding.EncodeToString([]byte("a key for a test"))+`}]}}]
`)
		s.etcd.StorageCompressionConfigFilepath = writeFile(t, `
apiVersion: apiserver.config.k8s.io/v1alpha1
kind: StorageCompressionConfiguration
compressionResources: [{resources: ["*.*"], algorithm: Deflate}]
`)
		version := compatibility.DefaultBuildEffectiveVersion()
		version.SetMinCompatibilityVersion(version.BinaryVersion())
		s.config.EffectiveVersion = version
	}
}

// TestRollOutAndBack replaces a stock server with ours and ours with a stock one, each overlapping
// the last, while clients write through all that are up and one watch moves from each to the next.
func TestRollOutAndBack(t *testing.T) {
	t.Parallel()
	etcd := testenv.StartEtcd(t)
	start := func(b backend) *podServer {
		return startPods(t, b, etcd.Transport(), withEncryptionAndCompression(t), withLongHistory).filled(t)
	}
	current := start(stock)
	l := &load{acknowledged: map[int64]change{}}
	l.sendTo(current)
	position := current.must(t, get(allPods)).revision(t)
	var watched []change
	follow := func(s *podServer, upTo int64) {
		w := s.watch(t, get(fmt.Sprint(allPods, "?watch=true&resourceVersion=", position)))
		defer w.close()
		for position < upTo {
			e := w.next(t)
			if e.Type == watch.Error {
				t.Fatal(e.Text)
			}
			c := changeOf(e.Type, objectOf[examplev1.Pod](t, e))
			watched, position = append(watched, c), c.Revision
		}
	}
	stopLoad := l.start(t)
	defer stopLoad()

	for _, b := range []backend{crowsnest, stock} {
		l.awaitStage(t)
		written := current.must(t, put(newPod("idle", string(b), rolloutPodSize)))
		l.record(watch.Added, decode[examplev1.Pod](t, written.Body))
		next := start(b)
		// If the newcomer would store other bytes, or took these for stale, it would write.
		if again := next.must(t, put(decode[*examplev1.Pod](t, written.Body))); again.Body != written.Body {
			t.Errorf("%s rewrote an unchanged Pod at revision %d", b, again.revision(t))
		}
		l.sendTo(current, next)
		l.awaitStage(t)
		// Stock has no history from before its start, so the watch must get past that before it moves.
		follow(current, etcd.Revision())
		l.sendTo(next)
		current.stop()
		current = next
	}
	l.awaitStage(t)
	stopLoad()
	follow(current, etcd.Revision())

	var history []change
	want := map[string]change{}
	for _, revision := range slices.Sorted(maps.Keys(l.acknowledged)) {
		c := l.acknowledged[revision]
		if c.Type == watch.Modified && c.Count != want[c.Name].Count+1 {
			t.Errorf("an update was lost: %+v follows %+v", c, want[c.Name])
		}
		history = append(history, c)
		if want[c.Name] = (change{Name: c.Name, Revision: c.Revision, Count: c.Count}); c.Type == watch.Deleted {
			delete(want, c.Name)
		}
	}
	if diff := cmp.Diff(history, watched); diff != "" {
		t.Errorf("-acknowledged +watched:\n%s", diff)
	}
	got := map[string]change{}
	for _, pod := range decode[examplev1.PodList](t, current.must(t, get(allPods)).Body).Items {
		if got[pod.Name] = changeOf("", pod); len(pod.Status.Message) != rolloutPodSize {
			t.Errorf("%s has lost its content", pod.Name)
		}
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("-acknowledged +listed:\n%s", diff)
	}
	expectEncryptedAndCompressed(t, etcd, history)
}

func expectEncryptedAndCompressed(t *testing.T, etcd *testenv.Etcd, history []change) {
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Timeout)
	defer cancel()
	left := len(history)
	for response := range etcd.Client.Watch(ctx, podKeys, clientv3.WithPrefix(), clientv3.WithRev(history[0].Revision)) {
		for _, e := range response.Events {
			value := string(e.Kv.Value)
			if e.Type == clientv3.EventTypePut && (!strings.HasPrefix(value, testenv.EncryptionPrefix("first")) || len(value) > rolloutPodSize/2) {
				t.Fatalf("revision %d stored %d bytes that begin %.30q", e.Kv.ModRevision, len(value), value)
			}
		}
		if left -= len(response.Events); left <= 0 {
			return
		}
	}
	t.Errorf("etcd's history lacks %d writes", left)
}

// change is one write. Count goes up by one with each update of a Pod.
type change struct {
	Type     watch.EventType
	Name     string
	Revision int64
	Count    int
}

func changeOf(kind watch.EventType, pod examplev1.Pod) change {
	revision, _ := strconv.ParseInt(pod.ResourceVersion, 10, 64)
	count, _ := strconv.Atoi(pod.Status.Reason)
	return change{kind, pod.Name, revision, count}
}

// load is clients that compete for a few Pods, each request going to any of the servers.
type load struct {
	routing sync.RWMutex // guards servers, and is held during requests
	servers []*podServer

	mu           sync.Mutex // guards acknowledged
	acknowledged map[int64]change
	// quota is how many more steps the clients take at full speed. Past it they slow down, which
	// leaves a starting server some CPU.
	quota atomic.Int64
}

// sendTo returns once no request is under way to any other server.
func (l *load) sendTo(servers ...*podServer) {
	l.routing.Lock()
	defer l.routing.Unlock()
	l.servers = servers
}

func (l *load) record(kind watch.EventType, pod examplev1.Pod) {
	l.mu.Lock()
	defer l.mu.Unlock()
	c := changeOf(kind, pod)
	l.acknowledged[c.Revision] = c
	l.quota.Add(-1)
}

func (l *load) awaitStage(t *testing.T) {
	t.Helper()
	l.quota.Store(rolloutStage)
	testenv.Eventually(t, func() error {
		if left := l.quota.Load(); left > 0 && !t.Failed() {
			return fmt.Errorf("%d writes to go", left)
		}
		return nil
	})
}

func (l *load) start(t *testing.T) (stop func()) {
	var stopping atomic.Bool
	var wg sync.WaitGroup
	for client := range uint64(4) {
		wg.Go(func() {
			random := rand.New(rand.NewPCG(client, 0))
			for !stopping.Load() {
				if err := l.step(t.Context(), random); err != nil {
					t.Error(err)
					return
				}
				if l.quota.Load() <= 0 {
					time.Sleep(100 * time.Millisecond)
				}
			}
		})
	}
	return func() {
		stopping.Store(true)
		wg.Wait()
	}
}

// step reads a Pod, and creates, updates or deletes it. Losing a race is the only failure allowed.
func (l *load) step(ctx context.Context, random *rand.Rand) error {
	l.routing.RLock()
	defer l.routing.RUnlock()
	pod := newPod("busy", fmt.Sprint("pod-", random.IntN(12)), rolloutPodSize)
	path := podPath(pod.Namespace, pod.Name)
	read, err := pick(random, l.servers...).do(ctx, get(path))
	if err != nil {
		return err
	}
	var write request
	var kind watch.EventType
	switch {
	case read.Head.Code == http.StatusNotFound:
		kind, write = watch.Added, put(pod)
		write.method, write.path = http.MethodPost, podsIn(pod.Namespace)
	case read.Head.Code != http.StatusOK:
		return fmt.Errorf("reading %s: %v", path, read)
	case random.IntN(8) == 0:
		kind, write = watch.Deleted, request{method: http.MethodDelete, path: path}
	default:
		if err := json.Unmarshal([]byte(read.Body), pod); err != nil {
			return err
		}
		pod.Status.Reason = strconv.Itoa(changeOf("", *pod).Count + 1)
		kind, write = watch.Modified, put(pod)
	}
	a, err := pick(random, l.servers...).do(ctx, write)
	switch {
	case err != nil || a.Head.Code == http.StatusConflict || a.Head.Code == http.StatusNotFound:
		return err
	case a.Head.Code >= http.StatusMultipleChoices:
		return fmt.Errorf("%v: %v", write, a)
	}
	var result examplev1.Pod
	err = json.Unmarshal([]byte(a.Body), &result)
	l.record(kind, result)
	return err
}
