//go:build kube

package kube

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/localkube"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/program"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// storage is which watch cache and etcd store a server uses.
type storage string

const (
	stock     storage = "stock"
	crowsnest storage = "Crowsnest"
)

// beacon is a custom resource for tests that need any.
var beacon = schema.GroupVersionKind{Group: "kube.example.com", Version: "v1", Kind: "Beacon"}

// server is a kube-apiserver that keeps its address and credential across restarts.
type server struct {
	*localkube.Server
	storage storage
	etcd    *testenv.Etcd
	admin   *program.User

	owner  *testing.T // its processes end with this test
	config localkube.Config
	log    string
}

// newServer prepares a server on etcd, but does not start it.
func newServer(t *testing.T, storage storage, etcd *testenv.Etcd, flags ...string) *server {
	if storage == stock && testenv.OnKine() {
		// With the first, kine refuses stock's updates. With the second, it ends some lists early.
		flags = append(slices.Clip(flags), "--feature-gates=ConsistentGetFromCache=false,EtcdRangeStream=false")
	}
	identity, err := localkube.NewIdentity(testenv.ReserveAddress(t))
	expect.NoError(t, err)
	log, err := os.Create(filepath.Join(t.TempDir(), "server.log"))
	expect.NoError(t, err)
	s := &server{
		storage: storage, etcd: etcd, admin: program.NewUser(t, identity.URL, identity.Certificate, identity.Token),
		owner: t, log: log.Name(),
		config: localkube.Config{Binary: binary, Etcd: etcd.Endpoints()[0], Crowsnest: storage == crowsnest, Identity: identity, Flags: flags, Log: log},
	}
	t.Cleanup(func() {
		expect.NoError(t, log.Close())
		if t.Failed() {
			text := s.logged(t)
			t.Logf("the log of %s ended with:\n%s", storage, text[max(len(text)-6000, 0):])
		}
	})
	return s
}

// starting admits one server at a time. Some of their start-up hooks are fatal if they take 30 seconds.
var starting sync.Mutex

// start returns once the server is ready.
func (s *server) start(t *testing.T) *server {
	t.Helper()
	s.launch(t)
	expect.NoError(t, s.AwaitReady(patience(t)))
	return s
}

// launch returns once the start-up hooks have run, but for one that waits a minute for unreadable storage.
func (s *server) launch(t *testing.T) {
	t.Helper()
	starting.Lock()
	defer starting.Unlock()
	var err error
	s.Server, err = localkube.Launch(s.config)
	expect.NoError(t, err)
	s.owner.Cleanup(s.Kill)
	_, err = s.Await(patience(t), "/livez?exclude=poststarthook/storage-readiness")
	expect.NoError(t, err)
}

// stop expects that nothing has gone wrong so far, and a clean exit.
func (s *server) stop(t *testing.T) {
	t.Helper()
	s.expectNoTrouble(t)
	expect.NoError(t, s.Stop())
}

var trouble = regexp.MustCompile(`.*(not on Crowsnest|bypass the filter|from shared bytes|Observed a panic).*`)

// expectNoTrouble finds the faults that Crowsnest hides from clients, by a rebuild or a slower path.
func (s *server) expectNoTrouble(t *testing.T) {
	t.Helper()
	if s.storage != crowsnest {
		return
	}
	for _, r := range s.status(t).Resources {
		if r.Rebuilds > 0 || r.SharingStopped || r.Reduced != "" {
			t.Errorf("a cache has been in trouble: %+v", r)
		}
	}
	if lines := trouble.FindAllString(s.logged(t), 10); lines != nil {
		t.Errorf("the server has logged:\n%s", strings.Join(lines, "\n"))
	}
}

func (s *server) status(t *testing.T) (status cacher.Status) {
	t.Helper()
	expect.NoError(t, json.Unmarshal(s.get(t, cacher.StatusPath), &status))
	return status
}

func (s *server) get(t *testing.T, path string) []byte {
	t.Helper()
	body, err := s.Get(patience(t), path)
	expect.NoError(t, err)
	return body
}

func (s *server) logged(t *testing.T) string {
	text, err := os.ReadFile(s.log)
	expect.NoError(t, err)
	return string(text)
}

// patience returns a context that only a hang uses up.
func patience(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), program.Timeout)
	t.Cleanup(cancel)
	return ctx
}
