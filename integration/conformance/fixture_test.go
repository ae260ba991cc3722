package conformance

import (
	"cmp"
	"context"
	"errors"
	"path"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"go.uber.org/zap"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/storage"
	cachertesting "k8s.io/apiserver/pkg/storage/cacher/testing"
	"k8s.io/apiserver/pkg/storage/cacher/testing/setup"
	k8setcd "k8s.io/apiserver/pkg/storage/etcd3"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
	storagetesting "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/apiserver/pkg/storage/value/encrypt/identity"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/clock"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

// fixture is a store on an etcd of its own, with the hooks that upstream's tests ask for.
// A test may change its resource and options until it calls open.
type fixture struct {
	*testenv.Store
	t   *testing.T
	ctx context.Context

	layer       layer
	etcdOptions []testenv.EtcdOption
	options     []cacher.Option
	resource    *testenv.Resource

	etcd        *testenv.Etcd
	codec       *testenv.Codec
	prefixer    *storagetesting.PrefixTransformer
	transformer *testenv.Transformer
	recorder    *storagetesting.KubernetesRecorder
	recording   sync.Once
	scans       atomic.Int64
}

const storedPrefix = "test!"

func newFixture(t *testing.T, l layer) *fixture {
	f := &fixture{t: t, ctx: t.Context(), layer: l, resource: testenv.Pods(testenv.TransportTo())}
	// With compaction off, a store would not follow the compactions that tests announce.
	f.resource.Config.CompactionInterval = time.Hour
	f.codec = &testenv.Codec{Codec: testenv.ProtobufCodec}
	f.prefixer = storagetesting.NewPrefixTransformer([]byte(storedPrefix), false)
	f.transformer = testenv.NewTransformer(f.prefixer)
	f.resource.Config.Codec = f.codec
	if !l.cached {
		// Upstream's tests of the uncached store expect etcd's keys in errors to be the store's.
		f.resource.Config.Prefix = ""
		f.transformed()
	}
	return f
}

// transformed gives the store a transformer. A cacher has none unless a test needs it, because
// one sends consistent Gets to etcd.
func (f *fixture) transformed() *fixture {
	f.resource.Config.Transformer = corruptOnlyIfMarked{f.transformer}
	return f
}

func (f *fixture) tuned(option cacher.Option) *fixture {
	f.options = append(f.options, option)
	return f
}

// indexed declares the indexes that the registry of Pods does.
func (f *fixture) indexed() *fixture {
	var declared setup.SetupOptions
	setup.WithNodeNameAndNamespaceIndex(&declared)
	f.resource.Indexers = &declared.Indexers
	return f
}

// unprompted keeps the cache from learning of revisions that no read has asked about.
func (f *fixture) unprompted() *fixture {
	return f.tuned(func(s *settings.Settings) { s.Heartbeat = time.Hour })
}

func (f *fixture) open() *fixture {
	f.etcd = testenv.StartEtcd(f.t, f.etcdOptions...)
	return f.openOn(f.etcd.Transport())
}

func (f *fixture) openOn(transport storagebackend.TransportConfig) *fixture {
	f.resource.Config.Transport = transport
	if f.layer.name == backendLayer.name {
		f.Store = crowsnest.Open(f.t, f.resource, append(f.options, cacher.WithBackend(f.openStock))...)
	} else if f.layer.cached {
		f.tuned(func(s *settings.Settings) { s.OnConnect = f.record })
		f.Store = crowsnest.Open(f.t, f.resource, f.options...)
	} else {
		f.Store = crowsnest.OpenUncached(f.t, f.resource, f.record)
	}
	return f
}

// openStock is generic.UndecoratedStorage, on a client whose requests are recorded.
func (f *fixture) openStock(config *storagebackend.ConfigForResource, prefix string, _ generic.CacheKeyFunc, reverseKey storage.ReverseKeyFunc,
	newFunc, newList func() runtime.Object, _ storage.AttrFunc, _ storage.IndexerFuncs, _ *cache.Indexers,
) (storage.Interface, factory.DestroyFunc, error) {
	client, err := kubernetes.New(clientv3.Config{Endpoints: config.Transport.ServerList, Logger: zap.NewNop()})
	expect.NoError(f.t, err)
	f.record(client)
	compactor, versioner := k8setcd.NewCompactor(client.Client, config.CompactionInterval, clock.RealClock{}, nil), storage.APIObjectVersioner{}
	store, err := k8setcd.New(client, compactor, config.Codec, newFunc, newList, reverseKey, config.Prefix, prefix, config.GroupResource,
		cmp.Or(config.Transformer, identity.NewEncryptCheckTransformer()), config.LeaseManagerConfig, k8setcd.NewDefaultDecoder(config.Codec, versioner), versioner)
	return store, func() {
		store.Close()
		compactor.Stop()
		_ = client.Close()
	}, err
}

// record reports the requests of all of a store's clients to one recorder.
func (f *fixture) record(client *kubernetes.Client) {
	f.recording.Do(func() { f.recorder = storagetesting.NewKubernetesRecorder(client.Kubernetes) })
	client.KV = scanCounter{storagetesting.NewKVRecorder(client.KV, f.recorder), &f.scans}
	client.Kubernetes = f.recorder
}

// scanCounter counts the requests for a range of keys, streamed or not. It leaves out the empty range
// by which a store asks kine for its revision until a watch has shown the release to be recent.
type scanCounter struct {
	clientv3.KV
	scans *atomic.Int64
}

func (c scanCounter) Get(ctx context.Context, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	if end := string(clientv3.OpGet(key, opts...).RangeBytes()); end != "" && end != key+"!" {
		c.scans.Add(1)
	}
	return c.KV.Get(ctx, key, opts...)
}

func (c scanCounter) GetStream(ctx context.Context, key string, opts ...clientv3.OpOption) (clientv3.GetStreamChan, error) {
	c.scans.Add(1)
	return c.KV.GetStream(ctx, key, opts...)
}

func (f *fixture) increaseRV() storagetesting.IncreaseRVFunc {
	return cachertesting.IncreaseRVFunc(f.etcd.Client)
}

func (f *fixture) compaction() storagetesting.Compaction {
	return setup.CompactStore(f, f.etcd.Client)
}

// historyCompaction also waits until a cache with a short history window has let go of the
// change at the compacted revision, since compacting etcd takes nothing from watch history.
func (f *fixture) historyCompaction() storagetesting.Compaction {
	compact := f.compaction()
	return func(ctx context.Context, t *testing.T, resourceVersion string) {
		revision := testenv.Revision(f.MustList(t, testenv.Query{RV: resourceVersion}))
		compact(ctx, t, resourceVersion)
		if f.layer.cached {
			f.AwaitExpired(t, revision-1)
		}
	}
}

// checkStored is upstream's KeyValidation: what etcd holds lacks the fields that reads fill in.
func (f *fixture) checkStored(ctx context.Context, t *testing.T, key string) {
	key = path.Join("/", f.resource.Config.Prefix, key)
	resp, err := f.etcd.Client.Get(ctx, key)
	expect.NoError(t, err)
	if len(resp.Kvs) != 1 {
		t.Fatalf("etcd has no key %q", key)
	}
	data := resp.Kvs[0].Value
	if f.resource.Config.Transformer != nil {
		data, _, err = f.prefixer.TransformFromStorage(ctx, data, value.DefaultContext(key))
		expect.NoError(t, err)
	}
	pod := &example.Pod{}
	expect.NoError(t, runtime.DecodeInto(testenv.ProtobufCodec, data, pod))
	if pod.ResourceVersion != "" || pod.GetSelfLink() != "" {
		t.Errorf("%s is stored with resourceVersion %q and selfLink %q", key, pod.ResourceVersion, pod.GetSelfLink())
	}
}

// checkCalls is upstream's CallsValidation. The cacher must not list etcd at all. The store must
// decode just the objects that a page has to look at, and fetch them in requests that double in size.
func (f *fixture) checkCalls() storagetesting.CallsValidation {
	const largestRequest = 10_000
	// The first list may spend a request on learning that this etcd cannot stream.
	f.MustList(f.t, testenv.Query{})
	f.scans.Store(0)
	return func(t *testing.T, pageSize, objects uint64) {
		t.Helper()
		requests := int(f.scans.Swap(0))
		if f.layer.cached {
			expect.Equal(t, "list requests to etcd", requests, 0)
			return
		}
		want := 1
		for size, fetched := pageSize, uint64(1); size > 0 && fetched < objects; want++ {
			size = min(2*size, largestRequest)
			fetched += size
		}
		// Where etcd cannot stream, a request of unknown size starts with a small page.
		if most := map[bool]int{true: want, false: 2 * want}[etcdStreams(t)]; requests < want || requests > most {
			t.Errorf("%d list requests went to etcd, want %d to %d", requests, want, most)
		}
		expect.Equal(t, "objects read", f.prefixer.GetReadsAndReset(), objects)
	}
}

func (f *fixture) keys(ctx context.Context) ([]string, error) {
	resp, err := f.etcd.Client.Get(ctx, f.resource.EtcdKey("")+"/", clientv3.WithPrefix(), clientv3.WithKeysOnly())
	if err != nil {
		return nil, err
	}
	var keys []string
	for _, kv := range resp.Kvs {
		keys = append(keys, string(kv.Key))
	}
	return keys, nil
}

func (f *fixture) UnderlyingStorage() storage.Interface {
	return crowsnest.OpenUncached(f.t, f.resource, nil)
}

func (f *fixture) UpdatePrefixTransformer(modify storagetesting.PrefixTransformerModifier) func() {
	return f.transformer.Replace(modify(storagetesting.NewPrefixTransformer([]byte(storedPrefix), false)))
}

func (f *fixture) UpdateTransformer(modify storagetesting.TransformerModifier) func() {
	return f.transformer.Replace(modify(f.transformer.Current()))
}

var errCorrupt = errors.New("the value is damaged")

// corruptOnlyIfMarked says that errors other than errCorrupt are not corruption. Upstream's tests
// take that for granted, as they build the stock store without the wrapper that its factory adds,
// to which every plain error is corruption.
type corruptOnlyIfMarked struct{ value.Transformer }

func (c corruptOnlyIfMarked) TransformFromStorage(ctx context.Context, data []byte, dataCtx value.Context) ([]byte, bool, error) {
	out, stale, err := c.Transformer.TransformFromStorage(ctx, data, dataCtx)
	if err != nil && !errors.Is(err, errCorrupt) {
		err = notCorruption{err}
	}
	return out, stale, err
}

type notCorruption struct{ error }

func (notCorruption) DataCorruption() bool { return false }

func (f *fixture) setTransformerFailing(failing bool) {
	f.transformer.Replace(f.prefixer)
	if failing {
		f.transformer.BeforeRead(func(string) error { return errCorrupt })
	}
}
