package conformance

import (
	"fmt"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

// A transformer may be a KMS and a codec a conversion webhook, so each value meets them once.
func TestRebuildingObjectsCallsNoTransformerOrCodec(t *testing.T) {
	t.Parallel()
	const objects = 100
	etcd := testenv.StartEtcd(t)
	pods := testenv.Pods(etcd.Transport())
	pods.Config.Transformer = testenv.Encryption(t, "k1")
	stock := testenv.OpenStockUncached(t, pods)
	for _, pod := range testenv.ManyPods("ns", objects, 1<<10, "app=web") {
		stock.MustCreate(t, pod)
	}

	transformer, codec := testenv.NewTransformer(pods.Config.Transformer), &testenv.Codec{Codec: pods.Config.Codec}
	pods.Config.Transformer, pods.Config.Codec = transformer, codec
	replica := crowsnest.NewReplica(t, func(s *settings.Settings) { s.EncodedIdle, s.FreshnessTimeout = 50*time.Millisecond, testenv.Timeout })
	store := replica.Open(pods)
	filled := etcd.Revision()
	updated := stock.MustUpdate(t, "ns/pod-00001", testenv.Touch)
	deleted := stock.MustDelete(t, "ns/pod-00002")

	for range 3 {
		for _, q := range []testenv.Query{{}, {Labels: "app=web"}, {Limit: 10}, testenv.At(filled)} {
			expect.Equal(t, fmt.Sprintf("list %+v", q), store.MustList(t, q), stock.MustList(t, q))
		}
		got, err := store.GetPod(t.Context(), "ns/pod-00001", "0")
		expect.NoError(t, err)
		expect.Equal(t, "get", got, updated)

		replay, initial := store.MustWatch(t, testenv.From(filled)), store.MustWatch(t, testenv.Query{}.WatchList())
		replay.Expect(t, watch.Modified, updated)
		replay.Expect(t, watch.Deleted, deleted)
		for _, pod := range stock.MustList(t, testenv.Query{}).Items {
			initial.Expect(t, watch.Added, &pod)
		}

		testenv.Eventually(t, func() error {
			if memory := replica.Status().Memory; memory.Decoded+memory.Frames+memory.Shared > 0 {
				return fmt.Errorf("idle forms are still kept: %+v", memory)
			}
			return nil
		})
	}
	expect.Equal(t, "values decrypted", transformer.Reads.Load(), objects+1)
	expect.Equal(t, "values decoded", codec.Decodes.Load(), objects+1)
}
