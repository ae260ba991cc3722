package dropin

import (
	"bufio"
	"context"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"k8s.io/apimachinery/pkg/conversion"
	"k8s.io/apimachinery/pkg/runtime"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

// This file has what the tests of shared bytes have in common.

const (
	asMetadataList = ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
	watchList      = "?watch=true&" + watchListArgs
)

func zipped(path string) request { return request{method: http.MethodGet, path: path, gzip: true} }

func withCache(opts ...cacher.Option) func(*podSetup) {
	return func(s *podSetup) { s.cache = append(s.cache, opts...) }
}

// checkEvery sets the sampling of shared bytes. The first response is always checked.
func checkEvery(objects int) cacher.Option {
	return func(s *settings.Settings) { s.CheckSharedEvery = objects }
}

// seedPods writes Pods past the servers.
func seedPods(etcd *testenv.Etcd, pods []*example.Pod) {
	resource := testenv.Pods(etcd.Transport())
	resource.Prefix = "/" + example.GroupName + "/pods/"
	etcd.Seed(resource, pods)
}

// conversions sees, and may change or refuse, each Pod that a server converts for a client. Every
// encoding of a whole Pod starts with that.
type conversions struct {
	count, longestList atomic.Int64
	hook               atomic.Pointer[func(*examplev1.Pod) error]
}

func (c *conversions) set(hook func(*examplev1.Pod) error) { c.hook.Store(&hook) }

func (c *conversions) noteList(items int) {
	for n, longest := int64(items), c.longestList.Load(); n > longest && !c.longestList.CompareAndSwap(longest, n); {
		longest = c.longestList.Load()
	}
}

func (c *conversions) install(s *podSetup) {
	seen := func(pod *examplev1.Pod) error {
		if pod.Name == "" { // a bookmark
			return nil
		}
		c.count.Add(1)
		if hook := c.hook.Load(); hook != nil {
			return (*hook)(pod)
		}
		return nil
	}
	utilruntime.Must(s.scheme.AddConversionFunc(&example.Pod{}, &examplev1.Pod{}, func(in, out any, scope conversion.Scope) error {
		utilruntime.Must(examplev1.Convert_example_Pod_To_v1_Pod(in.(*example.Pod), out.(*examplev1.Pod), scope))
		return seen(out.(*examplev1.Pod))
	}))
	convertLists(s, func(list *examplev1.PodList) error {
		c.noteList(len(list.Items))
		for i := range list.Items {
			if err := seen(&list.Items[i]); err != nil {
				return err
			}
		}
		return nil
	})
}

// convertLists adds a step to the conversion of lists for clients.
func convertLists(s *podSetup, step func(*examplev1.PodList) error) {
	utilruntime.Must(s.scheme.AddConversionFunc(&example.PodList{}, &examplev1.PodList{}, func(in, out any, scope conversion.Scope) error {
		utilruntime.Must(examplev1.Convert_example_PodList_To_v1_PodList(in.(*example.PodList), out.(*examplev1.PodList), scope))
		return step(out.(*examplev1.PodList))
	}))
}

// during returns how many Pods are converted while f runs.
func (c *conversions) during(f func()) int {
	before := c.count.Load()
	f()
	return int(c.count.Load() - before)
}

// initialEvents returns a watch-list up to its bookmark.
func (s *server) initialEvents(ctx context.Context, r request) (answer, error) {
	ctx, cancel := context.WithTimeout(ctx, testenv.Timeout)
	defer cancel()
	h, body, err := s.send(ctx, r)
	if err != nil {
		return answer{}, err
	}
	defer func() { _ = body.Close() }()
	if h.Code != http.StatusOK {
		return answer{Head: h}, nil
	}
	var text strings.Builder
	next := framesOf(h.ContentType, body)
	if h.ContentType == runtime.ContentTypeJSON {
		next = linesOf(body)
	}
	for {
		frame, err := next()
		if err != nil {
			return answer{h, text.String()}, fmt.Errorf("%v: %w", r, err)
		}
		text.Write(frame)
		if start := string(frame[:min(len(frame), 20)]); strings.Contains(start, string(watch.Bookmark)) || strings.Contains(start, string(watch.Error)) {
			return answer{h, text.String()}, nil
		}
	}
}

// read is do for a list, and initialEvents for a watch.
func (s *server) read(ctx context.Context, r request) (answer, error) {
	if strings.Contains(r.path, "watch=true") {
		return s.initialEvents(ctx, r)
	}
	return s.do(ctx, r)
}

func (s *server) mustRead(t *testing.T, r request) answer {
	t.Helper()
	a, err := s.read(t.Context(), r)
	expect.NoError(t, err)
	if a.Head.Code != http.StatusOK {
		t.Fatalf("%v: %.300v", r, a)
	}
	return a
}

// expectSame shows where two answers part, as they are too long to be compared whole.
func expectSame(t *testing.T, r request, got, want answer) {
	t.Helper()
	if got == want {
		return
	}
	at := 0
	for at < min(len(got.Body), len(want.Body)) && got.Body[at] == want.Body[at] {
		at++
	}
	from := max(0, at-60)
	t.Errorf("%v, from byte %d:\n got %+v %.200q\nwant %+v %.200q", r, from, got.Head, got.Body[from:], want.Head, want.Body[from:])
}

func itemsOf(t *testing.T, a answer) []json.RawMessage {
	t.Helper()
	return decode[struct{ Items []json.RawMessage }](t, a.Body).Items
}

// linesOf keeps the newlines between JSON events, which a decoder would drop.
func linesOf(body io.Reader) func() ([]byte, error) {
	lines := bufio.NewReader(body)
	return func() ([]byte, error) { return lines.ReadBytes('\n') }
}

// noisyPods returns Pods that hardly compress, and so fill a client's buffers.
func noisyPods(n, size int) []*example.Pod {
	pods := testenv.ManyPods("a", n, 0)
	noise := make([]byte, size/4*3)
	for _, pod := range pods {
		_, _ = rand.Read(noise) // never fails
		pod.Status.Message = base64.StdEncoding.EncodeToString(noise)
	}
	return pods
}
