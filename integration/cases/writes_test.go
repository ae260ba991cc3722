package cases

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

// https://github.com/kubernetes/kubernetes/issues/49565
func TestKeyRotationDoesNotReencrypt(t *testing.T) {
	s := newScene(t)
	keys := testenv.NewTransformer(testenv.Encryption(t, "k1"))
	s.pods.Config.Transformer = keys
	r := s.open()
	created := r.MustCreate(t, testenv.Pod("ns/a"))
	s.etcd.ExpectCurrent(t, r.Store)
	unchanged := func(*example.Pod) {}
	expect.Equal(t, "no-op update before the rotation", r.MustUpdate(t, "ns/a", unchanged), created)

	keys.Replace(testenv.Encryption(t, "k2", "k1"))
	rewritten := r.MustUpdate(t, "ns/a", unchanged)
	stored, err := s.etcd.Client.Get(t.Context(), s.pods.EtcdKey("ns/a"))
	expect.NoError(t, err)
	if value := string(stored.Kvs[0].Value); !strings.HasPrefix(value, testenv.EncryptionPrefix("k2")) {
		t.Errorf("etcd still holds %.24q", value)
	}
	expect.Equal(t, "revision of the rewrite", testenv.Revision(rewritten), testenv.Revision(created)+1)
	expect.Equal(t, "second no-op update", r.MustUpdate(t, "ns/a", unchanged), rewritten)
	expect.Equal(t, "etcd's revision", s.etcd.Revision(), testenv.Revision(rewritten))
}

// https://github.com/kubernetes/kubernetes/pull/94002
func TestPagedListsAreInconsistentOrSentToEtcd(t *testing.T) {
	const objects = 300
	s := newScene(t)
	s.pods.Config.CompactionInterval = time.Hour
	pods := testenv.ManyPods("ns", objects, 0)
	for i, pod := range pods {
		testenv.SetLabels(fmt.Sprint("shard=", i%3))(pod)
	}
	s.etcd.Seed(s.pods, pods)
	replicas, direct := []replica{s.open(patient), s.open(patient)}, s.direct()
	scans := s.proxy.Counts().Scans

	q := testenv.Query{Labels: "shard=1", Limit: 7}
	var union []example.Pod
	var revision int64
	var tokens []string
	for page := 0; page == 0 || q.Continue != ""; page++ {
		list := replicas[page%2].MustList(t, q)
		if page == 0 {
			revision = testenv.Revision(list)
		}
		expect.Equal(t, "revision of a page", testenv.Revision(list), revision)
		expect.AtMost(t, "size of a page", int64(len(list.Items)), q.Limit)
		union, q.Continue, tokens = append(union, list.Items...), list.Continue, append(tokens, list.Continue)

		// Objects ahead of the reader leave the selection, enter it, vanish and appear.
		ahead := objects - 1 - 6*page
		direct.MustUpdate(t, testenv.ID(pods[ahead-1]), testenv.SetLabels("shard=0"))
		direct.MustUpdate(t, testenv.ID(pods[ahead]), testenv.SetLabels("shard=1"))
		direct.MustDelete(t, testenv.ID(pods[ahead-4]))
		direct.MustCreate(t, testenv.Pod(testenv.ID(pods[ahead])+"-new", "shard=1"))
		s.etcd.ExpectCurrent(t, replicas[(page+1)%2].Store)
	}
	exact := testenv.At(revision)
	exact.Labels = q.Labels
	expect.Equal(t, "the pages together", union, direct.MustList(t, exact).Items)
	expect.Equal(t, "scans of etcd", s.proxy.Counts().Scans, scans)

	s.etcd.Compact(revision + 1)
	q.Continue = tokens[0]
	for _, r := range replicas {
		testenv.Eventually(t, func() error {
			if r.CompactRevision() <= revision {
				return fmt.Errorf("the compaction of revision %d is not known", revision)
			}
			return nil
		})
		_, err := r.ListPods(t.Context(), q)
		testenv.ExpectStatus(t, err, http.StatusGone)
	}
}

// https://github.com/kubernetes/kubernetes/issues/131897
func TestUncachedEventsOverloadEtcd(t *testing.T) {
	const events, ttl, listers = 1500, 1, 20
	s := newSoloScene(t)
	r := s.open(patient, historyWindow(time.Second), func(s *settings.Settings) { s.EncodedIdle = time.Second })
	stream := r.watchNow(t, testenv.Query{})
	scans := s.proxy.Counts().Scans

	var lists atomic.Int32
	for range listers {
		defer testenv.Repeat(t, 200*time.Millisecond, func(ctx context.Context) error {
			lists.Add(1)
			_, err := r.ListPods(ctx, testenv.Query{})
			return err
		})()
	}
	pending := testenv.ManyPods("ns", events, 0)
	defer testenv.Repeat(t, time.Second/500, func(ctx context.Context) error {
		if len(pending) == 0 {
			return nil
		}
		err := r.Create(ctx, r.Key(testenv.ID(pending[0])), pending[0], nil, ttl)
		if errors.Is(err, rpctypes.ErrLeaseNotFound) {
			return nil // on a busy machine so short a lease can expire before its first use
		}
		pending = pending[1:]
		return err
	})()

	state := testenv.State{}
	for expired := 0; expired < events; {
		event, err := stream.Next()
		expect.NoError(t, err)
		expect.NoError(t, state.Apply(event))
		if event.Type == watch.Deleted {
			expired++
		}
	}
	if lists.Load() < listers {
		t.Errorf("there were only %d lists", lists.Load())
	}
	expect.Equal(t, "scans of etcd", s.proxy.Counts().Scans, scans)
	testenv.Eventually(t, func() error {
		if status := r.status(); status.Objects > 0 || budgeted(status.Memory) > 0 {
			return fmt.Errorf("with every object gone the cache still has %+v", status)
		}
		return nil
	})
}
