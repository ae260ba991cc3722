package cachertest_test

import (
	"fmt"
	"net/http"
	"testing"

	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/cacher/cachertest"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func statusOf(f *cachertest.Fixture, store *testenv.Store) (status cacher.ResourceStatus) {
	for _, s := range f.Cacher().Status().Resources {
		if s.Resource == store.Resource.Config.GroupResource.Resource {
			status = s
		}
	}
	return status
}

func create(t *testing.T, store *testenv.Store, name string) *example.Pod {
	t.Helper()
	return store.MustCreate(t, testenv.Pod("default/"+name))
}

func after(pod *example.Pod) testenv.Query { return testenv.From(testenv.Revision(pod)) }

func TestSyncBringsEveryCacheToTheLastWrite(t *testing.T) {
	t.Parallel()
	f, pods := start(t)
	quiet := mustOpen(t, f, otherName)
	for i := range 3 {
		pod := create(t, pods, fmt.Sprint(i))
		f.Sync(t)
		expect.Equal(t, "cached pods", cached(t, pods), i+1)
		expect.Equal(t, "the revision of a quiet cache", quiet.MustList(t, anyState).ResourceVersion, pod.ResourceVersion)
	}
}

func TestLagHoldsWritesAndLosesNone(t *testing.T) {
	t.Parallel()
	f, pods := start(t)
	stream := pods.MustWatch(t, after(create(t, pods, "before")))
	release := f.Lag(t)
	// These are more than etcd buffers for a stream.
	var held []*example.Pod
	for i := range 300 {
		held = append(held, create(t, pods, fmt.Sprint(i)))
	}
	expect.Equal(t, "pods in a consistent list", len(pods.MustList(t, testenv.Query{}).Items), 301)
	expect.Equal(t, "cached pods", cached(t, pods), 1)
	expect.Equal(t, "the state", statusOf(f, pods).State, cacher.StateLagging)
	expect.Equal(t, "events", len(stream.ResultChan()), 0)

	release()
	expect.Equal(t, "cached pods after the release", cached(t, pods), 301)
	expect.Equal(t, "the state after the release", statusOf(f, pods).State, cacher.StateReady)
	for _, pod := range held {
		stream.Expect(t, watch.Added, pod)
	}
}

func TestLagsOfTwoResourcesAreIndependent(t *testing.T) {
	t.Parallel()
	f, pods := start(t)
	others := mustOpen(t, f, otherName)
	releasePods := f.Lag(t, podsName)
	create(t, pods, "a")
	create(t, others, "a")
	f.Sync(t, otherName)
	expect.Equal(t, "cached pods and others", []int{cached(t, pods), cached(t, others)}, []int{0, 1})

	f.Lag(t, otherName)
	create(t, others, "b")
	releasePods()
	expect.Equal(t, "cached pods and others", []int{cached(t, pods), cached(t, others)}, []int{1, 1})
}

func TestResourcesThatShareKeysAreControlledTogether(t *testing.T) {
	t.Parallel()
	f, pods := start(t)
	options := optionsOf(t, f, otherName)
	options.ResourcePrefix = optionsOf(t, f, podsName).ResourcePrefix
	alias := mustOpen(t, options, otherName)

	release := f.Lag(t, podsName)
	create(t, pods, "a")
	expect.Contains(t, "the failure", failureOf(t, func(t testing.TB) { f.Sync(t, otherName) }), "is lagging")
	release()
	expect.Equal(t, "cached under the other name", cached(t, alias), 1)
	f.Rebuild(t, podsName)
	expect.NoError(t, alias.ReadinessCheck())
	expect.Equal(t, "rebuilds under the other name", statusOf(f, alias).Rebuilds, 1)
}

func TestSecondReleaseLeavesALaterLagAlone(t *testing.T) {
	t.Parallel()
	f, pods := start(t)
	first := f.Lag(t)
	first()
	second := f.Lag(t)
	create(t, pods, "a")
	first()
	expect.Equal(t, "pods in a consistent list", len(pods.MustList(t, testenv.Query{}).Items), 1)
	expect.Equal(t, "cached pods", cached(t, pods), 0)
	second()
	expect.Equal(t, "cached pods after the release", cached(t, pods), 1)
}

