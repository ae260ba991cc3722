package dropin

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	"k8s.io/client-go/tools/cache"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/cacher/informer"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

func (s *crateServer) define(t *testing.T) {
	t.Helper()
	s.await(t, definitions)
	s.must(t, request{method: http.MethodPost, path: definitions, contentType: "application/yaml",
		body: fmt.Sprintf(crateDefinition, s.webhook.URL, base64.StdEncoding.EncodeToString(s.webhook.caBundle()))})
	s.await(t, cratesV1)
	s.await(t, cratesV2)
}

// inform runs an informer on one version of crates, and returns a wait until it holds what GET gives for some names.
func (s *crateServer) inform(t *testing.T, version string) (await func(names ...string)) {
	client, err := dynamic.NewForConfigAndClient(s.config, s.client)
	expect.NoError(t, err)
	crates := schema.GroupVersionResource{Group: crateGroup, Version: version, Resource: "crates"}
	informer := dynamicinformer.NewFilteredDynamicInformer(client, crates, "a", 0, cache.Indexers{}, nil).Informer()
	return follow(t, client, crates, informer)
}

func follow(t *testing.T, client dynamic.Interface, crates schema.GroupVersionResource, informer cache.SharedIndexInformer) (await func(names ...string)) {
	var running sync.WaitGroup
	running.Go(func() { informer.RunWithContext(t.Context()) })
	t.Cleanup(running.Wait)

	return func(names ...string) {
		t.Helper()
		for _, name := range names {
			testenv.Eventually(t, func() error {
				want, err := client.Resource(crates).Namespace("a").Get(t.Context(), name, metav1.GetOptions{})
				if err != nil {
					return err
				}
				got, _, err := informer.GetStore().GetByKey("a/" + name)
				if diff := cmp.Diff(want, got); err == nil && diff != "" {
					err = fmt.Errorf("the informer on %s differs from GET (-want +got):\n%s", crates.Version, diff)
				}
				return err
			})
		}
	}
}

// informInProcess is inform with package informer. It compares with what another server gives, and so makes no request of its own server.
func (s *crateServer) informInProcess(t *testing.T, version string, other *crateServer) (await func(names ...string)) {
	client, err := dynamic.NewForConfigAndClient(other.config, other.client)
	expect.NoError(t, err)
	crates := schema.GroupVersionResource{Group: crateGroup, Version: version, Resource: "crates"}
	ours, err := informer.New(informer.Config{Cacher: s.cache, Resource: crates, Object: &unstructured.Unstructured{}})
	expect.NoError(t, err)
	return follow(t, client, crates, ours)
}

func TestInformersLearnOfANewDefault(t *testing.T) {
	t.Parallel()
	s := startCrateServer(t)
	s.define(t)
	unused := startCrateServerOn(t, s.proxy, s.webhook)
	informers := []func(...string){s.inform(t, "v1"), s.inform(t, "v2"), unused.informInProcess(t, "v1", s), unused.informInProcess(t, "v2", s)}
	awaitAll := func(names ...string) {
		for _, await := range informers {
			await(names...)
		}
	}
	// The second comes by watch: client-go lists again anyway after a short watch without events.
	for _, name := range []string{"one", "two"} {
		s.create(t, "v1", name, `{"size":1}`)
		awaitAll(name)
	}

	s.must(t, request{method: http.MethodPatch, path: definition, contentType: "application/json-patch+json", body: `[
		{"op":"add","path":"/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/sealed","value":{"type":"boolean","default":true}},
		{"op":"add","path":"/spec/versions/1/schema/openAPIV3Schema/properties/spec/properties/sealed","value":{"type":"boolean"}}]`})
	testenv.Eventually(t, func() error {
		a, err := s.succeed(t.Context(), get(cratesV2+"/one"))
		if err == nil && string(decode[crate](t, a.Body).Spec) != `{"color":"brown","sealed":true,"volume":1}` {
			err = fmt.Errorf("GET lacks the new default: %v", a)
		}
		return err
	})
	s.create(t, "v1", "three", `{"size":3}`)
	awaitAll("one", "two", "three")
}

