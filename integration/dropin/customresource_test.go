package dropin

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"
	"weak"

	apiextensions "k8s.io/apiextensions-apiserver/pkg/cmd/server/options"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	genericapiserver "k8s.io/apiserver/pkg/server"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

const (
	crateGroup  = "cargo.example.com"
	definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
	definition  = definitions + "/crates." + crateGroup
	cratesV1    = "/apis/" + crateGroup + "/v1/namespaces/a/crates"
	cratesV2    = "/apis/" + crateGroup + "/v2/namespaces/a/crates"
)

// crateDefinition takes the webhook's URL and CA bundle. Its finalizer lets the test say when a
// deleted definition goes away.
const crateDefinition = `
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: crates.cargo.example.com, finalizers: [example.com/hold]}
spec:
  group: cargo.example.com
  scope: Namespaced
  names: {plural: crates, kind: Crate}
  conversion:
    strategy: Webhook
    webhook: {conversionReviewVersions: [v1], clientConfig: {url: %q, caBundle: %q}}
  versions:
  - name: v1
    served: true
    storage: true
    selectableFields: [{jsonPath: .spec.size}]
    schema:
      openAPIV3Schema:
        type: object
        properties:
          spec:
            type: object
            properties:
              size: {type: integer}
              color: {type: string, default: brown}
              extra: {type: object, x-kubernetes-preserve-unknown-fields: true}
  - name: v2
    served: true
    storage: false
    selectableFields: [{jsonPath: .spec.volume}]
    schema:
      openAPIV3Schema:
        type: object
        properties:
          spec:
            type: object
            properties:
              volume: {type: integer}
              color: {type: string}
              extra: {type: object, x-kubernetes-preserve-unknown-fields: true}
`

// crateServer is apiextensions-apiserver on Crowsnest.
type crateServer struct {
	*server
	cache   *cacher.Cacher
	proxy   *testenv.Proxy
	webhook *webhook
}

func startCrateServer(t *testing.T) *crateServer {
	return startCrateServerOn(t, testenv.StartProxy(t, testenv.StartEtcd(t).Members[0]), startWebhook(t))
}

func startCrateServerOn(t *testing.T, proxy *testenv.Proxy, webhook *webhook, opts ...cacher.Option) *crateServer {
	s := &crateServer{proxy: proxy, webhook: webhook}
	registerGlobals()
	o := apiextensions.NewCustomResourceDefinitionsServerOptions(io.Discard, io.Discard)
	withoutCluster(t, o.RecommendedOptions, s.proxy.Endpoint())
	expect.NoError(t, o.Complete())
	expect.NoError(t, o.Validate())
	config, err := o.Config()
	expect.NoError(t, err)
	// It holds only the informer that finds webhooks behind Services.
	config.GenericConfig.SharedInformerFactory = nil
	// Some tests leave a list unread while they wait for a new storage to fill.
	config.GenericConfig.RequestTimeout = 5 * testenv.Timeout

	s.cache, err = cacher.Install(&config.GenericConfig.Config, append(opts, func(s *settings.Settings) { s.EncodedIdle = 200 * time.Millisecond })...)
	expect.NoError(t, err)
	config.ExtraConfig.CRDRESTOptionsGetter = s.cache.Wrap(config.ExtraConfig.CRDRESTOptionsGetter)

	extensions, err := config.Complete().New(genericapiserver.NewEmptyDelegate())
	expect.NoError(t, err)
	s.server = run(t, extensions.GenericAPIServer)
	return s
}

// TestCustomResources follows one definition from its creation to its deletion.
func TestCustomResources(t *testing.T) {
	if delegated(t) {
		return
	}
	s := startCrateServer(t)
	s.await(t, definitions)
	goroutines := restingGoroutines(t)

	s.must(t, request{method: http.MethodPost, path: definitions, contentType: "application/yaml",
		body: fmt.Sprintf(crateDefinition, s.webhook.URL, base64.StdEncoding.EncodeToString(s.webhook.caBundle()))})
	s.await(t, cratesV1)
	s.await(t, cratesV2)
	s.expectStores(t, 2)
	resource, err := s.cache.Resource(schema.GroupResource{Group: crateGroup, Resource: "crates"})
	expect.NoError(t, err)
	firstStore := weak.Make((*byte)(reflect.ValueOf(resource.Storage).UnsafePointer()))

	for _, step := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"conversion, defaulting and pruning", s.testVersions},
		{"selectable fields", s.testSelectableFields},
		{"dropped forms come back without the webhook", s.testDroppedForms},
		{"definition changed under open watches", s.testChange},
		{"definition deleted under open watches", s.testDeletion},
	} {
		if !t.Run(step.name, step.run) {
			return
		}
	}

	s.expectStores(t, 0)
	testenv.Eventually(t, func() error {
		runtime.GC()
		switch now, series := libraryGoroutines(), s.scrape(t).named(`crowsnest_.*resource="crates"`); {
		case len(now) > goroutines:
			return fmt.Errorf("%d goroutines before the definition, and now:\n%s", goroutines, strings.Join(now, "\n\n"))
		case s.proxy.Counts().WatchStreams > restingStreams:
			return fmt.Errorf("%d streams from etcd, want %d", s.proxy.Counts().WatchStreams, restingStreams)
		case len(series) > 0:
			return fmt.Errorf("series left: %v", series)
		case firstStore.Value() != nil:
			return fmt.Errorf("a destroyed store is still reachable")
		}
		return nil
	})
}

