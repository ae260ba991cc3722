package cacher

import (
	"errors"
	"net/http"
	"slices"

	"k8s.io/apiserver/pkg/registry/generic"
	genericapiserver "k8s.io/apiserver/pkg/server"

	"github.com/crowsnest/crowsnest/internal/clients"
	"github.com/crowsnest/crowsnest/internal/share"
)

// Install puts a server on Crowsnest. Call it after the etcd options have been applied to config,
// and after any change to its BuildHandlerChainFunc.
//
// It wraps config.RESTOptionsGetter as [Wrap] does, adds [Cacher.ReadyzCheck] to /readyz, and
// serves [Cacher.StatusHandler] at [StatusPath], behind the server's authentication and authorization.
// It counts each client's lists and watches for that view.
// It also ends the handler chain with a filter that answers lists, and the initial events of watches,
// from bytes that all clients share. That applies only where it cannot change the answer: a registry
// that declares its own List or Watch is served as before.
//
// Of several servers that delegate to each other, only the outermost runs its handler chain.
// Install on that one's config, and pass the others' getters to [Cacher.Wrap].
func Install(config *genericapiserver.Config, opts ...Option) (*Cacher, error) {
	switch {
	case config == nil:
		return nil, errors.New("cacher.Install was given a nil configuration")
	case config.RESTOptionsGetter == nil:
		return nil, errors.New("cacher.Install found no RESTOptionsGetter: call it after the etcd options have been applied")
	case config.BuildHandlerChainFunc == nil:
		return nil, errors.New("cacher.Install found no BuildHandlerChainFunc: make the configuration with NewConfig or NewRecommendedConfig")
	}
	if _, done := config.RESTOptionsGetter.(*wrapped); done {
		return nil, errors.New("cacher.Install found the storage on Crowsnest already: call it once, and in place of cacher.Wrap")
	}
	c := newCacher(opts)
	if c.invalid != nil {
		return nil, c.invalid
	}
	c.clients, c.installation = clients.NewTable(), &installation{cacher: c}
	config.RESTOptionsGetter = c.Wrap(config.RESTOptionsGetter)
	// The configurations of a chain of servers are shallow copies of one, and share this slice.
	config.ReadyzChecks = append(slices.Clip(config.ReadyzChecks), c.ReadyzCheck())
	buildChain := config.BuildHandlerChainFunc
	config.BuildHandlerChainFunc = func(api http.Handler, config *genericapiserver.Config) http.Handler {
		c.requestTimeout.Store(int64(config.RequestTimeout))
		if c.settings.SharedBytes {
			api = share.Filter(api, c.installation)
		}
		return buildChain(c.withStatus(c.clients.Filter(api)), config)
	}
	return c, nil
}

// Wrap is like the function [Wrap], but puts the getter's resources on c: they share its memory
// budget, connections, readiness check and status view.
func (c *Cacher) Wrap(getter generic.RESTOptionsGetter) generic.RESTOptionsGetter {
	if w, done := getter.(*wrapped); done {
		getter = w.getter
	}
	return &wrapped{getter: getter, cacher: c}
}

func (c *Cacher) withStatus(api http.Handler) http.Handler {
	status := c.StatusHandler()
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		c.installation.noteChainRuns()
		if req.URL.Path == StatusPath {
			status.ServeHTTP(w, req)
		} else {
			api.ServeHTTP(w, req)
		}
	})
}
