package dropin

import (
	"fmt"
	"net/http"
	"net/url"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"k8s.io/apiserver/pkg/apis/example"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

// TestAnObjectIsEncodedOncePerForm counts calls of the server's own conversion.
func TestAnObjectIsEncodedOncePerForm(t *testing.T) {
	t.Parallel()
	const count, size = 600, 20_000
	etcd, converted := testenv.StartEtcd(t), &conversions{}
	pods := testenv.ManyPods("a", count, size)
	for i, pod := range pods {
		testenv.SetLabels(fmt.Sprint("third=", i%3))(pod)
	}
	seedPods(etcd, pods)
	s := startPods(t, crowsnest, etcd.Transport(), converted.install, withCache(checkEvery(1<<30), func(s *settings.Settings) {
		s.EncodedIdle, s.MemoryBudget = 10*time.Millisecond, 64<<20
	}))
	s.await(t, "/readyz")
	s.await(t, podPath("a", pods[0].Name))
	together := func(requests ...request) int {
		return converted.during(func() {
			var clients sync.WaitGroup
			for _, r := range requests {
				clients.Go(func() {
					if a, err := s.read(t.Context(), r); err != nil || a.Head.Code != http.StatusOK {
						t.Errorf("%v: %.100v, %v", r, a, err)
					}
				})
			}
			clients.Wait()
		})
	}
	list, watch := zipped(allPods), zipped(allPods+watchList)

	expect.Equal(t, "concurrent cold lists, and the first check", together(list, list, get(allPods), list, get(podsIn("a"))), count+1)
	expect.AtMost(t, "objects decoded for one call of the encoder", converted.longestList.Load(), 2<<20/size)
	expect.Equal(t, "concurrent cold watch-lists", together(watch, watch, get(watch.path)), count)
	expect.Equal(t, "cold protobuf", together(request{path: allPods, accept: "application/vnd.kubernetes.protobuf", gzip: true}), count)
	memory := s.cache.Status().Memory
	if memory.Shared == 0 || memory.Shared > count*size/10 || memory.Decoded+memory.Frames > 0 {
		t.Errorf("three forms of %d bytes each are held as %+v", count*size, memory)
	}

	// A frame shows when idle forms have been dropped.
	s.watch(t, get(allPods+"?watch=true&fieldSelector=metadata.namespace%3Da,metadata.name%3D"+pods[0].Name)).next(t)
	testenv.Eventually(t, func() error {
		if memory := s.cache.Status().Memory; memory.Frames > 0 {
			return fmt.Errorf("a frame is still held: %+v", memory)
		}
		return nil
	})
	second := url.QueryEscape(s.must(t, get(allPods+"?limit=77")).listMeta(t).Continue)
	expect.Equal(t, "any selection, after idle time", together(list, watch, zipped(allPods+"?limit=77&continue="+second),
		zipped(allPods+"?labelSelector=third%3D1"), get(watch.path+"&labelSelector=third%3D2"), zipped(allPods+"?resourceVersion=0")), 0)

	// A watch-list whose end the server has yet to notice would encode the writes too.
	testenv.Eventually(t, func() error {
		if n := s.cache.Status().Resources[0].Watchers; n > 1 {
			return fmt.Errorf("%d watchers, want only that of one Pod", n)
		}
		return nil
	})
	seedPods(etcd, []*example.Pod{pods[3], pods[300], pods[301], testenv.Pod("a/pod-00100-new")})
	expect.Equal(t, "lists after four writes", together(list, list), 4)
	expect.Equal(t, "watch-lists after four writes", together(watch, watch), 4)

	for _, r := range []request{{path: allPods + "?limit=100", accept: asTable}, get(allPods + "?limit=100&pretty=true")} {
		s.must(t, r)
		expect.Equal(t, "decoded bytes after an ordinary list", s.cache.Status().Memory.Decoded, 0)
	}
}

// Bytes go when their objects are replaced, however much room there is and though history has those still.
func TestSharedBytesOfDeadObjectsAreFreed(t *testing.T) {
	t.Parallel()
	etcd := testenv.StartEtcd(t)
	s := startPods(t, crowsnest, etcd.Transport(), withCache(func(s *settings.Settings) {
		s.EncodedIdle = 10 * time.Millisecond
	})).filled(t)
	const size = 100_000
	for range 15 {
		pods := noisyPods(1, size)
		pods[0].Status.Reason = strings.Repeat("compressible", size/4) // or it would not be kept
		seedPods(etcd, pods)
		s.must(t, get(allPods))
	}
	testenv.Eventually(t, func() error {
		runtime.GC()
		if held := s.cache.Status().Memory.Shared; held < size/2 || held > 4*size {
			return fmt.Errorf("%d shared bytes for one object of %d", held, size)
		}
		return nil
	})
}
