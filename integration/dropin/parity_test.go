package dropin

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/features"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	featuregatetesting "k8s.io/component-base/featuregate/testing"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

const asMetadata = ";as=PartialObjectMetadata;g=meta.k8s.io;v=v1"

var (
	formats = []string{
		runtime.ContentTypeJSON, runtime.ContentTypeProtobuf, runtime.ContentTypeCBOR, asTable,
		runtime.ContentTypeJSON + asMetadata, runtime.ContentTypeProtobuf + asMetadata,
	}
	namespaces = []string{"a", "a1", "b"}
	// selectors all match the Pod that ends a round.
	selectors = []string{
		"",
		"labelSelector=" + url.QueryEscape("tier=front"),
		"labelSelector=" + url.QueryEscape("tier in (front,back),!canary"),
		"labelSelector=" + url.QueryEscape("tier!=back"),
		"fieldSelector=" + url.QueryEscape("spec.nodeName=node-0"),
		"fieldSelector=" + url.QueryEscape("spec.nodeName!=node-1,metadata.namespace=a") + "&labelSelector=tier",
		"fieldSelector=" + url.QueryEscape("metadata.name=pod-0"),
	}
	shards = []string{
		"shardSelector=" + url.QueryEscape("shardRange(object.metadata.uid, '0x0000000000000000', '0x8000000000000000')"),
		"shardSelector=" + url.QueryEscape("shardRange(object.metadata.uid, '0x8000000000000000', '0x10000000000000000')"),
	}
)

const podsPerNamespace = 16

// TestSameAnswersAsStock sends one sequence of requests to two servers, each on its own etcd. The
// answers must be equal to the byte, revisions and continue tokens included. Where they are
// meant to differ, see TestDifferencesFromStock.
func TestSameAnswersAsStock(t *testing.T) {
	if delegated(t) {
		return
	}
	featuregatetesting.SetFeatureGateDuringTest(t, utilfeature.DefaultFeatureGate, features.CBORServingAndStorage, true)
	seed := uint64(1)
	if text := os.Getenv("CROWSNEST_TEST_SEED"); text != "" {
		var err error
		seed, err = strconv.ParseUint(text, 10, 64)
		expect.NoError(t, err)
	}
	t.Logf("seed %d", seed)
	p := &pair{
		t:     t,
		rand:  rand.New(rand.NewPCG(seed, 0)),
		stock: startPods(t, stock, testenv.StartEtcd(t).Transport(), withLongHistory).filled(t),
		ours:  startPods(t, crowsnest, testenv.StartEtcd(t).Transport(), withLongHistory).filled(t),
		seen:  map[string]int{},
	}
	for _, namespace := range namespaces {
		for i := range podsPerNamespace {
			p.both(put(p.pod(namespace, fmt.Sprint("pod-", i))))
		}
	}
	p.settle()
	p.first = p.revision
	for round := range 3 {
		watches := p.openWatches()
		for range 80 {
			pick(p.rand, p.write, p.write, p.write, p.get, p.list, p.page)()
		}
		p.endRound(round)
		for _, w := range watches {
			p.compareEvents(w)
		}
	}

	// Equal refusals of everything would prove nothing.
	for _, kind := range []string{
		"200", "201", "404", "409", "continued", "gzip", "shardInfo", "remainingItemCount", "deletionTimestamp", "managedFields",
		runtime.ContentTypeJSON, runtime.ContentTypeProtobuf, runtime.ContentTypeCBOR, "Table", "PartialObjectMetadataList",
		"watch 101", "watch gzip", "watch application/cbor-seq", "ADDED", "MODIFIED", "DELETED", "BOOKMARK",
	} {
		if p.seen[kind] == 0 {
			t.Errorf("no answer had %s", kind)
		}
	}
}

