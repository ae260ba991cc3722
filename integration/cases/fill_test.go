package cases

import (
	"context"
	"fmt"
	"net/http"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/storage/value/encrypt/identity"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

// transform gives the resource a transformer that leaves values as they are, for a test to hook.
func (s *scene) transform() *testenv.Transformer {
	transformer := testenv.NewTransformer(identity.NewEncryptCheckTransformer())
	s.pods.Config.Transformer = transformer
	return transformer
}

// https://github.com/kube-rs/kube/issues/1986
func TestFirstListOfASmallResourceGets429(t *testing.T) {
	s := newScene(t)
	// The grace is long only so that a busy machine does not use it up.
	grace := func(s *settings.Settings) { s.ReadyGrace = testenv.Timeout }
	expect.Equal(t, "objects", len(s.start(grace).MustList(t, testenv.Query{}).Items), 0)
	s.start(grace).MustWatch(t, testenv.Query{}.WatchList()).MustInitial(t)
}

// https://github.com/kube-rs/kube/issues/1986
func TestFirstListOfASlowResourceIsNeverPartial(t *testing.T) {
	s := newScene(t)
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", 500, 0))
	proceed := make(chan struct{})
	s.transform().BeforeRead(func(key string) error {
		if key >= s.pods.EtcdKey("ns/pod-00250") {
			select {
			case <-proceed:
				time.Sleep(time.Millisecond)
			case <-t.Context().Done():
			}
		}
		return nil
	})
	r := s.start(func(s *settings.Settings) { s.ReadyGrace = 50 * time.Millisecond })

	_, listErr := r.ListPods(t.Context(), testenv.Query{RV: "0"})
	_, watchErr := r.WatchPods(t.Context(), testenv.Query{}.WatchList())
	for _, err := range []error{listErr, watchErr} {
		testenv.ExpectStatus(t, err, http.StatusTooManyRequests)
		if _, ok := apierrors.SuggestsClientDelay(err); !ok {
			t.Errorf("%v has no Retry-After", err)
		}
	}
	close(proceed)
	expect.NoError(t, testenv.StateOf(firstAnswer(t, r.Store)).Equal(s.state()))
}

// Decrypting one value at a time would take 80 s, and every revision is compacted within 4 s.
//
// https://github.com/kubernetes/kubernetes/issues/90856
func TestSlowFillIsOvertakenByCompaction(t *testing.T) {
	const objects = 2000
	s := newScene(t)
	s.etcd.Seed(s.pods, testenv.ManyPods("ns", objects, 0))
	writer := s.direct()
	transformer := s.transform()
	transformer.BeforeRead(func(string) error {
		time.Sleep(40 * time.Millisecond)
		return nil
	})
	s.pods.Config.CompactionInterval = 2 * time.Second

	var writes int64
	stop := testenv.Repeat(t, 50*time.Millisecond, func(ctx context.Context) error {
		writes++
		_, err := writer.UpdatePod(ctx, fmt.Sprintf("ns/pod-%05d", writes*37%objects), testenv.Touch)
		return err
	})
	r := s.open(patient)
	stop()
	s.etcd.ExpectCurrent(t, r.Store)
	expect.AtMost(t, "values decrypted", transformer.Reads.Load(), objects+writes)
}

// The small objects come first, so that pages sized by their count have grown when the large ones arrive.
//
// https://github.com/kubernetes/kubernetes/issues/90856
func TestOversizedFill(t *testing.T) {
	s := newSoloScene(t)
	s.etcd.Seed(s.pods, testenv.ManyPods("a-small", 1000, 0))
	s.etcd.Seed(s.pods, testenv.ManyPods("b-large", 40, 1<<20))
	s.proxy.CapMessageSize(8 << 20)
	fill := func() {
		r := s.open(patient)
		defer r.Destroy()
		expect.Equal(t, "objects", r.status().Objects, len(s.state()))
		last := r.MustList(t, testenv.Query{Namespace: "b-large", Name: "pod-00039"}).Items[0]
		expect.Equal(t, "size of the last object", len(last.Annotations["padding"]), 1<<20)
	}
	fill()
	s.proxy.DisableRangeStream()
	fill()
}
