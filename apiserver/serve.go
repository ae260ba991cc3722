package main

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

// serve runs upstream's three servers on Crowsnest until ctx ends.
func serve(ctx context.Context, kube options.CompletedOptions, option cacher.Option) error {
	klog.FromContext(ctx).Info("Starting kube-apiserver on Crowsnest", "version", version.Get())
	config, err := configure(kube, option)
	if err != nil {
		return fmt.Errorf("configuring the server: %w", err)
	}
	chain, err := app.CreateServerChain(config)
	if err != nil {
		return fmt.Errorf("creating the server: %w", err)
	}
	server, err := chain.PrepareRun()
	if err != nil {
		return fmt.Errorf("preparing the server: %w", err)
	}
	return server.Run(ctx)
}

// configure puts all of the server's storage on one Cacher.
func configure(kube options.CompletedOptions, option cacher.Option) (_ app.CompletedConfig, err error) {
	// The metrics of the server's own informers carry this name, so it is the same in both modes.
	if kube.InformerName, err = cache.NewInformerName("kube-apiserver"); err != nil {
		return app.CompletedConfig{}, err
	}
	config, err := app.NewConfig(kube)
	if err != nil {
		return app.CompletedConfig{}, err
	}

	// Requests enter through the aggregator's handler chain, and no other. It stores APIServices.
	caches, err := cacher.Install(&config.Aggregator.GenericConfig.Config, option)
	if err != nil {
		return app.CompletedConfig{}, err
	}
	for _, getter := range []*generic.RESTOptionsGetter{
		&config.KubeAPIs.ControlPlane.Generic.RESTOptionsGetter, // built-in resources
		&config.ApiExtensions.GenericConfig.RESTOptionsGetter,   // CustomResourceDefinitions
		&config.ApiExtensions.ExtraConfig.CRDRESTOptionsGetter,  // custom resources
	} {
		*getter = caches.Wrap(*getter)
	}
	return config.Complete()
}
