package cases

import (
	"net/http"
	"testing"

	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestUncachedWatchesAreLimitedToo(t *testing.T) {
	s := newScene(t)
	store := crowsnest.NewReplica(t, cacher.WithMaxWatchers(4)).OpenUncached(s.pods)
	watchAs := func(name string) (testenv.Stream, error) {
		return store.WatchPods(request.WithUser(t.Context(), &user.DefaultInfo{Name: name}), testenv.Query{})
	}
	var last testenv.Stream
	for range 3 {
		var err error
		last, err = watchAs("greedy")
		expect.NoError(t, err)
	}
	_, err := watchAs("greedy")
	expect.Contains(t, "the refusal", testenv.ExpectStatus(t, err, http.StatusTooManyRequests).Message, "4 watchers")
	last.Stop()
	testenv.Eventually(t, func() (err error) {
		_, err = watchAs("greedy")
		return err
	})
	_, err = watchAs("modest")
	expect.NoError(t, err)
}
