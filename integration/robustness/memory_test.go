package robustness

import (
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/component-base/metrics/legacyregistry"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

// unreported is what a replica may hold beyond what it reports: its connections to etcd, and what
// each open watch costs whatever it is sent.
const unreported = 4 << 20

// TestMemoryIsAccountedFor measures the heap of the process, so nothing may run beside it.
func TestMemoryIsAccountedFor(t *testing.T) {
	// The last one deletes large objects whose neighbours stay untouched.
	seeds := []uint64{1, 2, 3, 548146552}
	if *seedFlag != 0 {
		seeds = []uint64{*seedFlag}
	}
	for _, seed := range seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { checkMemory(t, seed) })
	}
}

// checkMemory lets seeded writers and clients loose on two resources. Then it compares
// crowsnest_memory_bytes with the promise, and with the heap that is freed when all of it goes.
func checkMemory(t *testing.T, seed uint64) {
	random := rand.New(rand.NewPCG(seed, 2))
	budget := pick[int64](random, 4<<20, 16<<20, 48<<20)
	etcd := testenv.StartEtcd(t)
	replica := crowsnest.NewReplica(t, cacher.WithMemoryBudget(budget), func(s *settings.Settings) {
		s.EncodedIdle, s.HistoryWindow, s.FreshnessTimeout = 10*time.Minute, time.Hour, testenv.Timeout
	})
	prefix := fmt.Sprint("memory-", seed, "-")
	ctx, leave := context.WithCancel(t.Context())
	defer leave()
	load := &memoryLoad{t: t, ctx: ctx, random: random, etcd: etcd}
	for _, name := range []string{"a", "b"} {
		load.stores = append(load.stores, replica.Open(testenv.NewResource(prefix+name, etcd.Transport())))
	}
	for range 300 {
		load.step()
	}
	for _, store := range load.stores {
		etcd.ExpectCurrent(t, store)
	}

	// Stalled clients are dealt with, and gauges reported, within seconds.
	testenv.Eventually(t, func() error {
		_, before := reportedMemory(t, prefix)
		time.Sleep(3 * time.Second)
		if _, after := reportedMemory(t, prefix); after != before {
			return fmt.Errorf("the reported memory still moves, from %d to %d", before, after)
		}
		return nil
	})
	heap := int64(liveHeap())
	entries, reported := reportedMemory(t, prefix)
	leave()
	load.readers.Wait()
	load.stalled = nil
	for _, store := range load.stores {
		store.Destroy()
	}
	heap -= int64(liveHeap())

	t.Logf("on a budget of %d MiB the heap is %.1f MiB, and %.1f are reported, %.1f of them entries", budget>>20, mib(heap), mib(reported), mib(entries))
	expect.AtMost(t, "reported beside the entries", reported-entries, budget)
	expect.AtMost(t, "the heap, against the promise", heap, entries+budget+unreported)
	expect.AtMost(t, "the heap, against the report", heap, reported*6/5+unreported)
	expect.AtMost(t, "the report, against the heap", reported*4/5-unreported, heap)
}

func mib(bytes int64) float64 { return float64(bytes) / (1 << 20) }

// reportedMemory sums crowsnest_memory_bytes over the resources whose names have the prefix.
func reportedMemory(t *testing.T, prefix string) (entries, all int64) {
	families, err := legacyregistry.DefaultGatherer.Gather()
	expect.NoError(t, err)
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			labels := map[string]string{}
			for _, label := range metric.GetLabel() {
				labels[label.GetName()] = label.GetValue()
			}
			if family.GetName() != "crowsnest_memory_bytes" || !strings.HasPrefix(labels["resource"], prefix) {
				continue
			}
			bytes := int64(metric.GetGauge().GetValue())
			if all += bytes; labels["kind"] == "entries" {
				entries += bytes
			}
		}
	}
	return entries, all
}

// memoryLoad is the writers and the clients.
type memoryLoad struct {
	t      *testing.T
	ctx    context.Context
	random *rand.Rand
	etcd   *testenv.Etcd
	stores []*testenv.Store

	readers sync.WaitGroup
	stalled []testenv.Stream
}

func (l *memoryLoad) step() {
	store, namespace := pick(l.random, l.stores...), fmt.Sprint("ns-", l.random.IntN(3))
	selection := pick(l.random, testenv.Query{}, testenv.Query{Namespace: namespace}, testenv.Query{Labels: fmt.Sprintf("key-%d=1", l.random.IntN(6))})
	switch n := l.random.IntN(100); {
	case n < 65:
		l.write(store, namespace)
	case n < 72 && !testenv.OnKine():
		// All but a few of one size go in one revision, which kine cannot do.
		prefix := store.Resource.EtcdKey(fmt.Sprintf("%s/%d-", namespace, pick(l.random, shapes...).size))
		_, err := l.etcd.Client.Delete(l.ctx, prefix+"0002", clientv3.WithRange(prefix+"~"))
		expect.NoError(l.t, err)
	case n < 85:
		// Pages are never continued.
		selection.Limit = pick[int64](l.random, 0, 1, 100)
		store.MustList(l.t, selection)
	default:
		if l.random.IntN(2) == 0 {
			selection = selection.WatchList()
		} else {
			selection.RV = testenv.RV(l.etcd.Revision())
		}
		stream, err := store.WatchPods(l.ctx, selection)
		expect.NoError(l.t, err)
		if n < 96 {
			l.stalled = append(l.stalled, stream)
		} else {
			encoding := pick[runtime.Identifier](l.random, "one", "another")
			l.readers.Go(func() { encodeAll(stream, encoding) })
		}
	}
}

// shapes say how large objects are, how many one write stores, and how many there may be.
var shapes = []struct{ size, count, names int }{{100, 100, 3000}, {4 << 10, 30, 300}, {200 << 10, 3, 8}}

// write stores objects that are alike, or share one fresh value, or have nothing in common.
func (l *memoryLoad) write(store *testenv.Store, namespace string) {
	shape := pick(l.random, shapes...)
	noise := func() string {
		text := make([]byte, shape.size*3/4)
		for i := range text {
			text[i] = byte(l.random.Uint32())
		}
		return base64.StdEncoding.EncodeToString(text)
	}
	shared := noise()
	content := pick(l.random, noise, noise, func() string { return shared }, func() string { return strings.Repeat("x", shape.size) })
	pods := make([]*example.Pod, shape.count)
	first := l.random.IntN(shape.names - shape.count)
	for i := range pods {
		pods[i] = testenv.Pod(fmt.Sprintf("%s/%d-%04d", namespace, shape.size, first+i), fmt.Sprintf("key-%d=%d", l.random.IntN(6), l.random.IntN(10)))
		pods[i].Annotations = map[string]string{"content": content()}
	}
	l.etcd.Seed(store.Resource, pods)
}

// encodeAll reads a watch to its end as the HTTP handler does.
func encodeAll(stream testenv.Stream, encoding runtime.Identifier) {
	for event := range stream.ResultChan() {
		if obj, ok := event.Object.(runtime.CacheableObject); ok {
			_ = obj.CacheEncode(encoding, testenv.ProtobufCodec.Encode, io.Discard)
		}
	}
}
