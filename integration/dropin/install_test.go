package dropin

import (
	"net/http"
	"testing"

	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/registry/generic"
	genericapiserver "k8s.io/apiserver/pkg/server"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestInstallAddsReadinessAndStatus(t *testing.T) {
	t.Parallel()
	etcd := testenv.StartEtcd(t)
	s := startPods(t, crowsnest, etcd.Transport())
	s.await(t, "/readyz")
	expect.Contains(t, "readiness", s.must(t, get("/readyz?verbose")).Body, "[+]crowsnest-caches ok")
	resources := decode[cacher.Status](t, s.must(t, get(cacher.StatusPath)).Body).Resources
	if len(resources) != 1 || resources[0].Resource != "pods" {
		t.Errorf("the status view has %+v", resources)
	}
}

// A custom resource is opened by its first request, and its fill may hang on a webhook.
func TestReadinessDoesNotWaitForWhatIsOpenedOnDemand(t *testing.T) {
	t.Parallel()
	etcd := testenv.StartEtcd(t)
	proxy := testenv.StartProxy(t, etcd.Members[0])
	var getter generic.RESTOptionsGetter
	s := startPods(t, crowsnest, proxy.Transport(), func(s *podSetup) {
		s.installed = func(config *genericapiserver.Config) { getter = config.RESTOptionsGetter }
	}).filled(t)

	defer proxy.HoldScans()()
	options, err := getter.GetRESTOptions(example.Resource("late"), testenv.NewPod())
	expect.NoError(t, err)
	late, destroy, err := options.Decorator(options.StorageConfig, "/late", nil, nil, testenv.NewPod, testenv.NewPodList, testenv.PodAttrs, nil, nil)
	expect.NoError(t, err)
	defer destroy()
	expect.NoError(t, s.cache.ReadyzCheck().Check(nil))
	expect.Equal(t, "the late resource is ready", late.ReadinessCheck() == nil, false)
}

func TestAPartialInstallIsCorrectAndLogged(t *testing.T) {
	if delegated(t) {
		return
	}
	const bypassed, stray = "bypass the filter of cacher.Install", "is not on Crowsnest"
	etcd := testenv.StartEtcd(t)
	seedPods(etcd, testenv.ManyPods("a", 10, 0))
	whole := startPods(t, crowsnest, etcd.Transport()).filled(t)
	readTwice := func(s *podServer) {
		for _, r := range []request{get(allPods), zipped(allPods + watchList), get(allPods), get(podAPI + "/unknown")} {
			got, err := s.read(t.Context(), r)
			expect.NoError(t, err)
			want, err := whole.read(t.Context(), r)
			expect.NoError(t, err)
			if want.Head.Code != http.StatusNotFound {
				expectSame(t, r, got, want)
			}
		}
	}
	readTwice(whole)
	expect.Equal(t, "complaints about a whole installation", append(testenv.Logged(bypassed), testenv.Logged(stray)...), nil)

	for i, shared := range []bool{true, false} {
		readTwice(startPods(t, crowsnest, etcd.Transport(), withCache(cacher.WithSharedBytes(shared)), func(s *podSetup) {
			s.installed = func(config *genericapiserver.Config) {
				config.BuildHandlerChainFunc = genericapiserver.DefaultBuildHandlerChain
			}
		}).filled(t))
		expect.Equal(t, "lines about a replaced chain", len(testenv.Logged(bypassed)), i+1)
	}

	readTwice(startPods(t, crowsnest, etcd.Transport(), func(s *podSetup) {
		s.installed = func(config *genericapiserver.Config) {
			expect.NoError(t, s.etcd.ApplyTo(config))
		}
	}).filled(t))
	expect.Equal(t, "lines about a skipped getter", len(testenv.Logged(stray, "pods.example")), 1)
}

func TestInstallRefusesMistakes(t *testing.T) {
	t.Parallel()
	usable := func() *genericapiserver.Config {
		config := genericapiserver.NewConfig(testenv.Codecs)
		config.RESTOptionsGetter = generic.RESTOptions{}
		return config
	}
	installed, chainless, untouched := usable(), usable(), usable()
	_, err := cacher.Install(installed)
	expect.NoError(t, err)
	chainless.BuildHandlerChainFunc = nil
	for want, config := range map[string]*genericapiserver.Config{
		"nil configuration":      nil,
		"after the etcd options": genericapiserver.NewConfig(testenv.Codecs),
		"BuildHandlerChainFunc":  chainless,
		"call it once":           installed,
		"WithMaxWatchers":        untouched,
	} {
		if _, err := cacher.Install(config, cacher.WithMaxWatchers(0)); err == nil {
			t.Errorf("no error about %s", want)
		} else {
			expect.Contains(t, "the error", err.Error(), want)
		}
	}
	if _, err := cacher.Of(untouched.RESTOptionsGetter); err == nil {
		t.Error("a refused Install changed the configuration")
	}
}
