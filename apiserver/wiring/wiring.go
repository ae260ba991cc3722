// Package wiring puts upstream's kube-apiserver on Crowsnest, without patching it. A distribution that embeds the
// server calls [Run] in the place of app.Run, or [NewConfig] in the place of app.NewConfig.
package wiring

import (
	"context"
	"fmt"

	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/client-go/tools/cache"
	"k8s.io/component-base/version"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/cmd/kube-apiserver/app"
	"k8s.io/kubernetes/cmd/kube-apiserver/app/options"

	"github.com/crowsnest/crowsnest/cacher"
)

// Options are Crowsnest's own. The zero value has the defaults.
type Options struct {
	// Cache may be nil. cacher.Options.Option makes one from flags.
	Cache cacher.Option
	// LoopbackInformers names those of "pods", "secrets" and "nodes" that are left to client-go's informers. That is for
	// a resource which an admission policy lists for each request, or which the server does not have.
	LoopbackInformers []string
}

// Run serves until ctx ends.
func Run(ctx context.Context, kube options.CompletedOptions, o Options) (err error) {
	klog.FromContext(ctx).Info("Starting kube-apiserver on Crowsnest", "version", version.Get().GitVersion)
	// The metrics of the server's own informers carry this name, so it is the same as on stock.
	if kube.InformerName == nil {
		if kube.InformerName, err = cache.NewInformerName("kube-apiserver"); err != nil {
			return err
		}
	}
	config, _, err := NewConfig(kube, o)
	if err != nil {
		return fmt.Errorf("configuring the server: %w", err)
	}
	completed, err := config.Complete()
	if err != nil {
		return fmt.Errorf("configuring the server: %w", err)
	}
	chain, err := app.CreateServerChain(completed)
	if err != nil {
		return fmt.Errorf("creating the server: %w", err)
	}
	server, err := chain.PrepareRun()
	if err != nil {
		return fmt.Errorf("preparing the server: %w", err)
	}
	return server.Run(ctx)
}

// NewConfig returns upstream's configuration with all of its storage, and its large informers, on one Cacher.
func NewConfig(kube options.CompletedOptions, o Options) (*app.Config, *cacher.Cacher, error) {
	caches, err := cacher.New(o.Cache)
	if err != nil {
		return nil, nil, err
	}
	var config *app.Config
	err = WithInformers(caches, kube.CompletedOptions, o, func() (err error) {
		config, err = app.NewConfig(kube)
		return err
	})
	if err != nil {
		return nil, nil, err
	}

	// Requests enter through the aggregator's handler chain, and no other. It stores APIServices.
	if err := caches.Install(&config.Aggregator.GenericConfig.Config); err != nil {
		return nil, nil, err
	}
	for _, getter := range []*generic.RESTOptionsGetter{
		&config.KubeAPIs.ControlPlane.Generic.RESTOptionsGetter, // built-in resources
		&config.ApiExtensions.GenericConfig.RESTOptionsGetter,   // CustomResourceDefinitions
		&config.ApiExtensions.ExtraConfig.CRDRESTOptionsGetter,  // custom resources
	} {
		*getter = caches.Wrap(*getter)
	}
	return config, caches, nil
}