// pair drives two servers in step.
type pair struct {
	t           *testing.T
	rand        *rand.Rand
	stock, ours *podServer
	// Revisions from first to revision are in both caches.
	first, revision int64
	seen            map[string]int
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func (p *pair) both(r request) answer {
	p.t.Helper()
	want, err := p.stock.do(p.t.Context(), r)
	expect.NoError(p.t, err)
	got, err := p.ours.do(p.t.Context(), r)
	expect.NoError(p.t, err)
	if got != want {
		p.t.Errorf("%v (-stock +crowsnest):\n%.3000s", r, cmp.Diff(want, got))
	}
	p.seen[strconv.Itoa(got.Head.Code)]++
	if got.Head.Code == http.StatusOK {
		p.seen[strings.Split(got.Head.ContentType, ";")[0]]++
		p.seen[got.Head.ContentEncoding]++
		for _, word := range []string{"shardInfo", "remainingItemCount", "deletionTimestamp", "managedFields", "Table", "PartialObjectMetadataList"} {
			if strings.Contains(got.Body, word) {
				p.seen[word]++
			}
		}
	}
	return got
}

// settle brings both caches up to date, so that a read that may be stale has one right answer.
func (p *pair) settle() {
	p.revision = p.both(get(podsIn("empty"))).revision(p.t)
}

func (p *pair) pastRevision() int64 { return p.first + p.rand.Int64N(p.revision-p.first+1) }

func (p *pair) name() (namespace, name string) {
	return pick(p.rand, namespaces...), fmt.Sprint("pod-", p.rand.IntN(podsPerNamespace+2))
}

// pod is large enough for a full list to be worth compressing.
func (p *pair) pod(namespace, name string) *examplev1.Pod {
	pod := newPod(namespace, name, 3000+p.rand.IntN(1000))
	pod.Labels = pick(p.rand, nil, map[string]string{"tier": "front"}, map[string]string{"tier": "back"}, map[string]string{"tier": "front", "canary": ""})
	pod.Spec.NodeName = pick(p.rand, "", "node-0", "node-1")
	pod.Spec.ActiveDeadlineSeconds = pick(p.rand, nil, new(int64(0)), new(int64(1<<53+1)))
	pod.Annotations = pick(p.rand, nil, map[string]string{"note": "<é\u2028\"\x00>"})
	if name != "pod-0" {
		pod.Finalizers = pick(p.rand, nil, nil, []string{"example.com/hold"})
	}
	return pod
}

func (p *pair) write() {
	pod := p.pod(p.name())
	path, r := podPath(pod.Namespace, pod.Name), put(pod)
	switch p.rand.IntN(12) {
	case 0, 1:
		r.method, r.path = http.MethodPost, podsIn(pod.Namespace)
	case 2:
		p.both(r) // which makes the next one a no-op
	case 3:
		pod.ResourceVersion = strconv.FormatInt(p.pastRevision(), 10)
		r = put(pod)
	case 4:
		r.path += "?dryRun=All"
	case 5:
		r.method, r.contentType, r.path = http.MethodPatch, "application/apply-patch+yaml", path+"?fieldManager=applier&force="+pick(p.rand, "true", "true", "false")
	case 6:
		r = mergePatch(path, `{"metadata":{"finalizers":null}}`)
	case 7, 8:
		r = mergePatch(path, fmt.Sprintf(`{"metadata":{"labels":{"tier":%s}}}`, pick(p.rand, `"front"`, `"back"`, "null")))
	case 9, 10:
		r = request{method: http.MethodDelete, path: path, contentType: runtime.ContentTypeJSON,
			body: pick(p.rand, "", "", "", `{"preconditions":{"uid":"other"}}`, `{"preconditions":{"resourceVersion":"1"}}`)}
	case 11:
		r = request{method: http.MethodDelete, path: podsIn(pod.Namespace) + "?labelSelector=canary&fieldSelector=spec.nodeName%3Dnode-1"}
	}
	r.accept = pick(p.rand, formats[:3]...)
	p.both(r)
}

func (p *pair) get() {
	p.settle()
	r := get(podPath(p.name()) + "?resourceVersion=" + pick(p.rand, "", "0", strconv.FormatInt(p.pastRevision(), 10)))
	r.accept = pick(p.rand, formats...)
	p.both(r)
}

func (p *pair) collection() string {
	return pick(p.rand, allPods, allPods, podsIn("a")) + "?" + pick(p.rand, "", pick(p.rand, selectors...)) + "&" + pick(p.rand, "", "", pick(p.rand, shards...))
}

func (p *pair) listMode() string {
	past := fmt.Sprint("&resourceVersion=", p.pastRevision())
	return pick(p.rand, "", "&resourceVersion=0", past, past+"&resourceVersionMatch=NotOlderThan", past+"&resourceVersionMatch=Exact")
}

func (p *pair) listInSomeFormat(path string) {
	r := get(path)
	r.accept = strings.Replace(pick(p.rand, formats...), "PartialObjectMetadata", "PartialObjectMetadataList", 1)
	r.gzip = pick(p.rand, true, false)
	p.both(r)
}

func (p *pair) list() {
	p.settle()
	p.listInSomeFormat(p.collection() + p.listMode())
	p.both(request{method: http.MethodGet, path: allPods + "?" + p.listMode(), gzip: true})
}

// page follows continue tokens, and changes the collection meanwhile.
func (p *pair) page() {
	p.settle()
	base := fmt.Sprint(p.collection(), "&limit=", pick(p.rand, 1, 7, 7, 16, 100))
	path := base + p.listMode()
	for range 5 {
		p.listInSomeFormat(path)
		token := p.both(get(path)).listMeta(p.t).Continue
		if token == "" {
			return
		}
		p.write()
		p.seen["continued"]++
		path = base + "&continue=" + token
	}
}

// twinWatch is one request, open on both servers.
type twinWatch struct {
	request     request
	stock, ours *stream
}

// openWatches opens each kind of watch in each format.
func (p *pair) openWatches() (watches []twinWatch) {
	p.both(put(lastPod(-1)))
	p.settle()
	// Only a shard with the last Pod of the round lets a watch know when to stop.
	shard := shards[0]
	if !strings.Contains(p.both(get(allPods+"?"+shard)).Body, `"uid":"a.pod-0"`) {
		shard = shards[1]
	}
	past := fmt.Sprint("resourceVersion=", p.pastRevision())
	for _, start := range []string{
		"", "resourceVersion=0", past, past + "&allowWatchBookmarks=true",
		watchListArgs, watchListArgs + "&" + past, watchListArgs + "&resourceVersion=0",
		"sendInitialEvents=false&resourceVersionMatch=NotOlderThan", "sendInitialEvents=false&resourceVersionMatch=NotOlderThan&" + past,
	} {
		for _, format := range formats {
			r := get(strings.Join([]string{pick(p.rand, allPods, podsIn("a")) + "?watch=true", start, pick(p.rand, selectors...), pick(p.rand, "", "", shard)}, "&"))
			r.accept, r.gzip = format, pick(p.rand, true, false)
			r.websocket = p.rand.IntN(4) == 0
			if format == asTable {
				r.path += "&includeObject=" + pick(p.rand, "None", "Metadata", "Object")
			}
			w := twinWatch{r, p.stock.watch(p.t, r), p.ours.watch(p.t, r)}
			if w.stock.head != w.ours.head {
				p.t.Errorf("%v: stock %+v, crowsnest %+v", r, w.stock.head, w.ours.head)
			}
			for _, kind := range []string{strconv.Itoa(w.ours.head.Code), w.ours.head.ContentEncoding, w.ours.head.ContentType} {
				p.seen["watch "+kind]++
			}
			watches = append(watches, w)
		}
	}
	return watches
}

// lastPod matches every selector.
func lastPod(round int) *examplev1.Pod {
	pod := newPod("a", "pod-0", 0)
	pod.Labels, pod.Spec.NodeName = map[string]string{"tier": "front", "round": fmt.Sprint("r", round)}, "node-0"
	return pod
}

func (p *pair) endRound(round int) {
	p.revision = p.both(put(lastPod(round))).revision(p.t)
}

func (p *pair) compareEvents(w twinWatch) {
	p.t.Helper()
	readRound := func(s *stream) (events []event) {
		defer s.close()
		for {
			e, err := s.read()
			if err != nil {
				p.t.Fatalf("%v: after %d events: %v", w.request, len(events), err)
			}
			if events = append(events, e); e.Type == watch.Error || e.meta.ResourceVersion == strconv.FormatInt(p.revision, 10) {
				return events
			}
		}
	}
	want, got := readRound(w.stock), readRound(w.ours)
	if diff := cmp.Diff(want, got, cmpopts.IgnoreUnexported(event{})); diff != "" {
		p.t.Errorf("%v (-stock +crowsnest):\n%.3000s", w.request, diff)
	}
	for _, e := range got {
		p.seen[string(e.Type)]++
	}
}
