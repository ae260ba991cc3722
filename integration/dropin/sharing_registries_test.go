package dropin

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/user"
	apirequest "k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/endpoints/responsewriter"
	"k8s.io/apiserver/pkg/registry/generic/registry"
	"k8s.io/apiserver/pkg/registry/rest"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// withUsers lets a request name its user in the query.
func withUsers(s *podSetup) { withGroup(s) }

func withGroup(s *podSetup, groups ...string) {
	s.config.Authentication.Authenticator = authenticator.RequestFunc(func(req *http.Request) (*authenticator.Response, bool, error) {
		name := req.URL.Query().Get("user")
		return &authenticator.Response{User: &user.DefaultInfo{Name: name, Groups: groups}}, name != "stranger", nil
	})
}

func isGuest(ctx context.Context) bool {
	u, _ := apirequest.UserFrom(ctx)
	return u.GetName() == "guest"
}

// edit is what a registry does to the Pods that it lists, or to that of an event.
type edit func(ctx context.Context, pods []example.Pod) []example.Pod

func (e edit) list(ctx context.Context, obj runtime.Object) {
	list := obj.(*example.PodList)
	list.Items = e(ctx, list.DeepCopy().Items)
}

func (e edit) watch(ctx context.Context, w watch.Interface) watch.Interface {
	return watch.Filter(w, func(event watch.Event) (watch.Event, bool) {
		if event.Type != watch.Added {
			return event, true
		}
		pods := e(ctx, []example.Pod{*testenv.Unwrap(event.Object).(*example.Pod).DeepCopy()})
		if len(pods) == 0 {
			return event, false
		}
		return watch.Event{Type: event.Type, Object: &pods[len(pods)-1]}, true
	})
}

type editingRegistry struct {
	*registry.Store
	edit edit
}

func (r editingRegistry) List(ctx context.Context, options *internalversion.ListOptions) (runtime.Object, error) {
	list, err := r.Store.List(ctx, options)
	if err == nil {
		r.edit.list(ctx, list)
	}
	return list, err
}

func (r editingRegistry) Watch(ctx context.Context, options *internalversion.ListOptions) (watch.Interface, error) {
	w, err := r.Store.Watch(ctx, options)
	if err != nil {
		return nil, err
	}
	return r.edit.watch(ctx, w), nil
}

type editingStorage struct {
	storage.Interface
	edit edit
}

func (s editingStorage) GetList(ctx context.Context, key string, opts storage.ListOptions, list runtime.Object) error {
	err := s.Interface.GetList(ctx, key, opts, list)
	if err == nil {
		s.edit.list(ctx, list)
	}
	return err
}

func (s editingStorage) Watch(ctx context.Context, key string, opts storage.ListOptions) (watch.Interface, error) {
	w, err := s.Interface.Watch(ctx, key, opts)
	if err != nil {
		return nil, err
	}
	return s.edit.watch(ctx, w), nil
}

// censor rewrites a response.
type censor struct{ http.ResponseWriter }

func (c censor) Unwrap() http.ResponseWriter { return c.ResponseWriter }

func (c censor) Write(p []byte) (int, error) {
	return c.ResponseWriter.Write(bytes.ReplaceAll(p, []byte("secret"), []byte("******")))
}

