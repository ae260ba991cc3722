//go:build kube

package upstream

import (
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// clusterEnv holds the URL of the kube-apiserver that the servers under test believe they extend.
const clusterEnv = "CROWSNEST_TEST_CLUSTER"

// What testdata/apiextensions.go prints, and what upstream's fixture does.
var (
	serverStarted       = regexp.MustCompile(`Starting apiextensions-apiserver on port`)
	definitionsAreOurs  = regexp.MustCompile(`on Crowsnest: customresourcedefinitions\.apiextensions\.k8s\.io\n`)
	sharedCustomObjects = regexp.MustCompile(`crowsnest_shared_reads_total\{group="[\w.]*example\.com",outcome="shared",.*\} [1-9]`)
	mismatch            = regexp.MustCompile(`crowsnest_shared_mismatches_total\{.*\} [1-9]`)
	skipped             = regexp.MustCompile(`--- SKIP: .*`)
)

// TestAPIExtensions runs all integration tests of k8s.io/apiextensions-apiserver. They share an
// etcd, in which each server takes a random prefix.
func TestAPIExtensions(t *testing.T) {
	scratch := copyAPIExtensions(t)
	env := []string{"KUBE_INTEGRATION_ETCD_URL=" + testenv.StartEtcd(t).Endpoints()[0], clusterEnv + "=" + startAbsentCluster(t), "TMPDIR=" + t.TempDir()}

	var declared int64
	var passed, shared atomic.Int64
	for _, pkg := range testPackages(t, scratch.dir) {
		for _, test := range scratch.compile(pkg) {
			declared++
			t.Run(test.name, func(t *testing.T) {
				t.Parallel()
				output, ok := test.run(t, env...)
				started, ours := len(serverStarted.FindAllString(output, -1)), len(definitionsAreOurs.FindAllString(output, -1))
				switch {
				case !ok:
					t.Fatalf("it did not pass:\n%s", output)
				case skipped.MatchString(output):
					t.Fatalf("it ran only in part: %s", skipped.FindString(output))
				case started == 0 || ours < started:
					t.Fatalf("it started %d servers, of which %d were on Crowsnest", started, ours)
				case mismatch.MatchString(output):
					t.Fatalf("shared bytes differed from the encoder's:\n%s", output)
				case sharedCustomObjects.MatchString(output):
					shared.Add(1)
				}
				passed.Add(1)
			})
		}
	}
	t.Cleanup(func() {
		t.Logf("%d of upstream's %d tests passed; %d ended with custom resources that were served from shared bytes", passed.Load(), declared, shared.Load())
		if passed.Load() < declared {
			t.Error("not all of upstream's tests ran and passed")
		}
		if shared.Load() == 0 {
			t.Error("no custom resource went through Crowsnest's cache and its filter")
		}
	})
}

func copyAPIExtensions(t *testing.T) scratch {
	s := copyModule(t, "k8s.io/apiextensions-apiserver", repository(t))
	s.requireCrowsnest(s.root)
	write(t, s.path("pkg/cmd/server/testing/crowsnest.go"), read(t, "testdata/apiextensions.go"))
	s.insertBefore("pkg/cmd/server/testing/testserver.go", "config.Complete()", "defer useCrowsnest(t, config, &result)()")
	write(t, s.path("pkg/apiserver/definitions.go"), read(t, "testdata/definitions.go"))
	const handler = "pkg/apiserver/customresource_handler.go"
	s.insertBefore(handler, "crd := obj.(", "defer noteHandled(obj.(runtime.Object))")
	s.insertBefore(handler, "newCRD := newObj.(", "defer noteHandled(newObj.(runtime.Object))")
	// The status registry has copied the store by then, so the server's own controllers do not wait.
	editLine(t, s.path("pkg/apiserver/apiserver.go"), "NewStatusREST(", func(line string) string {
		return line + "\ncustomResourceDefinitionStorage.AfterUpdate = awaitHandled"
	})
	// Upstream's servers call a fixed address, in the hope that nothing listens there.
	const nobody = "http://127.1.2.3:12345"
	editLine(t, s.path("test/integration/fixtures/server.go"), nobody, func(line string) string {
		return strings.Replace(line, nobody, "` + os.Getenv(\""+clusterEnv+"\") + `", 1)
	})
	awaitSelections(s)
	return s
}

// awaitSelections makes two tests of selectable fields wait for what they check.
func awaitSelections(s scratch) {
	const file, silence = "test/integration/fieldselector_test.go", "time.After(100 * time.Millisecond)"
	// One takes 100 ms of silence for the end of its events. Here that time starts once the expected ones have come.
	editLine(s.t, s.path(file), silence, func(line string) string {
		return strings.Replace(line, silence, "time.After(silenceAfter(added.Equal(tc.expectedByName) && deleted.Equal(tc.expectObserveRemoval)))", 1)
	})
	// The other waits for OpenAPI v3, and then reads v2, which another controller publishes.
	s.insertBefore(file, "discoveryClient.OpenAPISchema()", `awaitOpenAPIV2(ctx, discoveryClient, "com.example.tests.v1.Shirt")`)
	write(s.t, s.path("test/integration/waits_test.go"), read(s.t, "testdata/waits.go"))
}

// testPackages returns the packages that have integration tests.
func testPackages(t *testing.T, module string) (packages []string) {
	expect.NoError(t, fs.WalkDir(os.DirFS(module), "test/integration", func(name string, _ fs.DirEntry, err error) error {
		if strings.HasSuffix(name, "_test.go") && !slices.Contains(packages, path.Dir(name)) {
			packages = append(packages, path.Dir(name))
		}
		return err
	}))
	return packages
}

// startAbsentCluster returns the URL of a server that fails every request.
func startAbsentCluster(t *testing.T) string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "there is no cluster", http.StatusServiceUnavailable)
	}))
	t.Cleanup(server.Close)
	return server.URL
}
