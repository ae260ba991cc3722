//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/retry"

	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/program"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func testRollingRestart(t *testing.T, c *cluster, namespace string) {
	c.admin.Run(t, "apply", "-f", program.WriteFile(t, ship("name: tern", "")))
	ships := dynamic.NewForConfigOrDie(c.admin.Config()).Resource(v1alpha1.Ships).Namespace(namespace)
	// Each write makes a new generation, so the informer must see 1, 2, 3 and so on.
	generation := int64(1)
	write := func() error {
		generation++
		return retry.OnError(retry.DefaultRetry, crossedGoAway, func() error {
			_, err := ships.Patch(t.Context(), "tern", types.MergePatchType, fmt.Appendf(nil, `{"spec":{"crew":%d}}`, generation), metav1.PatchOptions{})
			return err
		})
	}
	informer := startInformer(t, c.admin, namespace)
	informer.expect(t, generation)

	// etcd moves on while the ships are quiet, so the informer reaches the new replicas
	// with a revision from before their fill. This is where the stock cacher answers 410.
	c.admin.Run(t, "create", "configmap", "unrelated")
	c.rollingRestart(t)
	expect.NoError(t, write())
	informer.expect(t, generation)
	resumed := informer.resumes.Load()
	if resumed == 0 {
		t.Error("the informer's watch never moved")
	}

	// Then under writes, none of which a replica may fail or the informer miss.
	stopWriting := testenv.Repeat(t, 20*time.Millisecond, func(context.Context) error {
		if err := write(); err != nil {
			// The details hold the body of an answer that came from the kube-apiserver's proxy.
			return fmt.Errorf("writing during the restart: %w: %+v", err, responsewriters.ErrorToAPIStatus(err).Details)
		}
		return nil
	})
	c.rollingRestart(t)
	stopWriting()
	expect.NoError(t, write())
	informer.expect(t, generation)
	if informer.resumes.Load() == resumed {
		t.Error("the informer's watch did not move in the second restart")
	}
	t.Logf("%d writes seen, %d watch requests that resumed", generation-1, informer.resumes.Load())
}

// crossedGoAway recognises a request that the kube-apiserver sent just as the replica closed their
// connection. No handler saw it, but the proxy cannot send a body twice, so it answers 503.
func crossedGoAway(err error) bool {
	cause, ok := apierrors.StatusCause(err, metav1.CauseTypeUnexpectedServerResponse)
	return ok && strings.Contains(cause.Message, "cannot retry err [http2: Transport received Server's graceful shutdown GOAWAY]")
}

// informer is a client-go informer of one Ship, and a record of what it sent and saw.
type informer struct {
	next           http.RoundTripper
	lists, resumes atomic.Int64 // a watch-list counts as a list

	mu          sync.Mutex
	generations []int64
}

func startInformer(t *testing.T, u *program.User, namespace string) *informer {
	i := &informer{}
	config := u.Config()
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		i.next = next
		return i
	})
	shared := dynamicinformer.NewFilteredDynamicInformer(dynamic.NewForConfigOrDie(config), v1alpha1.Ships, namespace, 0, nil, nil).Informer()
	_, err := shared.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: i.saw, UpdateFunc: func(_, obj any) { i.saw(obj) }})
	expect.NoError(t, err)
	var running sync.WaitGroup
	running.Go(func() { shared.RunWithContext(t.Context()) })
	t.Cleanup(running.Wait)
	return i
}

func (i *informer) RoundTrip(request *http.Request) (*http.Response, error) {
	if query := request.URL.Query(); query.Get("watch") == "true" && !query.Has("sendInitialEvents") {
		i.resumes.Add(1)
	} else {
		i.lists.Add(1)
	}
	return i.next.RoundTrip(request)
}

func (i *informer) saw(obj any) {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.generations = append(i.generations, obj.(metav1.Object).GetGeneration())
}

// seen leaves out repeats of a generation, which are writes of the status.
func (i *informer) seen() []int64 {
	i.mu.Lock()
	defer i.mu.Unlock()
	return slices.Compact(slices.Clone(i.generations))
}

// expect waits for the last generation, and checks that all before it came in order, after a single list.
func (i *informer) expect(t *testing.T, last int64) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if !slices.Contains(i.seen(), last) {
			return fmt.Errorf("the informer has not seen generation %d", last)
		}
		return nil
	})
	if seen := i.seen(); int64(len(seen)) != last || !slices.IsSorted(seen) {
		t.Errorf("the informer saw generations %v, want 1 to %d", seen, last)
	}
	if lists := i.lists.Load(); lists != 1 {
		t.Fatalf("the informer listed %d times, want once", lists)
	}
}
