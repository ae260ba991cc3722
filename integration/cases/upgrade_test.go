package cases

import (
	"net/http"
	"testing"

	"k8s.io/apiserver/pkg/apis/example"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// A revision does not say which server issued it, or what objects meant there.
func TestAWatchFromBeforeTheFillMustListAgain(t *testing.T) {
	for name, meanwhile := range map[string]func(*scene, testenv.Backup){
		"a new default": func(s *scene, _ testenv.Backup) {
			s.pods.Config.Codec = testenv.Defaulting{Codec: s.pods.Config.Codec}
		},
		"a restore without a bump": func(s *scene, backup testenv.Backup) { s.etcd.Restore(backup, testenv.RestoreOptions{}) },
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			old := s.open(patient)
			old.MustCreate(t, testenv.Pod("ns/first"))
			backup := s.etcd.Backup()
			server, informer, seen := s.informerThatHasSeen(old.Store, "ns/second")

			server.Serve(nil)
			old.Destroy()
			meanwhile(s, backup)
			s.etcd.WriteElsewhere(10)
			r := s.open(patient)
			r.MustWatch(t, testenv.From(seen)).ExpectError(t, http.StatusGone)
			server.Serve(r.Store)
			r.MustCreate(t, testenv.Pod("ns/third"))
			informer.Await(t, s.state())
			got, _, err := informer.GetStore().GetByKey("ns/first")
			expect.NoError(t, err)
			want, err := r.GetPod(t.Context(), "ns/first", "")
			expect.NoError(t, err)
			expect.Equal(t, "the informer's object", got.(*example.Pod), want)
		})
	}
}
