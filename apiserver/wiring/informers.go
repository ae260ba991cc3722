package wiring

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/informers/internalinterfaces"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/kubernetes/pkg/api/legacyscheme"
	tokens "k8s.io/kubernetes/pkg/controller/serviceaccount"
	"k8s.io/kubernetes/pkg/controlplane/apiserver/options"
	"k8s.io/kubernetes/pkg/serviceaccount"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/cacher/informer"
)

// large has the resources that grow with a cluster, that every kube-apiserver has an informer of, and of which it
// mostly reads one object at a time. The others are small, or are listed for each request, and are better left decoded.
var large = map[string]runtime.Object{"pods": &corev1.Pod{}, "secrets": &corev1.Secret{}, "nodes": &corev1.Node{}}

// chosen leaves out what is not cached, as there are no entries to hold.
func chosen(etcd *genericoptions.EtcdOptions, loopback []string) (map[string]runtime.Object, error) {
	sizes, err := genericoptions.ParseWatchCacheSizes(etcd.WatchCacheSizes)
	if err != nil {
		return nil, err
	}
	for _, resource := range loopback {
		if large[resource] == nil {
			return nil, fmt.Errorf("the loopback informers may be of pods, secrets and nodes, but not of %q", resource)
		}
	}
	resources := maps.Clone(large)
	maps.DeleteFunc(resources, func(resource string, _ runtime.Object) bool {
		size, sized := sizes[corev1.Resource(resource)]
		return !etcd.EnableWatchCache || sized && size <= 0 || slices.Contains(loopback, resource)
	})
	return resources, nil
}

// WithInformers calls configure, which must pass kube to upstream's BuildGenericConfig. The informer factory that this
// makes then reads Pods, Secrets and Nodes from caches, on which the caller must put the server's storage.
//
// It is for a server that cannot use [NewConfig].
func WithInformers(caches *cacher.Cacher, kube options.CompletedOptions, o Options, configure func() error) error {
	resources, err := chosen(kube.Etcd, o.LoopbackInformers)
	switch {
	case err != nil:
		return err
	case len(resources) == 0:
		return configure()
	case kube.Authentication == nil || kube.Authentication.ServiceAccounts == nil:
		return errors.New("the server's options have no service accounts")
	}
	// This hook is the first to be given the factory, before anything has asked it for these types.
	hook := &kube.Authentication.ServiceAccounts.OptionalTokenGetter
	theirs := *hook
	defer func() { *hook = theirs }()
	failure := errors.New("the server was configured without the authentication options that were given")
	*hook = func(factory informers.SharedInformerFactory) serviceaccount.ServiceAccountTokenGetter {
		f := &revealingFactory{SharedInformerFactory: factory}
		failure = nil
		for resource, object := range resources {
			failure = errors.Join(failure, informer.Register(f, informer.Config{
				Cacher: caches, Resource: corev1.SchemeGroupVersion.WithResource(resource), Object: object, Scheme: legacyscheme.Scheme,
			}))
		}
		if theirs != nil {
			return theirs(factory)
		}
		// With the hook set, the server does not make its usual getter.
		core, admission := factory.Core().V1(), factory.Admissionregistration().V1()
		return tokens.NewGetterFromClient(f.client, core.Secrets().Lister(), core.ServiceAccounts().Lister(), core.Pods().Lister(), core.Nodes().Lister(),
			admission.ValidatingWebhookConfigurations().Lister(), admission.MutatingWebhookConfigurations().Lister())
	}
	if err := configure(); err != nil {
		return err
	}
	return failure
}

// revealingFactory notes the factory's loopback client when it makes an informer.
type revealingFactory struct {
	informers.SharedInformerFactory
	client kubernetes.Interface
}

func (f *revealingFactory) InformerFor(obj runtime.Object, newInformer internalinterfaces.NewInformerFunc) cache.SharedIndexInformer {
	return f.SharedInformerFactory.InformerFor(obj, func(client kubernetes.Interface, resync time.Duration) cache.SharedIndexInformer {
		f.client = client
		return newInformer(client, resync)
	})
}
