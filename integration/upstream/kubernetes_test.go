//go:build kube

package upstream

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// etcdEnv names an etcd binary, for the tests that start members of their own.
const etcdEnv = "CROWSNEST_TEST_UPSTREAM_ETCD"

var kubernetesPackages = []string{
	"test/integration/apiserver",
	"test/integration/auth",
	"test/integration/controlplane",
	"test/integration/controlplane/transformation",
	"test/integration/serviceaccount",
}

// notPassing has the tests that do not pass, with what their output must show. docs/testing.md has the reasons.
var notPassing = map[string]*regexp.Regexp{
	"TestNondeterministicResponseEncoding": regexp.MustCompile(`consecutive watch requests`),
	"TestUpdateNodeObjects":                regexp.MustCompile(`--- SKIP: TestUpdateNodeObjects `),
}

var onCrowsnest = regexp.MustCompile(`on Crowsnest: [1-9]\d* resources\n`)

// TestKubernetes gives each test an etcd, as some compact theirs.
func TestKubernetes(t *testing.T) {
	if os.Getenv(etcdEnv) == "" {
		t.Fatalf("%s is not set: run this with make upstream-test", etcdEnv)
	}
	scratch, tools := copyKubernetes(t), t.TempDir()
	expect.NoError(t, os.Symlink(os.Getenv(etcdEnv), filepath.Join(tools, "etcd")))

	var passed, served atomic.Int64
	var fixedSockets sync.Mutex // Mock KMS plugins listen on names that all processes share.
	for _, pkg := range kubernetesPackages {
		for _, test := range scratch.compile(pkg) {
			t.Run(test.name, func(t *testing.T) {
				t.Parallel()
				if strings.Contains(test.source, "unix:///@") {
					fixedSockets.Lock()
					defer fixedSockets.Unlock()
				}
				output, ok := test.run(t, "KUBE_INTEGRATION_ETCD_URL="+testenv.StartEtcd(t).Endpoints()[0],
					"PATH="+tools+string(filepath.ListSeparator)+os.Getenv("PATH"))
				switch reason, listed := notPassing[test.name]; {
				case listed && (ok || !reason.MatchString(output)):
					t.Fatalf("it is listed as not passing, with %q in its output:\n%s", reason, output)
				case listed:
					return
				case !ok:
					t.Fatalf("it did not pass:\n%s", output)
				case strings.Contains(output, "Stopped sharing bytes"), strings.Contains(output, "Packing failed a check"):
					t.Fatalf("Crowsnest failed a check of its own:\n%s", output)
				case onCrowsnest.MatchString(output):
					served.Add(1)
				default:
					t.Log("it started no server")
				}
				passed.Add(1)
			})
		}
	}
	t.Cleanup(func() {
		t.Logf("%d of upstream's tests passed, of which %d started servers on Crowsnest", passed.Load(), served.Load())
		if served.Load() == 0 {
			t.Error("no server ran on Crowsnest")
		}
	})
}

func copyKubernetes(t *testing.T) scratch {
	server := filepath.Join(repository(t), "apiserver")
	s := copyModule(t, "k8s.io/kubernetes", server)
	useReleasedStaging(s, server)
	s.requireCrowsnest(server)

	expect.NoError(t, os.Mkdir(s.path("test/crowsnest"), 0o755))
	write(t, s.path("test/crowsnest/crowsnest.go"), read(t, "testdata/kubernetes.go"))
	expect.NoError(t, os.CopyFS(s.path("test/crowsnest/wiring"), os.DirFS(filepath.Join(server, "wiring"))))
	// The fixture in the file gets a variable, ours, just before the line that has first.
	join := func(file, first string) {
		s.insertBefore(file, first, "ours := crowsnest.New(); defer ours.Report()")
		s.insertBefore(file, "import (", `import "k8s.io/kubernetes/test/crowsnest"`)
	}
	replace := func(file, old, with string) {
		editLine(t, s.path(file), old, func(line string) string { return strings.Replace(line, old, with, 1) })
	}

	const whole = "cmd/kube-apiserver/app/testing/testserver.go"
	join(whole, "app.NewConfig(")
	replace(whole, "app.NewConfig(", "ours.NewConfig(")

	// This one has no Pods or Nodes.
	const generic = "pkg/controlplane/apiserver/samples/generic/server/testing/testserver.go"
	join(generic, "config.Complete()")
	s.insertBefore(generic, "config.Complete()", "ours.Use(&config.Aggregator.GenericConfig.Config, &config.ControlPlane.Generic.RESTOptionsGetter, "+
		"&config.APIExtensions.GenericConfig.RESTOptionsGetter, &config.APIExtensions.ExtraConfig.CRDRESTOptionsGetter)")

	const core = "test/integration/framework/test_server.go"
	join(core, "controlplaneapiserver.BuildGenericConfig(")
	replace(core, "controlplaneapiserver.BuildGenericConfig(", "crowsnest.BuildGenericConfig(ours,")
	s.insertBefore(core, "kubeAPIServerConfig.Complete()", "ours.Use(kubeAPIServerConfig.ControlPlane.Generic); _ = controlplaneapiserver.BuildGenericConfig")
	return s
}

// useReleasedStaging takes the staging modules, which a module's zip lacks, at the versions that the
// module in the directory user has. It gets all its other versions too, and so shares its compiled packages.
func useReleasedStaging(s scratch, user string) {
	theirs := read(s.t, s.path("go.mod"))
	write(s.t, s.path("go.mod"), read(s.t, filepath.Join(user, "go.mod")))
	edits := []string{"mod", "edit", "-module=k8s.io/kubernetes", "-droprequire=k8s.io/kubernetes"}
	ours, release := read(s.t, s.path("go.mod")), goCommand(s.t, user, "list", "-m", "-f", "{{.Version}}", "k8s.io/apiserver")
	for _, required := range regexp.MustCompile(`(?m)^\t(\S+) (v\S+)`).FindAllStringSubmatch(theirs, -1) {
		module, version := required[1], required[2]
		if version == "v0.0.0" {
			version = release
		}
		if !regexp.MustCompile(`(?m)^\t` + regexp.QuoteMeta(module) + ` v(0\.0\.0-|0\.[1-9]|0\.0\.[1-9]|[1-9])`).MatchString(ours) {
			edits = append(edits, "-require="+module+"@"+version)
		}
	}
	goCommand(s.t, s.dir, edits...)
}
