package subscriber_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crowsnest/crowsnest/cacher/subscriber"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

// defaulting is a codec that has gained a default for the label "v".
type defaulting struct{ runtime.Codec }

func (d defaulting) Decode(data []byte, defaults *schema.GroupVersionKind, into runtime.Object) (runtime.Object, *schema.GroupVersionKind, error) {
	obj, kind, err := d.Codec.Decode(data, defaults, into)
	if p, ok := obj.(pod); ok && p.Labels["v"] == "" {
		testenv.SetLabels("v=default")(p)
	}
	return obj, kind, err
}

func TestAHandlerLearnsOfANewDefault(t *testing.T) {
	for name, destroyOld := range map[string]bool{"the old storage is destroyed": true, "it stays open": false} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.store.MustCreate(t, testenv.Pod("ns/bare"))
			f.store.MustCreate(t, testenv.Pod("ns/set", "v=1"))
			typed, informer := newCalls(), newCalls()
			subscribe(t, f.source, subscriber.Config{}, typed.handler())
			_, err := f.source.AddEventHandler(t.Context(), subscriber.Config{}, informer)
			expect.NoError(t, err)
			typed.expect(t, "add ns/bare:", "add ns/set:1", "synced")
			informer.expect(t, "initial ns/bare:", "initial ns/set:1")

			edited := *f.pods
			edited.Config.Codec = defaulting{f.pods.Config.Codec}
			store := f.replica.Open(&edited)
			if destroyOld {
				f.store.Destroy()
			} else {
				got, err := f.source.Get(t.Context(), "ns", "bare")
				expect.NoError(t, err)
				expect.Equal(t, "what Get shows", show(got), "ns/bare:default")
			}
			typed.expect(t, "update ns/bare: ns/bare:default")
			informer.expect(t, "update ns/bare: ns/bare:default")

			store.MustDelete(t, "ns/set")
			typed.expect(t, "delete ns/set:1")
			informer.expect(t, "delete ns/set:1")
		})
	}
}

// A custom resource has a store for each version, and each follows etcd at its own pace.
func TestReadsDoNotTrailAHandlerOnAnotherStore(t *testing.T) {
	f := newFixture(t, func(s *settings.Settings) { s.FreshnessTimeout = 200 * time.Millisecond })
	got := newCalls()
	subscribe(t, f.source, subscriber.Config{}, got.handler())
	got.expect(t, "synced")
	proxy := testenv.StartProxy(t, f.etcd.Members[0])
	f.replica.Open(testenv.Pods(proxy.Transport()))
	release := proxy.HoldWatches()
	defer release()

	f.store.MustCreate(t, testenv.Pod("ns/a", "v=1"))
	got.expect(t, "add ns/a:1")
	read := func(ctx context.Context) error {
		_, getErr := f.source.Get(ctx, "ns", "a")
		all, err := f.source.List(ctx, subscriber.Selection{})
		if err == nil && len(all) != 1 {
			err = fmt.Errorf("the list has %d objects", len(all))
		}
		return errors.Join(getErr, err)
	}
	expect.NoError(t, read(t.Context()))

	release()
	f.store.MustUpdate(t, "ns/a", testenv.SetLabels("v=2"))
	got.expect(t, "update ns/a:1 ns/a:2")
	// Once the new store has caught up, reads need etcd no more.
	expect.NoError(t, read(t.Context()))
	const reads = 100
	before := proxy.Counts().Gets
	for range reads {
		expect.NoError(t, read(t.Context()))
	}
	expect.AtMost(t, "requests to etcd", proxy.Counts().Gets-before, reads/10)
}
