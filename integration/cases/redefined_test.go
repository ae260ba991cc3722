package cases

import (
	"errors"
	"net/http"
	"testing"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
)

// TestChangeCRD, in k8s.io/apiextensions-apiserver, fails if a plain watch gets an error event when its definition changes.
func TestReplacedStorageClosesPlainWatches(t *testing.T) {
	s := newScene(t)
	replica := crowsnest.NewReplica(t)
	old := replica.Open(s.pods)
	seen := s.etcd.Revision()
	plain := old.MustWatch(t, testenv.From(seen))
	bookmarked := old.MustWatch(t, testenv.Query{RV: testenv.RV(seen), Bookmarks: true})

	s.etcd.WriteElsewhere(1) // the edit of the definition
	successor := replica.Open(s.pods)
	old.Destroy()

	bookmarked.ExpectError(t, http.StatusGone)
	if _, err := plain.Next(); !errors.Is(err, testenv.ErrClosed) {
		t.Errorf("got %v, want the watch to end without an error", err)
	}
	successor.MustWatch(t, testenv.From(seen)).ExpectError(t, http.StatusGone)
}
