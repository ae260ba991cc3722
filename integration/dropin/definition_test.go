package dropin

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	"k8s.io/client-go/tools/cache"

	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/testenv"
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
					err = fmt.Errorf("the informer on %s differs from GET (-want +got):\n%s", version, diff)
				}
				return err
			})
		}
	}
}

func TestInformersLearnOfANewDefault(t *testing.T) {
	t.Parallel()
	s := startCrateServer(t)
	s.define(t)
	informers := []func(...string){s.inform(t, "v1"), s.inform(t, "v2")}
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

// Each version has a store of its own, and the second to open replaces nothing.
func TestCustomResourceWatchesResumeAfterARestart(t *testing.T) {
	t.Parallel()
	old := startCrateServer(t)
	old.define(t)
	from := fmt.Sprint("?watch=true&resourceVersion=", old.create(t, "v1", "seen", `{"size":1}`).revision(t))
	old.create(t, "v1", "missed", `{"size":2}`)
	old.stop()

	s := startCrateServerOn(t, old.proxy, old.webhook)
	for _, path := range []string{cratesV1, cratesV2} {
		s.await(t, path)
		s.watch(t, get(path+from)).expect(t, "ADDED missed")
	}
}