// The definition may have changed while the server was down, or a webhook's output.
func TestCustomResourcesGetNoBackfill(t *testing.T) {
	t.Parallel()
	old := startCrateServer(t)
	old.define(t)
	from := fmt.Sprint("?watch=true&resourceVersion=", old.create(t, "v1", "seen", `{"size":1}`).revision(t))
	old.create(t, "v1", "missed", `{"size":2}`)
	old.stop()

	s := startCrateServerOn(t, old.proxy, old.webhook, cacher.WithBackfillRevisions(1000))
	for _, path := range []string{cratesV1, cratesV2} {
		s.await(t, path)
		expect.Equal(t, "resuming "+path, objectOf[metav1.Status](t, s.watch(t, get(path+from)).next(t)).Code, http.StatusGone)
	}
}

// A slow list keeps a replica's old storage alive after an edit, and with it the watches.
func TestNoBookmarkCarriesAClientPastAnEdit(t *testing.T) {
	t.Parallel()
	quick := func(s *settings.Settings) { s.BookmarkInterval, s.Heartbeat = 20*time.Millisecond, 20*time.Millisecond }
	s := startCrateServerOn(t, testenv.StartProxy(t, testenv.StartEtcd(t).Members[0]), startWebhook(t), quick)
	s.define(t)
	seen := s.create(t, "v1", "one", `{"size":1}`).revision(t)
	w := s.watch(t, get(fmt.Sprint(cratesV1, "?watch=true&allowWatchBookmarks=true&resourceVersion=", seen)))
	// The storage cannot tell this edit from one that is about to replace it.
	s.must(t, mergePatch(definition, `{"metadata":{"labels":{"a":"b"}}}`))
	s.must(t, get(cratesV1))
	for range 20 {
		frame, err := w.frame()
		expect.NoError(t, err)
		e, err := parseEvent(w.head.ContentType, frame)
		expect.NoError(t, err)
		expect.Equal(t, "the bookmark", e.meta.ResourceVersion, fmt.Sprint(seen))
	}
}

// https://github.com/kubernetes/kubernetes/issues/131052
func TestALabelOnADefinitionDoesNotSpoilAShutdown(t *testing.T) {
	t.Parallel()
	s := startCrateServer(t)
	s.define(t)
	s.must(t, mergePatch(definition, `{"metadata":{"labels":{"a":"b"}}}`))
	resource, err := s.cache.Resource(schema.GroupResource{Group: crateGroup, Resource: "crates"})
	expect.NoError(t, err)
	// Unlike a request's, this watch lasts until the storage is destroyed.
	predicate := storage.Everything
	predicate.AllowWatchBookmarks = true
	w, err := resource.Storage.Watch(t.Context(), resource.Prefix, storage.ListOptions{Recursive: true, Predicate: predicate})
	expect.NoError(t, err)
	s.stop()
	for e := range w.ResultChan() {
		if e.Type == watch.Error {
			t.Errorf("got %v, want a clean close", e.Object)
		}
	}
}

// startLadenCrateServer has crates for several stages, and more than a client's buffers take.
func startLadenCrateServer(t *testing.T) (s *crateServer, count int) {
	s, count = startCrateServer(t), 30
	s.define(t)
	for _, pod := range noisyPods(count, 700_000) {
		s.create(t, "v1", pod.Name, fmt.Sprintf(`{"extra":{"noise":%q}}`, pod.Status.Message))
	}
	return s, count
}

func TestAListOutlivesANewListKind(t *testing.T) {
	t.Parallel()
	s, count := startLadenCrateServer(t)
	_, body, err := s.send(t.Context(), get(cratesV1))
	expect.NoError(t, err)
	defer func() { _ = body.Close() }()
	mismatches := len(testenv.Logged("Stopped sharing bytes", "crates"))

	s.must(t, mergePatch(definition, `{"spec":{"names":{"listKind":"CrateStack"}}}`))
	testenv.Eventually(t, func() error {
		a, err := s.succeed(t.Context(), get(cratesV1+"?labelSelector=none"))
		if err == nil && !strings.Contains(a.Body, "CrateStack") {
			err = fmt.Errorf("lists still have the old kind: %v", a)
		}
		return err
	})
	text, err := io.ReadAll(body)
	expect.NoError(t, err)
	list := decode[struct {
		Kind  string
		Items []json.RawMessage
	}](t, string(text))
	expect.Equal(t, "the list", fmt.Sprint(list.Kind, " of ", len(list.Items)), fmt.Sprint("CrateList of ", count))
	expect.Equal(t, "alarms", len(testenv.Logged("Stopped sharing bytes", "crates")), mismatches)
}
