package server

import (
	"fmt"

	genericapiserver "k8s.io/apiserver/pkg/server"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/cacher/stream"
	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
	"github.com/crowsnest/crowsnest/example/internal/registry"
	"github.com/crowsnest/crowsnest/example/internal/standalone"
)

const name = "crowsnest-example"

// build assembles the API server. access is nil for an aggregated one.
func build(o *Options, access *standalone.Access) (*genericapiserver.GenericAPIServer, *cacher.Cacher, error) {
	config, err := newConfig(o, access)
	if err != nil {
		return nil, nil, err
	}

	// This line puts every resource on Crowsnest, and adds its readiness check and status view.
	cache, err := cacher.Install(&config.Config, o.Cache.Option())
	if err != nil {
		return nil, nil, err
	}
	config.LongRunningFunc = stream.LongRunning(config.LongRunningFunc)

	server, err := config.Complete().New(name, genericapiserver.NewEmptyDelegate())
	if err != nil {
		return nil, nil, err
	}
	if access != nil {
		// Handlers on this mux are behind the server's authentication and authorization.
		access.Page.Install(server.Handler.NonGoRestfulMux)
	}

	group, err := registry.Install(server, config.RESTOptionsGetter)
	if err != nil {
		return nil, nil, err
	}
	if err := stream.Install(server, stream.Config{}, group); err != nil {
		server.Destroy()
		return nil, nil, err
	}
	return server, cache, nil
}

func newConfig(o *Options, access *standalone.Access) (*genericapiserver.RecommendedConfig, error) {
	config := genericapiserver.NewRecommendedConfig(registry.Codecs)
	namer := registry.DefinitionNamer()
	config.OpenAPIConfig = genericapiserver.DefaultOpenAPIConfig(v1alpha1.OpenAPIDefinitions, namer)
	config.OpenAPIV3Config = genericapiserver.DefaultOpenAPIV3Config(v1alpha1.OpenAPIDefinitions, namer)
	config.OpenAPIConfig.Info.Title, config.OpenAPIV3Config.Info.Title = name, name

	if err := o.Recommended.SecureServing.MaybeDefaultWithSelfSignedCerts("localhost", nil, nil); err != nil {
		return nil, fmt.Errorf("making a serving certificate: %w", err)
	}
	if err := o.Generic.ApplyTo(&config.Config); err != nil {
		return nil, err
	}
	if err := o.Recommended.ApplyTo(config); err != nil {
		return nil, err
	}
	if access != nil {
		return config, access.ApplyTo(&config.Config)
	}
	return config, nil
}
