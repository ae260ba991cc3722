//go:build kube

package kube

import (
	"errors"
	"fmt"
	"regexp"
	"sync"
	"testing"

	"github.com/crowsnest/crowsnest/integration/testenv/program"
	"github.com/crowsnest/crowsnest/internal/expect"
)

var refusedList = regexp.MustCompile(`apiserver_request_total\{code="429",.*resource="lanterns"`)

// testDefineAwaitsTheCache guards the tests that watch a resource as soon as they have defined it. An
// unreadable value keeps the cache of stock from filling, while etcd can still serve a first page.
func testDefineAwaitsTheCache(t *testing.T, s *server) {
	kind := beacon.GroupVersion().WithKind("Lantern")
	key := func(name string) string { return "/registry/" + kind.Group + "/lanterns/default/" + name }
	lantern := func(name string) string {
		return fmt.Sprintf(`{"apiVersion": %q, "kind": "Lantern", "metadata": {"namespace": "default", "name": %q}}`, kind.GroupVersion(), name)
	}
	s.etcd.Put(key("first"), lantern("first"))
	s.etcd.Put(key("second"), "unreadable")

	ctx, defined := patience(t), make(chan error, 1)
	var defining sync.WaitGroup
	defining.Go(func() { defined <- s.Define(ctx, kind) })
	t.Cleanup(defining.Wait)
	program.Eventually(t, func() error {
		if len(defined) > 0 {
			t.Fatalf("Define returned (%v) while the cache could not fill", <-defined)
		}
		if !refusedList.Match(s.get(t, "/metrics")) {
			return errors.New("the cache has refused nothing yet")
		}
		return nil
	})
	collection := "/apis/" + kind.GroupVersion().String() + "/lanterns"
	expect.Contains(t, "the first page", string(s.get(t, collection+"?limit=1")), `"name":"first"`)

	s.etcd.Put(key("second"), lantern("second"))
	expect.NoError(t, <-defined)
	s.get(t, collection+"?watch=true&timeoutSeconds=1")
}