func (s *crateServer) expectStores(t *testing.T, n int) {
	t.Helper()
	testenv.Eventually(t, func() error {
		stores := slices.DeleteFunc(s.cache.Status().Resources, func(r cacher.ResourceStatus) bool { return r.Group != crateGroup })
		if len(stores) != n || slices.ContainsFunc(stores, func(r cacher.ResourceStatus) bool { return r.State != cacher.StateReady }) {
			return fmt.Errorf("want %d ready stores, got %+v", n, stores)
		}
		return nil
	})
}

func (s *crateServer) create(t *testing.T, version, name, spec string) answer {
	t.Helper()
	return s.must(t, request{
		method: http.MethodPost, path: "/apis/" + crateGroup + "/" + version + "/namespaces/a/crates", contentType: "application/json",
		body: fmt.Sprintf(`{"apiVersion":"%s/%s","kind":"Crate","metadata":{"name":%q},"spec":%s}`, crateGroup, version, name, spec),
	})
}

type crate struct {
	APIVersion string
	Spec       json.RawMessage
}

func (c crate) expect(t *testing.T, version, spec string) {
	t.Helper()
	if c.APIVersion != crateGroup+"/"+version || string(c.Spec) != spec {
		t.Errorf("got %s %s, want %s %s", c.APIVersion, c.Spec, version, spec)
	}
}

// awkward holds what a careless copy changes.
const awkward = `{"big":9007199254740993,"empty":{},"half":0.5,"list":[],"nothing":null}`

func (s *crateServer) testVersions(t *testing.T) {
	v1, v2 := s.watch(t, get(cratesV1+"?watch=true")), s.watch(t, get(cratesV2+"?watch=true"))
	s.create(t, "v1", "one", `{"size":1,"unknown":true,"extra":`+awkward+`}`)
	s.create(t, "v2", "two", `{"volume":2,"color":"red","size":7}`)
	for _, view := range []struct {
		version, path string
		watch         *stream
		specs         []string
	}{
		{"v1", cratesV1, v1, []string{`{"color":"brown","extra":` + awkward + `,"size":1}`, `{"color":"red","size":2}`}},
		{"v2", cratesV2, v2, []string{`{"color":"brown","extra":` + awkward + `,"volume":1}`, `{"color":"red","volume":2}`}},
	} {
		events := view.watch.expect(t, "ADDED one", "ADDED two")
		items := decode[struct{ Items []crate }](t, s.must(t, get(view.path)).Body).Items
		if len(items) != len(events) {
			t.Fatalf("listed %d crates", len(items))
		}
		for i, e := range events {
			objectOf[crate](t, e).expect(t, view.version, view.specs[i])
			items[i].expect(t, view.version, view.specs[i])
			decode[crate](t, s.must(t, get(view.path+"/"+e.meta.Name)).Body).expect(t, view.version, view.specs[i])
		}
	}
}

func (s *crateServer) testSelectableFields(t *testing.T) {
	var watches []*stream
	for _, path := range []string{cratesV1 + "?fieldSelector=spec.size%3D2", cratesV2 + "?fieldSelector=spec.volume%3D2"} {
		if items := decode[struct{ Items []crate }](t, s.must(t, get(path)).Body).Items; len(items) != 1 || !strings.Contains(string(items[0].Spec), "red") {
			t.Errorf("%s: got %s", path, items)
		}
		w := s.watch(t, get(path+"&watch=true&"+watchListArgs))
		w.expect(t, "ADDED two", "BOOKMARK")
		watches = append(watches, w)
	}
	s.must(t, mergePatch(cratesV2+"/one", `{"spec":{"volume":2}}`))
	s.must(t, mergePatch(cratesV1+"/two", `{"spec":{"size":3}}`))
	objectOf[crate](t, watches[0].expect(t, "ADDED one", "DELETED two")[1]).expect(t, "v1", `{"color":"red","size":2}`)
	objectOf[crate](t, watches[1].expect(t, "ADDED one", "DELETED two")[1]).expect(t, "v2", `{"color":"red","volume":2}`)

	a, err := s.do(t.Context(), get(cratesV2+"?fieldSelector=spec.size%3D2"))
	if expect.NoError(t, err); a.Head.Code != http.StatusBadRequest {
		t.Errorf("selecting by the other version's field: %v", a)
	}
}

