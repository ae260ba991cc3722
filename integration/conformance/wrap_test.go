package conformance

import (
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/apiserver/pkg/server/options"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

const (
	module  = "github.com/crowsnest/crowsnest"
	library = module + "/cacher"
	testKit = library + "/cachertest"
)

func TestLibraryLinksNoTestCode(t *testing.T) {
	t.Parallel()
	unwanted := regexp.MustCompile(`^go\.etcd\.io/(etcd/server|etcd/etcdutl|bbolt|raft)|^k8s\.io/apiserver/.*/(testing|testserver)(/|$)|/integration/testenv`)
	forServers := slices.DeleteFunc(goList(t, library+"/..."), func(name string) bool { return name == testKit })
	linked := goList(t, append([]string{"-deps"}, forServers...)...)
	for _, name := range []string{library, library + "/informer", library + "/subscriber", library + "/stream"} {
		if !slices.Contains(linked, name) {
			t.Fatalf("go list did not find %s", name)
		}
	}
	for _, name := range linked {
		if unwanted.MatchString(name) {
			t.Errorf("importing the library links %s", name)
		}
	}
}

func TestCachertestLinksOnlyEtcdBesideTheLibrary(t *testing.T) {
	t.Parallel()
	unwanted := regexp.MustCompile(`^go\.etcd\.io/etcd/etcdutl|^go\.uber\.org/goleak|^k8s\.io/apiserver/.*/(testing|testserver|example)(/|$)|/integration/testenv`)
	linked := goList(t, "-deps", testKit)
	if !slices.Contains(linked, "go.etcd.io/etcd/server/v3/embed") {
		t.Fatalf("go list did not find etcd's server under %s", testKit)
	}
	for _, name := range linked {
		if unwanted.MatchString(name) {
			t.Errorf("importing cachertest links %s", name)
		}
	}
}

// A copy of the example lies in another module, from which only the library can be imported.
func TestExampleImportsOnlyTheLibrary(t *testing.T) {
	t.Parallel()
	const example = module + "/example"
	servers := slices.DeleteFunc(goList(t, example+"/..."), func(name string) bool { return name == example+"/cmd/kube-run" })
	imported := goList(t, append([]string{"-f", `{{join .Imports "\n"}}`}, servers...)...)
	if !slices.Contains(imported, library) {
		t.Fatalf("go list did not find %s", library)
	}
	for _, name := range imported {
		if strings.HasPrefix(name, module) && !strings.HasPrefix(name, library) && !strings.HasPrefix(name, example) {
			t.Errorf("the example imports %s", name)
		}
	}
}

func TestWrapObeysWatchCacheFlags(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		watchCache bool
		sizes      []string
		cached     map[string]bool
	}{
		"default":             {true, nil, map[string]bool{"pods": true, "events": true}},
		"--watch-cache=false": {false, nil, map[string]bool{"pods": false, "events": false}},
		"--watch-cache-sizes": {true, []string{"events#0", "pods#100"}, map[string]bool{"pods": true, "events": false}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			_, proxy, pods := startProxied(t)
			flags := options.NewEtcdOptions(&pods.Config.Config)
			flags.EnableWatchCache, flags.WatchCacheSizes = c.watchCache, c.sizes
			getter := cacher.Wrap(flags.CreateRESTOptionsGetter(&options.SimpleStorageFactory{StorageConfig: flags.StorageConfig}, nil, nil))
			for name, want := range c.cached {
				resource := testenv.NewResource(name, proxy.Transport())
				restOptions, err := getter.GetRESTOptions(resource.Config.GroupResource, testenv.NewPod())
				expect.NoError(t, err)
				resource.Config = *restOptions.StorageConfig
				store, err := resource.Open(t, restOptions.Decorator)
				expect.NoError(t, err)
				exercise(t, store.WaitReady(t))

				scans := proxy.Counts().Scans
				expect.Equal(t, "objects in "+name, len(store.MustList(t, testenv.Query{}).Items), 1)
				expect.Equal(t, name+" are cached", proxy.Counts().Scans == scans, want)
			}
		})
	}
}

func TestBadOptionIsNamed(t *testing.T) {
	t.Parallel()
	etcd := testenv.StartEtcd(t)
	letters := func(s string) string { return regexp.MustCompile(`[^a-z]`).ReplaceAllString(strings.ToLower(s), "") }
	expectNamed := func(name string, resource *testenv.Resource, opts ...cacher.Option) {
		t.Helper()
		if _, err := resource.Open(t, cacher.Decorator(opts...)); err == nil || !strings.Contains(letters(err.Error()), letters(name)) {
			t.Errorf("a bad %s gave %v, want an error that names it", name, err)
		}
	}
	for name, option := range map[string]cacher.Option{
		"MemoryBudget":      cacher.WithMemoryBudget(-1),
		"MaxWatchers":       cacher.WithMaxWatchers(-1),
		"MaxFallbackScans":  cacher.WithMaxFallbackScans(-1),
		"BackfillRevisions": cacher.WithBackfillRevisions(-1),
		"AuditInterval":     cacher.WithAuditInterval(-time.Second),
	} {
		expectNamed(name, testenv.Pods(etcd.Transport()), option)
	}
	for name, spoil := range map[string]func(*testenv.Resource){
		"EventsHistoryWindow": func(r *testenv.Resource) { r.Config.EventsHistoryWindow = time.Second },
		"WatchCacheMaxEvents": func(r *testenv.Resource) { r.Config.WatchCacheMaxEvents = 5 },
		"Codec":               func(r *testenv.Resource) { r.Config.Codec = nil },
		"Prefix":              func(r *testenv.Resource) { r.Prefix = "pods" },
	} {
		pods := testenv.Pods(etcd.Transport())
		spoil(pods)
		expectNamed(name, pods)
	}
}
