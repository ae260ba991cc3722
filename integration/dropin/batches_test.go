package dropin

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/registry/generic/registry"
	"k8s.io/apiserver/pkg/registry/rest"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	featuregatetesting "k8s.io/component-base/featuregate/testing"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// These make a list of more than two batches in any format.
const batchedPods, batchedSize, longestBatch = 120, 25_000, 90

// seedBatches writes Pods whose text could be taken for parts of an envelope.
func seedBatches(etcd *testenv.Etcd) {
	r, pods := rand.New(rand.NewPCG(1, 0)), testenv.ManyPods("a", batchedPods, batchedSize)
	for i, pod := range pods {
		pod.Annotations["z"] = pick(r, lookalikes...) + pick(r, "", "\n- x\n\n", "\nitems: []\n")
		pod.ManagedFields = []metav1.ManagedFieldsEntry{{Manager: "test"}}
		testenv.SetLabels(fmt.Sprint("tenth=", i%10))(pod)
	}
	seedPods(etcd, pods)
}

// startBatched returns a server that has those Pods in its cache, and has listed nothing.
func startBatched(t *testing.T, changes ...func(*podSetup)) *podServer {
	etcd := testenv.StartEtcd(t)
	seedBatches(etcd)
	s := startPods(t, crowsnest, etcd.Transport(), changes...)
	s.await(t, "/readyz")
	return s
}

// everyFormat returns a request for each kind of body. Their paths are the start of a query.
func everyFormat() (all []request) {
	const yaml, table = runtime.ContentTypeYAML, ";as=Table;g=meta.k8s.io;v="
	for i, r := range []request{
		{}, {accept: runtime.ContentTypeProtobuf + ",application/json"}, {accept: yaml}, {accept: runtime.ContentTypeCBOR},
		{path: "pretty=true&"}, {accept: "application/json;pretty=1"}, {path: "pretty=true&", accept: asTable},
		{accept: asTable}, {accept: asTable + dropManagedFields}, {accept: runtime.ContentTypeJSON + table + "v1beta1"}, {accept: yaml + table + "v1"},
		{accept: asTable, path: "includeObject=None&"}, {accept: asTable, path: "includeObject=Object&"},
		{accept: yaml + asMetadataList}, {accept: runtime.ContentTypeCBOR + asMetadataList},
		{accept: runtime.ContentTypeProtobuf + asMetadataList + "beta1"},
	} {
		r.method, r.gzip = http.MethodGet, i%2 == 1
		all = append(all, r)
	}
	return all
}

func withEveryFormat(t *testing.T) {
	featuregatetesting.SetFeatureGateDuringTest(t, utilfeature.DefaultFeatureGate, features.CBORServingAndStorage, true)
	featuregatetesting.SetFeatureGateDuringTest(t, utilfeature.DefaultFeatureGate, features.ManagedFieldsOptOut, true)
}

func (s *server) expectNoneRepeated(t *testing.T) {
	t.Helper()
	expect.Equal(t, "lists that started over", s.scrape(t).sum(`crowsnest_shared_reads_total{.*outcome="repeated"`), 0)
}

// tabler changes the Tables of a store.
type tabler struct {
	rest.TableConvertor
	change func(*metav1.Table)
}

func (c tabler) ConvertToTable(ctx context.Context, obj, options runtime.Object) (*metav1.Table, error) {
	table, err := c.TableConvertor.ConvertToTable(ctx, obj, options)
	c.change(table)
	return table, err
}

func withTables(change func(*metav1.Table)) func(*podSetup) {
	return func(s *podSetup) {
		s.registry = func(store *registry.Store) rest.Storage {
			store.TableConvertor = tabler{store.TableConvertor, change}
			return store
		}
	}
}

// TestEveryListIsSentInBatches compares each format with stock's, wherever the objects come from.
func TestEveryListIsSentInBatches(t *testing.T) {
	if delegated(t) {
		return
	}
	withEveryFormat(t)
	etcd := testenv.StartEtcd(t)
	seedBatches(etcd)
	old := fmt.Sprint("resourceVersionMatch=Exact&resourceVersion=", etcd.Revision())
	seedPods(etcd, testenv.ManyPods("a", 10, 10))
	theirs := startPods(t, stock, etcd.Transport()).filled(t)

	filling := testenv.StartProxy(t, etcd.Members[0])
	defer filling.HoldNewWatches()()
	for name, c := range map[string]struct {
		proxy   *testenv.Proxy
		cached  bool
		queries []string
	}{
		"from the cache":       {cached: true, queries: []string{"", "limit=100&labelSelector=tenth!%3D3"}},
		"from before the fill": {cached: true, queries: []string{old}},
		"during the fill":      {cached: true, proxy: filling, queries: []string{"limit=115"}},
		"without a cache":      {queries: []string{"labelSelector=tenth!%3D3"}},
	} {
		t.Run(name, func(t *testing.T) {
			converted, transport := &conversions{}, etcd.Transport()
			if c.proxy != nil {
				transport = c.proxy.Transport()
			}
			ours := startPods(t, crowsnest, transport, converted.install, func(s *podSetup) { s.etcd.EnableWatchCache = c.cached },
				withTables(func(table *metav1.Table) { converted.noteList(len(table.Rows)) }))
			if c.proxy == nil {
				ours.await(t, "/readyz")
			}
			for _, query := range c.queries {
				for _, r := range everyFormat() {
					r.path = allPods + "?" + r.path + query
					expectSame(t, r, ours.must(t, r), theirs.must(t, r))
				}
			}
			expect.AtMost(t, "objects that were encoded at once", converted.longestList.Load(), longestBatch)
			ours.expectNoneRepeated(t)
			expect.Equal(t, "bytes on loan", ours.cache.Status().Memory.Decoded, 0)
		})
	}
}