// TestImpureRegistriesAnswerAsOnStock has an owner read before a guest does, with default options.
func TestImpureRegistriesAnswerAsOnStock(t *testing.T) {
	t.Parallel()
	var (
		current atomic.Pointer[edit]
		moment  atomic.Int64
	)
	forGuests := func(change func([]example.Pod) []example.Pod) edit {
		return func(ctx context.Context, pods []example.Pod) []example.Pod {
			if isGuest(ctx) {
				return change(pods)
			}
			return pods
		}
	}
	each := func(change func(*example.Pod)) edit {
		return forGuests(func(pods []example.Pod) []example.Pod {
			for i := range pods {
				change(&pods[i])
			}
			return pods
		})
	}
	edits := map[string]edit{
		"filters": forGuests(func(pods []example.Pod) []example.Pod {
			return slices.DeleteFunc(pods, func(pod example.Pod) bool { return strings.HasSuffix(pod.Name, "1") })
		}),
		"redacts":          each(func(pod *example.Pod) { pod.Labels = nil }),
		"tells the moment": each(func(pod *example.Pod) { pod.Generation = moment.Load() }),
		"sorts":            forGuests(func(pods []example.Pod) []example.Pod { slices.Reverse(pods); return pods }),
		"adds":             forGuests(func(pods []example.Pod) []example.Pod { return append(pods, *testenv.Pod("a/extra")) }),
	}
	now := edit(func(ctx context.Context, pods []example.Pod) []example.Pod { return (*current.Load())(ctx, pods) })
	current.Store(new(edits["adds"]))
	etcd := testenv.StartEtcd(t)
	seedPods(etcd, testenv.ManyPods("a", 60, 100, "class=secret"))

	for place, change := range map[string]func(*podSetup){
		"in the registry": func(s *podSetup) {
			s.registry = func(store *registry.Store) rest.Storage { return editingRegistry{store, now} }
		},
		"around its storage": func(s *podSetup) {
			s.etcd.StorageConfig.CountMetricPollPeriod = 0 // The poller would read the field that is set below.
			s.registry = func(store *registry.Store) rest.Storage {
				store.Storage.Storage = editingStorage{store.Storage.Storage, now}
				return store
			}
		},
		"in a handler below the filter": func(s *podSetup) {
			s.installed = func(config *genericapiserver.Config) {
				outer := config.BuildHandlerChainFunc
				config.BuildHandlerChainFunc = func(api http.Handler, config *genericapiserver.Config) http.Handler {
					return outer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
						if isGuest(req.Context()) {
							w = responsewriter.WrapForHTTP1Or2(censor{w})
						}
						api.ServeHTTP(w, req)
					}), config)
				}
			}
		},
	} {
		t.Run(place, func(t *testing.T) {
			theirs, ours := startPods(t, stock, etcd.Transport(), withUsers, change).filled(t), startPods(t, crowsnest, etcd.Transport(), withUsers, change).filled(t)
			for name, e := range edits {
				current.Store(&e)
				for _, path := range []string{allPods + "?", allPods + "?limit=20&", allPods + watchList + "&"} {
					var bodies []string
					for _, who := range []string{"owner", "guest", "guest"} {
						moment.Add(1)
						r := get(path + "user=" + who)
						want := theirs.mustRead(t, r)
						expectSame(t, r, ours.mustRead(t, r), want)
						bodies = append(bodies, want.Body)
					}
					if bodies[0] == bodies[1] && (name != "sorts" || !strings.Contains(path, "watch")) {
						t.Errorf("a registry that %s gave the guest what the owner got from %s", name, path)
					}
				}
			}
		})
	}
}

type embeddingRegistry struct{ *registry.Store }

type twiceEmbeddingRegistry struct{ embeddingRegistry }

func TestARegistryThatEmbedsTheStoreIsShared(t *testing.T) {
	t.Parallel()
	etcd, converted := testenv.StartEtcd(t), &conversions{}
	seedPods(etcd, testenv.ManyPods("a", 20, 0))
	s := startPods(t, crowsnest, etcd.Transport(), converted.install, func(s *podSetup) {
		s.registry = func(store *registry.Store) rest.Storage { return &twiceEmbeddingRegistry{embeddingRegistry{store}} }
	}).filled(t)
	expect.Equal(t, "conversions for a second list", converted.during(func() { s.must(t, get(allPods)) }), 0)
}

// The conversion of a list runs inside the encoder, where the call stack does not show it.
func TestAConversionThatRearrangesListsEndsSharing(t *testing.T) {
	t.Parallel()
	etcd := testenv.StartEtcd(t)
	for i := range 20 {
		seedPods(etcd, []*example.Pod{testenv.Pod(fmt.Sprint("a/pod-", i))})
	}
	for name, step := range map[string]func(*examplev1.PodList){
		"sorts":  func(list *examplev1.PodList) { slices.Reverse(list.Items) },
		"drops":  func(list *examplev1.PodList) { list.Items = list.Items[:len(list.Items)/2] },
		"counts": func(list *examplev1.PodList) { list.RemainingItemCount = new(int64(len(list.Items))) },
	} {
		change := func(s *podSetup) {
			convertLists(s, func(list *examplev1.PodList) error { step(list); return nil })
		}
		theirs, ours := startPods(t, stock, etcd.Transport(), change).filled(t), startPods(t, crowsnest, etcd.Transport(), change)
		ours.await(t, "/readyz")
		for _, r := range []request{get(allPods), get(allPods + "?limit=3")} {
			expectSame(t, r, ours.must(t, r), theirs.must(t, r))
		}
		if status := ours.cache.Status(); !status.Resources[0].SharingStopped || status.Memory.Shared > 0 {
			t.Errorf("with a conversion that %s: %+v", name, status)
		}
	}
}
