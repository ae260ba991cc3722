package conformance

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/apiserver/pkg/storage/value/compression"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

var deflate = compression.Rule{Algorithm: compression.AlgorithmDeflate, MinSize: 1024}

type storedPair struct {
	Key   string
	Value []byte
}

// onlyPair returns the one key written to etcd after a revision, and its value, decrypted because nonces differ.
func onlyPair(t *testing.T, etcd *testenv.Etcd, after int64, encryption value.Transformer) storedPair {
	t.Helper()
	resp, err := etcd.Client.Get(t.Context(), "", clientv3.WithFromKey())
	expect.NoError(t, err)
	resp.Kvs = slices.DeleteFunc(resp.Kvs, func(kv *mvccpb.KeyValue) bool { return kv.ModRevision <= after })
	if len(resp.Kvs) != 1 {
		t.Fatalf("etcd holds %d keys, want 1", len(resp.Kvs))
	}
	kv := resp.Kvs[0]
	if encryption != nil {
		kv.Value, _, err = encryption.TransformFromStorage(t.Context(), kv.Value, value.DefaultContext(kv.Key))
		expect.NoError(t, err)
	}
	return storedPair{string(kv.Key), kv.Value}
}

func TestSameBytesAsStock(t *testing.T) {
	const padding = 8 << 10
	formats := []struct {
		name, prefix        string
		codec               runtime.Codec
		encrypt, compressed bool
	}{
		{name: "protobuf", prefix: "/registry", codec: testenv.ProtobufCodec},
		{name: "JSON", prefix: "", codec: testenv.JSONCodec},
		{name: "encrypted", prefix: "registry/", codec: testenv.ProtobufCodec, encrypt: true},
		{name: "compressed", prefix: "/", codec: testenv.JSONCodec, compressed: true},
		{name: "compressed and encrypted", prefix: "/a/b/", codec: testenv.ProtobufCodec, encrypt: true, compressed: true},
	}
	onBothLayers(t, func(t *testing.T, l layer) {
		etcd := testenv.StartEtcd(t)
		pristine := etcd.Revision()
		for _, format := range formats {
			t.Run(format.name, func(t *testing.T) {
				pods := testenv.Pods(etcd.Transport())
				pods.Config.Prefix, pods.Config.Codec = format.prefix, format.codec
				if format.encrypt {
					pods.Config.Transformer = testenv.Encryption(t, "k1")
				}
				// A replica that does not compress must still read what the others do.
				readOnly := *pods
				if format.compressed {
					pods.Config.CompressionRule = deflate
				}

				write := func(writer, reader *testenv.Store) (stored []storedPair) {
					stream := reader.MustWatch(t, testenv.From(etcd.Revision()))
					pod := testenv.ManyPods("ns", 1, padding)[0]
					id := testenv.ID(pod)
					created := writer.MustCreate(t, pod)
					stored = append(stored, onlyPair(t, etcd, pristine, pods.Config.Transformer))
					stream.Expect(t, watch.Added, created)

					updated := writer.MustUpdate(t, id, testenv.Touch)
					stored = append(stored, onlyPair(t, etcd, pristine, pods.Config.Transformer))
					stream.Expect(t, watch.Modified, updated)
					got, err := reader.GetPod(t.Context(), id, "")
					expect.NoError(t, err)
					expect.Equal(t, "object", got, updated)
					expect.Equal(t, "list", reader.MustList(t, testenv.Query{}).Items, []example.Pod{*updated})
					reader.MustDelete(t, id)
					return stored
				}
				ours := write(l.open(t, pods), l.stock(t, &readOnly))
				stock := write(l.stock(t, pods), l.open(t, &readOnly))
				expect.Equal(t, "what we store beside what stock does", ours, stock)
				if size := len(ours[0].Value); (size < padding) != format.compressed {
					t.Errorf("an object of over %d bytes is stored in %d", padding, size)
				}
			})
		}
	})
}

func TestSamePagesAsStock(t *testing.T) {
	onBothLayers(t, func(t *testing.T, l layer) {
		etcd := testenv.StartEtcd(t)
		pods := testenv.Pods(etcd.Transport())
		pods.Config.CompactionInterval = time.Hour
		ours, stock := l.open(t, pods), testenv.OpenStockUncached(t, pods)
		for i := range 20 {
			ours.MustCreate(t, testenv.Pod(fmt.Sprintf("ns%d/pod-%02d", i%2, i), fmt.Sprint("third=", i%3 == 0)))
		}
		for _, q := range []testenv.Query{{Limit: 3}, {Limit: 4, Namespace: "ns1"}, {Limit: 2, Labels: "third!=true"}} {
			// With equal tokens, each store goes on from the other's.
			for more := true; more; more = q.Continue != "" {
				got, want := ours.MustList(t, q), stock.MustList(t, q)
				expect.Equal(t, fmt.Sprintf("page for %+v", q), got, want)
				q.Continue = want.Continue
				ours.MustUpdate(t, "ns1/pod-19", testenv.Touch)
			}
		}

		q := testenv.Query{Limit: 3}
		q.Continue = ours.MustList(t, q).Continue
		compacted := etcd.WriteElsewhere(1)
		ours.MustList(t, testenv.Query{})
		etcd.Compact(compacted)
		awaitCompaction(t, ours, compacted)
		_, ourErr := ours.ListPods(t.Context(), q)
		_, stockErr := stock.ListPods(t.Context(), q)
		expired := testenv.ExpectStatus(t, ourErr, http.StatusGone)
		expect.Equal(t, "answer to a compacted token", expired, testenv.ExpectStatus(t, stockErr, http.StatusGone))
		q.Continue = expired.Continue
		expect.Equal(t, "page for the token in that answer", ours.MustList(t, q), stock.MustList(t, q))
	})
}