func TestCustomResourcesAreSentInBatches(t *testing.T) {
	if delegated(t) {
		return
	}
	withEveryFormat(t)
	w, r := startCrateTwins(t), rand.New(rand.NewPCG(1, 0))
	for i := range 50 {
		w.shared.must(t, w.write(r, i, batchedSize))
	}
	// Without a column of ages, two Tables are equal.
	w.shared.must(t, request{method: http.MethodPatch, path: definition, contentType: "application/json-patch+json",
		body: `[{"op":"add","path":"/spec/versions/0/additionalPrinterColumns","value":[{"name":"Size","type":"integer","jsonPath":".spec.size"}]}]`})
	for _, s := range []*server{w.shared, w.ordinary} {
		s.awaitBody(t, request{path: cratesV1, accept: asTable}, `"name":"Size"`)
	}
	for _, req := range everyFormat() {
		req.path = w.collection("") + "?" + req.path
		w.compare(req)
	}
	w.shared.awaitSum(t, `apiserver_request_total{.*resource="crates",scope="cluster".*verb="LIST"`, float64(2*len(everyFormat())))
	w.shared.expectNoneRepeated(t)
}

func (s *server) awaitBody(t *testing.T, r request, part string) {
	t.Helper()
	testenv.Eventually(t, func() error {
		a, err := s.do(t.Context(), r)
		if err == nil && !strings.Contains(a.String(), part) {
			err = fmt.Errorf("no %s in %.200v", part, a)
		}
		return err
	})
}

func TestATableKeepsOnlyTheMetadataOfItsRows(t *testing.T) {
	if delegated(t) {
		return
	}
	s := startBatched(t)
	for _, r := range []request{get(allPods + "?pretty=true"), {path: allPods, accept: runtime.ContentTypeYAML}} {
		s.must(t, r)
		expect.Equal(t, "bytes kept", s.cache.Status().Memory.Shared, 0)
	}
	for age := range int64(2) {
		s.age.Store(age)
		rows := decode[metav1.Table](t, s.must(t, request{path: allPods, accept: asTable}).Body).Rows
		expect.Equal(t, "the last row", fmt.Sprint(rows[batchedPods-1].Cells), fmt.Sprint([]any{"pod-00119", "", age}))
		expect.Equal(t, "objects encoded to be kept", s.scrape(t).sum(`crowsnest_shared_objects_total{action="encoded"`), batchedPods)
	}
}

func TestUnusualTablesAreAsOnStock(t *testing.T) {
	t.Parallel()
	etcd := testenv.StartEtcd(t)
	seedBatches(etcd)
	nameOf := func(row metav1.TableRow) string { return row.Object.Object.(*example.Pod).Name }
	eachRow := func(change func(*metav1.TableRow)) func(*metav1.Table) {
		return func(table *metav1.Table) {
			for i := range table.Rows {
				change(&table.Rows[i])
			}
		}
	}
	for name, change := range map[string]func(*metav1.Table){
		"sorts by the last digit": func(table *metav1.Table) {
			slices.SortStableFunc(table.Rows, func(a, b metav1.TableRow) int { return strings.Compare(nameOf(a)[8:], nameOf(b)[8:]) })
		},
		"leaves out one row": func(table *metav1.Table) {
			table.Rows = slices.DeleteFunc(table.Rows, func(row metav1.TableRow) bool { return nameOf(row) == "pod-00100" })
		},
		"has a column for each count": func(table *metav1.Table) { table.ColumnDefinitions[0].Priority = int32(len(table.Rows)) },
		"shows no names":              eachRow(func(row *metav1.TableRow) { row.Cells[0] = "?" }),
		"edits its objects": eachRow(func(row *metav1.TableRow) {
			pod := row.Object.Object.(*example.Pod).DeepCopy()
			pod.Labels, row.Object.Object = nil, pod
		}),
	} {
		t.Run(name, func(t *testing.T) {
			theirs, ours := startPods(t, stock, etcd.Transport(), withTables(change)).filled(t), startPods(t, crowsnest, etcd.Transport(), withTables(change)).filled(t)
			r := request{path: allPods, accept: asTable, gzip: true}
			expectSame(t, r, ours.must(t, r), theirs.must(t, r))
			expect.Equal(t, "sharing stopped", ours.cache.Status().Resources[0].SharingStopped, false)
		})
	}
}