// Crates are stored as v1, so each one in v2's cache came through the webhook.
func (s *crateServer) testDroppedForms(t *testing.T) {
	read := func() (texts []string) {
		for _, path := range []string{cratesV1, cratesV2} {
			// Neither an indented list nor a websocket is served from shared bytes.
			texts = append(texts, s.must(t, get(path+"?pretty=true")).Body, s.must(t, get(path+"/one")).Body)
			w := s.watch(t, request{path: path + "?watch=true", accept: "application/json", websocket: true})
			for _, e := range w.expect(t, "ADDED one", "ADDED two") {
				texts = append(texts, e.Text)
			}
			w.close()
		}
		return texts
	}
	lasting := s.cache.Status().Memory.Shared
	want := read()
	testenv.Eventually(t, func() error {
		if memory := s.cache.Status().Memory; memory.Decoded+memory.Frames > 0 || memory.Shared > lasting {
			return fmt.Errorf("forms are still held: %+v", memory)
		}
		return nil
	})
	calls, before := s.webhook.calls.Load(), s.scrape(t)
	if got := read(); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	if now := s.webhook.calls.Load(); calls == 0 || now != calls {
		t.Errorf("the webhook had %d calls before the forms were made again, and %d after", calls, now)
	}
	for _, kind := range []string{"decoded", "frame"} {
		misses := `crowsnest_form_lookups_total.*kind="` + kind + `",resource="crates",result="miss"`
		if n := s.scrape(t).sum(misses) - before.sum(misses); n < 4 {
			t.Errorf("%v %s forms were made again, want one for each crate and version", n, kind)
		}
	}
}

func (s *crateServer) testChange(t *testing.T) {
	from := fmt.Sprint("?watch=true&resourceVersion=", s.must(t, get(cratesV1)).revision(t))
	old := []*stream{s.watch(t, get(cratesV1+from)), s.watch(t, get(cratesV2+from))}
	s.must(t, request{method: http.MethodPatch, path: definition, contentType: "application/json-patch+json", body: `[
		{"op":"add","path":"/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/sealed","value":{"type":"boolean","default":true}},
		{"op":"add","path":"/spec/versions/1/schema/openAPIV3Schema/properties/spec/properties/sealed","value":{"type":"boolean"}}]`})
	for _, w := range old {
		w.expectEnd(t)
	}

	// A client that resumed would keep its objects without the default, so it has to list.
	s.create(t, "v1", "three", `{"size":3}`)
	s.expectStores(t, 2)
	for version, path := range map[string]string{"v1": cratesV1, "v2": cratesV2} {
		expect.Equal(t, "resuming on "+version, objectOf[metav1.Status](t, s.watch(t, get(path+from)).next(t)).Code, http.StatusGone)
	}
	objectOf[crate](t, s.watch(t, get(cratesV1+watchList)).expect(t, "ADDED one", "ADDED three")[1]).expect(t, "v1", `{"color":"brown","sealed":true,"size":3}`)
	objectOf[crate](t, s.watch(t, get(cratesV2+watchList)).expect(t, "ADDED one", "ADDED three")[1]).expect(t, "v2", `{"color":"brown","sealed":true,"volume":3}`)
	// What was stored before the change gets the new default too.
	decode[crate](t, s.must(t, get(cratesV2+"/two")).Body).expect(t, "v2", `{"color":"red","sealed":true,"volume":3}`)
}

func (s *crateServer) testDeletion(t *testing.T) {
	watches := []*stream{s.watch(t, get(cratesV1+"?watch=true")), s.watch(t, get(cratesV2+"?watch=true"))}
	s.must(t, request{method: http.MethodDelete, path: definition})
	for _, w := range watches {
		w.expect(t, "ADDED one", "ADDED three", "ADDED two", "DELETED one", "DELETED three", "DELETED two")
	}
	s.must(t, mergePatch(definition, `{"metadata":{"finalizers":null}}`))
	for _, w := range watches {
		w.expectEnd(t)
	}
	a, err := s.do(t.Context(), get(cratesV1))
	if expect.NoError(t, err); a.Head.Code != http.StatusNotFound {
		t.Errorf("listing after the deletion: %v", a)
	}
}
