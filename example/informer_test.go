package example_test

import (
	"context"
	"net/http"
	"slices"
	"sync"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	"k8s.io/client-go/features"
	featurestesting "k8s.io/client-go/features/testing"
	"k8s.io/client-go/tools/cache"

	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestInformer(t *testing.T) {
	for _, test := range []struct {
		name      string
		watchList bool
		// An informer falls back to listing in silence, so only its requests show what it did.
		wantRequests []string
	}{
		{"watch-list", true, []string{"watch-list"}},
		{"list-then-watch", false, []string{"list", "watch"}},
	} {
		t.Run(test.name, func(t *testing.T) {
			featurestesting.SetFeatureDuringTest(t, features.WatchListClient, test.watchList)
			s := start(t, newOptions(t.TempDir()))

			var requests requestLog
			config := s.ClientConfig()
			config.Wrap(requests.wrap)
			informer := dynamicinformer.NewFilteredDynamicInformer(dynamic.NewForConfigOrDie(config), v1alpha1.Ships, "", 0, nil,
				func(o *metav1.ListOptions) { o.FieldSelector = "spec.harbor=bergen" }).Informer()
			events := make(chan string, 100)
			report := func(what string, obj any) { events <- what + " " + obj.(metav1.Object).GetName() }
			_, err := informer.AddEventHandler(cache.ResourceEventHandlerDetailedFuncs{
				AddFunc: func(obj any, initial bool) {
					if initial {
						report("initial", obj)
					} else {
						report("add", obj)
					}
				},
				UpdateFunc: func(old, obj any) {
					if old.(metav1.Object).GetGeneration() != obj.(metav1.Object).GetGeneration() { // not just its status
						report("update", obj)
					}
				},
				DeleteFunc: func(obj any) { report("delete", obj) },
			})
			expect.NoError(t, err)
			ctx, cancel := context.WithCancel(bounded(t))
			var running sync.WaitGroup
			running.Go(func() { informer.RunWithContext(ctx) })
			defer running.Wait()
			defer cancel()
			if !cache.WaitForCacheSync(ctx.Done(), informer.HasSynced) {
				t.Fatal("the informer did not sync")
			}

			s.createShip(t, "gannet", "bergen")
			s.createShip(t, "elsewhere", "lisbon")
			s.patchShip(t, "gannet", `{"spec":{"crew":7}}`)
			s.patchShip(t, "petrel", `{"spec":{"harbor":"bergen"}}`)
			s.patchShip(t, "albatross", `{"spec":{"harbor":"lisbon"}}`)
			expect.NoError(t, s.ships.Delete(ctx, "gannet", metav1.DeleteOptions{}))

			for _, want := range []string{"initial albatross", "add gannet", "update gannet", "add petrel", "delete albatross", "delete gannet"} {
				if got := receive(t, events); got != want {
					t.Fatalf("got %q, want %q", got, want)
				}
			}
			if got := informer.GetStore().ListKeys(); !slices.Equal(got, []string{"default/petrel"}) {
				t.Errorf("the informer holds %v, want only default/petrel", got)
			}
			if got := requests.all(); !slices.Equal(got, test.wantRequests) {
				t.Errorf("the informer sent %v, want %v", got, test.wantRequests)
			}
		})
	}
}

// requestLog records the kind of each request that a client sends.
type requestLog struct {
	next  http.RoundTripper
	mu    sync.Mutex
	kinds []string
}

func (l *requestLog) wrap(next http.RoundTripper) http.RoundTripper {
	l.next = next
	return l
}

func (l *requestLog) RoundTrip(request *http.Request) (*http.Response, error) {
	kind := "list"
	switch query := request.URL.Query(); {
	case query.Get("sendInitialEvents") == "true":
		kind = "watch-list"
	case query.Get("watch") == "true":
		kind = "watch"
	}
	l.mu.Lock()
	l.kinds = append(l.kinds, kind)
	l.mu.Unlock()
	return l.next.RoundTrip(request)
}

func (l *requestLog) all() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.kinds)
}
