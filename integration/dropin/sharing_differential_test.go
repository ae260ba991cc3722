package dropin

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/features"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	featuregatetesting "k8s.io/component-base/featuregate/testing"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

const (
	tinyBudget        = 64 << 10
	objectsPerTwin    = 120
	dropManagedFields = ";drop=metadata.managedFields"
)

// lookalikes could be taken for the envelope of a list, or for the end of an item.
var lookalikes = []string{
	`"items":[]`, `"items":null}` + "\n", `]}` + "\n", `},{`, `\`, `\"`, `\\"],"kind":"PodList"}`, "k8s\x00\x12\x00\x1a\x00\x22\x00", "<&>\u2028é", "",
}

// twins are two servers on one etcd. Only one of them shares bytes.
type twins struct {
	t                *testing.T
	etcd             *testenv.Etcd
	shared, ordinary *server
	// api and resource make the paths, and nodeField is a selectable field.
	api, resource, nodeField string
	// object returns the manifest of an object, less its metadata.
	object func(node int, text string) map[string]any
}

// TestSharedEqualsOrdinary compares every answer with that of a server that encodes it anew.
func TestSharedEqualsOrdinary(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*testing.T) *twins{
		"pods": func(t *testing.T) *twins { return startPodTwins(t) },
		"pods, encoded whole, in a tiny budget": func(t *testing.T) *twins {
			return startPodTwins(t, withCache(cacher.WithMemoryBudget(tinyBudget)), func(s *podSetup) { s.serializer = serializer.NewCodecFactory(s.scheme) })
		},
		"custom resources in a small budget": func(t *testing.T) *twins { return startCrateTwins(t, cacher.WithMemoryBudget(16*tinyBudget)) },
	} {
		t.Run(strings.NewReplacer(",", "", " ", "_").Replace(name), func(t *testing.T) {
			if delegated(t) {
				return
			}
			featuregatetesting.SetFeatureGateDuringTest(t, utilfeature.DefaultFeatureGate, features.ManagedFieldsOptOut, true)
			seed := uint64(1)
			if text := os.Getenv("CROWSNEST_TEST_SEED"); text != "" {
				var err error
				seed, err = strconv.ParseUint(text, 10, 64)
				expect.NoError(t, err)
			}
			t.Logf("seed %d", seed)
			start(t).run(rand.New(rand.NewPCG(seed, 0)))
		})
	}
}

func startPodTwins(t *testing.T, changes ...func(*podSetup)) *twins {
	etcd := testenv.StartEtcd(t)
	return &twins{
		t: t, etcd: etcd, api: podAPI, resource: "pods", nodeField: "spec.nodeName",
		shared:   startPods(t, crowsnest, etcd.Transport(), changes...).filled(t).server,
		ordinary: startPods(t, crowsnest, etcd.Transport(), append(changes, withCache(cacher.WithSharedBytes(false)))...).filled(t).server,
		object: func(node int, text string) map[string]any {
			return map[string]any{"apiVersion": example.GroupName + "/v1", "kind": "Pod",
				"spec": map[string]any{"nodeName": strconv.Itoa(node)}, "status": map[string]any{"message": text}}
		},
	}
}

func startCrateTwins(t *testing.T, opts ...cacher.Option) *twins {
	etcd, webhook := testenv.StartEtcd(t), startWebhook(t)
	proxy := testenv.StartProxy(t, etcd.Members[0])
	w := &twins{
		t: t, etcd: etcd, api: "/apis/" + crateGroup + "/v1", resource: "crates", nodeField: "spec.size",
		shared:   startCrateServerOn(t, proxy, webhook, opts...).server,
		ordinary: startCrateServerOn(t, proxy, webhook, cacher.WithSharedBytes(false)).server,
		object: func(node int, text string) map[string]any {
			return map[string]any{"apiVersion": crateGroup + "/v1", "kind": "Crate",
				"spec": map[string]any{"size": node, "extra": map[string]any{"items": []any{}, "text": text}}}
		},
	}
	// The second version would only add calls of the webhook.
	oneVersion, _, _ := strings.Cut(fmt.Sprintf(crateDefinition, webhook.URL, base64.StdEncoding.EncodeToString(webhook.caBundle())), "  - name: v2")
	w.shared.must(t, request{method: http.MethodPost, path: definitions, contentType: "application/yaml", body: oneVersion})
	w.shared.await(t, cratesV1)
	w.ordinary.await(t, cratesV1)
	return w
}

func (w *twins) collection(namespace string) string {
	if namespace == "" {
		return w.api + "/" + w.resource
	}
	return w.api + "/namespaces/" + namespace + "/" + w.resource
}

// write returns a request that creates or changes an object, with about size bytes of text.
func (w *twins) write(r *rand.Rand, i, size int) request {
	var text strings.Builder
	for text.Len() < size {
		fmt.Fprint(&text, pick(r, lookalikes...), r.IntN(1000))
	}
	object, name := w.object(r.IntN(4), text.String()), fmt.Sprint("object-", i)
	object["metadata"] = metav1.ObjectMeta{
		Name:        name,
		Labels:      map[string]string{"tier": pick(r, "front", "back", "middle")},
		Annotations: map[string]string{"items": pick(r, lookalikes...)},
	}
	body, err := json.Marshal(object)
	expect.NoError(w.t, err)
	return request{
		method: http.MethodPatch, path: w.collection(namespaces[i%len(namespaces)]) + "/" + name + "?fieldManager=test&force=true",
		contentType: "application/apply-patch+yaml", body: string(body),
	}
}

func (w *twins) churn(ctx context.Context, r *rand.Rand) error {
	i := r.IntN(objectsPerTwin)
	change := w.write(r, i, r.IntN(3000))
	if r.IntN(4) == 0 {
		change = request{method: http.MethodDelete, path: w.collection(namespaces[i%len(namespaces)]) + fmt.Sprint("/object-", i)}
	}
	a, err := w.shared.do(ctx, change)
	if err == nil && a.Head.Code >= http.StatusMultipleChoices && a.Head.Code != http.StatusNotFound {
		err = fmt.Errorf("%v: %v", change, a)
	}
	return err
}

// forms returns a request for each form, with no path.
func forms(metadata string) (all []request) {
	for _, mediaType := range []string{runtime.ContentTypeJSON, runtime.ContentTypeProtobuf} {
		for _, as := range []string{"", metadata} {
			for _, drop := range []string{"", dropManagedFields} {
				for _, gzip := range []bool{false, true} {
					// Custom resources go on to the second choice, unless only their metadata is wanted.
					all = append(all, request{method: http.MethodGet, accept: mediaType + as + drop + ",application/json", gzip: gzip})
				}
			}
		}
	}
	return all
}

func (w *twins) selections() []string {
	all := w.collection("") + "?"
	return []string{
		all, w.collection("a") + "?", w.collection("empty") + "?",
		all + "labelSelector=tier!%3Dback&", all + "labelSelector=none&", w.collection("b") + "?fieldSelector=" + w.nodeField + "%3D1&", all + shards[0] + "&",
	}
}

func (w *twins) run(r *rand.Rand) {
	t := w.t
	for i := range objectsPerTwin {
		w.shared.must(t, w.write(r, i, r.IntN(3000)))
	}
	var lists, watches []request
	for _, selection := range w.selections() {
		for _, form := range forms(asMetadataList) {
			form.path = selection
			lists = append(lists, form)
		}
		for _, form := range forms(asMetadata) {
			form.path = selection + watchList[1:]
			watches = append(watches, form)
		}
	}
	// Between writes, both servers are at etcd's revision.
	everything := slices.Concat(lists, watches)
	r.Shuffle(len(everything), func(i, j int) { everything[i], everything[j] = everything[j], everything[i] })
	for some := range slices.Chunk(everything, 8) {
		for range 3 {
			expect.NoError(t, w.churn(t.Context(), r))
		}
		var clients sync.WaitGroup
		for _, req := range some {
			if !strings.Contains(req.path, "watch") {
				req.path += pick(r, "", "", "limit=40", "limit=100", "limit=1000", "resourceVersionMatch=NotOlderThan&resourceVersion="+testenv.RV(w.etcd.Revision()))
			}
			clients.Go(func() { w.compare(req) })
		}
		clients.Wait()
	}

	// The same requests again meet the runs that earlier ones deflated, of which a few are now stale.
	for range 8 {
		for range 2 {
			expect.NoError(t, w.churn(t.Context(), r))
		}
		if size := w.compare(lists[1]); size <= 128<<10 {
			t.Errorf("a list of %d bytes is not compressed", size)
		}
		w.compare(watches[9])
	}

	// During writes, they are asked for one revision.
	writer := rand.New(rand.NewPCG(r.Uint64(), 0))
	stop := testenv.Repeat(t, 5*time.Millisecond, func(ctx context.Context) error { return w.churn(context.WithoutCancel(ctx), writer) })
	for _, limit := range []int{0, 0, 0, 0, 2, 7, 25, 64, objectsPerTwin - 1} {
		req := pick(r, lists[:len(forms(""))]...)
		req.path += fmt.Sprintf("limit=%d&resourceVersionMatch=Exact&resourceVersion=%d", limit, w.etcd.Revision())
		w.compare(req)
	}
	stop()

	// Nine objects of a megabyte are more than one stage.
	for i := range 9 {
		large := w.write(r, objectsPerTwin+i, 0)
		large.method, large.path, large.contentType = http.MethodPost, w.collection("a"), runtime.ContentTypeJSON
		large.body = strings.Replace(large.body, `"text":"`, `"text":"`+strings.Repeat("large ", 1<<20/6), 1)
		large.body = strings.Replace(large.body, `"message":"`, `"message":"`+strings.Repeat("large ", 1<<20/6), 1)
		w.shared.must(t, large)
	}
	for _, req := range []request{lists[0], lists[9], watches[1]} {
		if size := w.compare(req); size < 9<<20 {
			t.Errorf("%v has only %d bytes", req, size)
		}
	}

	// Two ordinary answers would be equal too.
	scraped := w.shared.scrape(t)
	reads := `crowsnest_shared_reads_total{.*resource="` + w.resource + `"`
	if all, shared := scraped.sum(reads), scraped.sum(`crowsnest_shared_reads_total{.*outcome="shared",resource="`+w.resource+`"`); shared < 200 || shared != all {
		t.Errorf("%v of %v reads were shared: %v", shared, all, scraped.named(reads))
	}
	expect.Equal(t, "what was given up", testenv.Logged("shar", "bytes"), nil)
}

// compare follows a list through its pages, and returns the size of the last.
func (w *twins) compare(r request) int {
	for {
		got, err := w.shared.read(w.t.Context(), r)
		want, wantErr := w.ordinary.read(w.t.Context(), r)
		if err != nil || wantErr != nil || want.Head.Code != http.StatusOK {
			w.t.Errorf("%v: shared: %v; ordinary: %.200v, %v", r, err, want, wantErr)
			return 0
		}
		expectSame(w.t, r, got, want)
		path, query, _ := strings.Cut(r.path, "?")
		values, _ := url.ParseQuery(query)
		if values.Get("limit") == "" || continueToken(want) == "" {
			return len(got.Body)
		}
		values.Del("resourceVersion")
		values.Del("resourceVersionMatch")
		values.Set("continue", continueToken(want))
		r.path = path + "?" + values.Encode()
	}
}

func continueToken(a answer) string {
	var list struct {
		Metadata metav1.ListMeta
	}
	if a.Head.ContentType == runtime.ContentTypeJSON {
		_ = json.Unmarshal([]byte(a.Body), &list) // a broken list has been reported
		return list.Metadata.Continue
	}
	var outer runtime.Unknown
	var inner metav1.PartialObjectMetadataList
	_ = outer.Unmarshal(bytes.TrimPrefix([]byte(a.Body), []byte("k8s\x00")))
	_ = inner.Unmarshal(outer.Raw)
	return inner.Continue
}

// The server compresses a list from one exact length on.
func TestSharedListsAreZippedFromTheSameLength(t *testing.T) {
	t.Parallel()
	w := startPodTwins(t)
	seedPods(w.etcd, testenv.ManyPods("a", 40, 2000))
	w.etcd.WriteElsewhere(10) // so that revisions keep their length
	for _, accept := range []string{runtime.ContentTypeJSON, runtime.ContentTypeProtobuf} {
		r := request{method: http.MethodGet, path: allPods, accept: accept, gzip: true}
		const threshold, padding = 128 << 10, 30_000
		seedPods(w.etcd, testenv.ManyPods("b", 1, padding))
		missing := threshold - w.compare(r)
		for extra, encoding := range []string{"", "gzip"} {
			seedPods(w.etcd, testenv.ManyPods("b", 1, padding+missing+extra))
			expect.Equal(t, "length", w.compare(r), threshold+extra)
			expect.Equal(t, "encoding", w.shared.must(t, r).Head.ContentEncoding, encoding)
		}
	}
}