// A Table that hangs must not keep its turn.
func TestAHangingBatchHoldsUpNoOtherList(t *testing.T) {
	t.Parallel()
	etcd, hanging, release := testenv.StartEtcd(t), make(chan struct{}, 100), make(chan struct{})
	seedBatches(etcd)
	s := startPods(t, crowsnest, etcd.Transport(), withTables(func(table *metav1.Table) {
		if len(table.Rows) > 10 {
			hanging <- struct{}{}
			<-release
		}
	})).filled(t)
	var clients sync.WaitGroup
	defer clients.Wait()
	defer close(release)
	for range cores() {
		clients.Go(func() { _, _ = s.do(t.Context(), request{path: allPods, accept: asTable}) })
		<-hanging
	}
	expect.Equal(t, "items", len(itemsOf(t, s.must(t, get(allPods+"?pretty=true")))), batchedPods)
}

// A list in the place of a cache that lags decodes only what has changed, and uses the bytes that are kept.
func TestALaggingCacheKeepsListsCheap(t *testing.T) {
	t.Parallel()
	etcd, converted, codec := testenv.StartEtcd(t), &conversions{}, &testenv.Codec{}
	seedBatches(etcd)
	proxy := testenv.StartProxy(t, etcd.Members[0])
	s := startPods(t, crowsnest, proxy.Transport(), converted.install, withCache(checkEvery(1<<30), cacher.WithMaxFallbackScans(1), impatient), func(s *podSetup) {
		codec.Codec, s.etcd.StorageConfig.Codec = s.etcd.StorageConfig.Codec, codec
	}).filled(t)
	theirs := startPods(t, stock, etcd.Transport()).filled(t)
	defer proxy.HoldWatches()()
	const changed = 3
	seedPods(etcd, testenv.ManyPods("a", changed, 10))
	// Stock serves a revision as soon as it has applied the first of its keys.
	etcd.WriteElsewhere(1)

	lists := []request{zipped(allPods), get(allPods), get(allPods + "?labelSelector=tenth!%3D5"),
		zipped(fmt.Sprint(allPods, "?resourceVersionMatch=Exact&resourceVersion=", etcd.Revision()))}
	decodes := codec.Decodes.Load()
	encodes := converted.during(func() {
		var clients sync.WaitGroup
		for _, r := range slices.Concat(lists, lists) {
			want := theirs.must(t, r)
			clients.Go(func() {
				got, err := s.do(t.Context(), r)
				if expectSame(t, r, got, want); err != nil {
					t.Error(err)
				}
			})
		}
		clients.Wait()
	})
	expect.Equal(t, "objects decoded", int(codec.Decodes.Load()-decodes), 2*len(lists)*changed)
	expect.AtMost(t, "objects encoded", encodes, 2*2*len(lists)*changed) // to measure, and to send
}

// https://github.com/kubernetes/kubernetes/issues/68508
func TestAListOutlivesItsVersion(t *testing.T) {
	t.Parallel()
	s, count := startLadenCrateServer(t)
	var bodies []io.ReadCloser
	for _, r := range []request{get(cratesV1), get(cratesV1 + "?pretty=true"), {path: cratesV1 + "?includeObject=Object", accept: asTable}} {
		_, body, err := s.send(t.Context(), r)
		expect.NoError(t, err)
		defer func() { _ = body.Close() }()
		bodies = append(bodies, body)
	}
	s.must(t, request{method: http.MethodPatch, path: definition, contentType: "application/json-patch+json", body: `[{"op":"replace","path":"/spec/versions/0/served","value":false}]`})
	s.awaitBody(t, get(cratesV1+"?labelSelector=none"), "404")
	for _, body := range bodies {
		text, err := io.ReadAll(body)
		expect.NoError(t, err)
		list := decode[struct{ Items, Rows []struct{} }](t, string(text))
		expect.Equal(t, "items", len(list.Items)+len(list.Rows), count)
	}
}

func TestTheDeletionOfADefinitionDecodesNoList(t *testing.T) {
	if delegated(t) {
		return
	}
	s := startCrateServer(t)
	s.define(t)
	for i := range 5 {
		s.create(t, "v1", fmt.Sprint("crate-", i), `{}`)
	}
	const lent = `crowsnest_form_lookups_total{.*kind="decoded",resource="crates"`
	before := s.scrape(t).sum(lent)
	s.must(t, request{method: http.MethodDelete, path: definition})
	s.awaitBody(t, get(definition), "InstanceDeletionCompleted")
	expect.Equal(t, "objects left", len(itemsOf(t, s.must(t, get(cratesV1)))), 0)
	expect.Equal(t, "objects decoded", s.scrape(t).sum(lent), before)
}