func TestSameErrorsAsStock(t *testing.T) {
	errCallback := errors.New("refused by a callback")
	update := func(s *testenv.Store, preconditions *storage.Preconditions, err error) error {
		return s.GuaranteedUpdate(t.Context(), s.Key("ns/a"), &example.Pod{}, false, preconditions,
			storage.SimpleUpdate(func(obj runtime.Object) (runtime.Object, error) { return obj, err }), nil)
	}
	create := func(pod *example.Pod) func(*testenv.Store) error {
		return func(s *testenv.Store) error { _, err := s.CreatePod(t.Context(), pod); return err }
	}
	get := func(key, resourceVersion string) func(*testenv.Store) error {
		return func(s *testenv.Store) error {
			return s.Get(t.Context(), key, storage.GetOptions{ResourceVersion: resourceVersion}, &example.Pod{})
		}
	}
	list := func(q testenv.Query) func(*testenv.Store) error {
		return func(s *testenv.Store) error { _, err := s.ListPods(t.Context(), q); return err }
	}
	requests := map[string]func(*testenv.Store) error{
		"create twice":           create(testenv.Pod("ns/a")),
		"create with a revision": create(&example.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "b", ResourceVersion: "1"}}),
		"create too large":       create(testenv.ManyPods("ns", 1, 1700<<10)[0]),
		"get missing":            get("/pods/ns/missing", ""),
		"get by a foreign key":   get("/nodes/a", ""),
		"get by a climbing key":  get("/pods/../secrets/a", ""),
		"get at a bad revision":  get("/pods/ns/a", "soon"),
		"list by a bad token":    list(testenv.Query{Limit: 1, Continue: "e30"}),
		"list at a bad revision": list(testenv.Query{RV: "soon"}),
		"watch at a bad revision": func(s *testenv.Store) error {
			_, err := s.WatchPods(t.Context(), testenv.Query{RV: "soon"})
			return err
		},
		"update missing": func(s *testenv.Store) error {
			_, err := s.UpdatePod(t.Context(), "ns/missing", testenv.Touch)
			return err
		},
		"update another UID": func(s *testenv.Store) error { return update(s, storage.NewUIDPreconditions("other"), nil) },
		"update refused":     func(s *testenv.Store) error { return update(s, nil, errCallback) },
		"delete missing":     func(s *testenv.Store) error { _, err := s.DeletePod(t.Context(), "ns/missing"); return err },
		"delete another revision": func(s *testenv.Store) error {
			preconditions := &storage.Preconditions{ResourceVersion: new("1")}
			return s.Delete(t.Context(), s.Key("ns/a"), &example.Pod{}, preconditions, storage.ValidateAllObjectFunc, nil, storage.DeleteOptions{})
		},
	}
	onBothLayers(t, func(t *testing.T, l layer) {
		pods := testenv.Pods(testenv.StartEtcd(t).Transport())
		ours, stock := l.open(t, pods), l.stock(t, pods)
		ours.MustCreate(t, testenv.Pod("ns/a"))
		// The registry tells errors apart by their types, and shows their text.
		describe := func(err error) string {
			text := fmt.Sprintf("%T (reason %q): %v", err, apierrors.ReasonForError(err), err)
			if l.cached {
				// Stock's cacher gives the key with or without etcd's prefix, by who answered.
				text = strings.ReplaceAll(text, pods.Config.Prefix, "")
			}
			return text
		}
		for name, request := range requests {
			t.Run(name, func(t *testing.T) {
				testenv.SkipIfNotOnKine(t)
				want := request(stock)
				if want == nil {
					t.Error("stock gave no error")
				}
				expect.Equal(t, "error", describe(request(ours)), describe(want))
			})
		}
	})
}

func TestNoOpUpdateRewritesStaleValue(t *testing.T) {
	migrations := map[string]func(*testenv.Resource){
		"new key":     func(r *testenv.Resource) { r.Config.Transformer = testenv.Encryption(t, "k2", "k1") },
		"compression": func(r *testenv.Resource) { r.Config.CompressionRule = deflate },
		"media type":  func(r *testenv.Resource) { r.Config.Codec = testenv.JSONCodec },
	}
	onBothLayers(t, func(t *testing.T, l layer) {
		etcd := testenv.StartEtcd(t)
		for name, migrate := range migrations {
			t.Run(name, func(t *testing.T) {
				before := testenv.Pods(etcd.Transport())
				before.Config.Transformer = testenv.Encryption(t, "k1")
				after := *before
				migrate(&after)
				created := testenv.OpenStockUncached(t, before).MustCreate(t, testenv.ManyPods("ns", 1, 8<<10)[0])
				id, unchanged := testenv.ID(created), func(*example.Pod) {}

				ours, stock := l.open(t, &after), testenv.OpenStockUncached(t, &after)
				defer ours.MustDelete(t, id)
				rewritten := ours.MustUpdate(t, id, unchanged)
				if testenv.Revision(rewritten) <= testenv.Revision(created) {
					t.Errorf("a no-op update left the stale value of revision %s in place", created.ResourceVersion)
				}
				expect.Equal(t, "our second no-op update", ours.MustUpdate(t, id, unchanged), rewritten)
				// Stock would write again if it found the value stale in any way.
				expect.Equal(t, "stock's no-op update", stock.MustUpdate(t, id, unchanged), rewritten)
			})
		}
	})
}