func TestLagEndsWithItsTest(t *testing.T) {
	t.Parallel()
	f, pods := start(t)
	t.Run("without a release", func(t *testing.T) {
		f.Lag(t)
		create(t, pods, "a")
	})
	expect.Equal(t, "cached pods", cached(t, pods), 1)
}

func TestRebuildEndsWatchesAndHistory(t *testing.T) {
	t.Parallel()
	f, pods := start(t)
	others := mustOpen(t, f, otherName)
	a, b := create(t, pods, "a"), create(t, pods, "b")
	stream, bystander := pods.MustWatch(t, after(b)), others.MustWatch(t, after(b))

	f.Rebuild(t, podsName)
	status := statusOf(f, pods)
	expect.Equal(t, "the state", status.State, cacher.StateReady)
	expect.Equal(t, "rebuilds", status.Rebuilds, 1)
	expect.Equal(t, "cached pods", status.Objects, 2)
	stream.ExpectError(t, http.StatusGone)
	pods.MustWatch(t, after(a)).ExpectError(t, http.StatusGone)
	expect.Equal(t, "pods in an exact list", len(pods.MustList(t, testenv.At(testenv.Revision(a))).Items), 1)
	pods.MustWatch(t, after(b)).Expect(t, watch.Added, create(t, pods, "c"))
	bystander.Expect(t, watch.Added, create(t, others, "d"))
}

// With a server's backoff, the pauses between these rebuilds would add up to more than ten minutes.
func TestRebuildsFollowEachOther(t *testing.T) {
	t.Parallel()
	f, pods := start(t)
	others := mustOpen(t, f, otherName)
	for i := range int64(40) {
		f.Rebuild(t)
		for _, store := range []*testenv.Store{pods, others} {
			expect.NoError(t, store.ReadinessCheck())
			expect.Equal(t, "rebuilds", statusOf(f, store).Rebuilds, i+1)
		}
	}
}

func TestRebuildDuringLagLosesTheHeldEvents(t *testing.T) {
	t.Parallel()
	f, pods := start(t)
	stream := pods.MustWatch(t, after(create(t, pods, "a")))
	release := f.Lag(t)
	create(t, pods, "b")
	f.Rebuild(t)
	stream.ExpectError(t, http.StatusGone)

	create(t, pods, "c")
	expect.Equal(t, "pods in a consistent list", len(pods.MustList(t, testenv.Query{}).Items), 3)
	expect.Equal(t, "cached pods", cached(t, pods), 2)
	release()
	expect.Equal(t, "cached pods after the release", cached(t, pods), 3)
}

func TestCompactExpiresListsButNotWatches(t *testing.T) {
	t.Parallel()
	f, pods := start(t)
	create(t, pods, "first")
	for round := range 3 {
		a, b := create(t, pods, fmt.Sprint("a", round)), create(t, pods, fmt.Sprint("b", round))
		stream := pods.MustWatch(t, after(b))
		page := pods.MustList(t, testenv.Query{Limit: 1})
		old := []testenv.Query{testenv.At(testenv.Revision(a)), testenv.At(testenv.Revision(page)), {Limit: 1, Continue: page.Continue}}
		for _, query := range old {
			pods.MustList(t, query)
		}

		f.Compact(t)
		for _, query := range old {
			_, err := pods.ListPods(t.Context(), query)
			testenv.ExpectStatus(t, err, http.StatusGone)
		}
		pods.MustList(t, testenv.At(testenv.Revision(pods.MustList(t, anyState))))
		pods.MustWatch(t, after(a)).Expect(t, watch.Added, b)
		stream.Expect(t, watch.Added, create(t, pods, fmt.Sprint("c", round)))
	}
	expect.Equal(t, "rebuilds", statusOf(f, pods).Rebuilds, 0)
}

func TestCompactAndRebuildExpireAWatchFromTheLastWrite(t *testing.T) {
	t.Parallel()
	f, pods := start(t)
	last := create(t, pods, "a")
	f.Compact(t)
	f.Rebuild(t)
	pods.MustWatch(t, after(last)).ExpectError(t, http.StatusGone)
}
