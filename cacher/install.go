package cacher

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/endpoints/request"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/clients"
	"github.com/crowsnest/crowsnest/internal/share"
)

// Install puts a server on Crowsnest. Call it after the etcd options have been applied to config,
// and after any change to its BuildHandlerChainFunc.
//
// It wraps config.RESTOptionsGetter as [Wrap] does, adds [Cacher.ReadyzCheck] to /readyz, and
// serves [Cacher.StatusHandler] at [StatusPath], behind the server's authentication and authorization.
// It counts each client's lists, watches and writes for that view.
// It also ends the handler chain with a filter that answers lists, and the initial events of watches,
// a batch at a time and from bytes that all clients share. That applies only where it cannot change the
// answer: a registry that declares its own List is served whole, when there is memory for it.
//
// Of several servers that delegate to each other, only the outermost runs its handler chain.
// Install on that one's config, and pass the others' getters to [Cacher.Wrap].
func Install(config *genericapiserver.Config, opts ...Option) (*Cacher, error) {
	if err := checkConfig(config); err != nil {
		return nil, err
	}
	c, err := New(opts...)
	if err == nil {
		err = c.Install(config)
	}
	if err != nil {
		return nil, err
	}
	return c, nil
}

var errInstalled = errors.New("cacher.Install found the storage on Crowsnest already: call it once, and in place of cacher.Wrap")

func checkConfig(config *genericapiserver.Config) error {
	switch {
	case config == nil:
		return errors.New("cacher.Install was given a nil configuration")
	case config.RESTOptionsGetter == nil:
		return errors.New("cacher.Install found no RESTOptionsGetter: call it after the etcd options have been applied")
	case config.BuildHandlerChainFunc == nil:
		return errors.New("cacher.Install found no BuildHandlerChainFunc: make the configuration with NewConfig or NewRecommendedConfig")
	}
	if _, done := config.RESTOptionsGetter.(*wrapped); done {
		return errInstalled
	}
	return nil
}

// Install is the function [Install] for a Cacher from [New].
func (c *Cacher) Install(config *genericapiserver.Config) error {
	if err := checkConfig(config); err != nil {
		return err
	}
	if c.server.clients != nil {
		return errInstalled
	}
	c.server.clients = clients.NewTable()
	config.RESTOptionsGetter = c.Wrap(config.RESTOptionsGetter)
	// The configurations of a chain of servers are shallow copies of one, and share this slice.
	config.ReadyzChecks = append(slices.Clip(config.ReadyzChecks), c.ReadyzCheck())
	buildChain := config.BuildHandlerChainFunc
	config.BuildHandlerChainFunc = func(api http.Handler, config *genericapiserver.Config) http.Handler {
		c.server.requestTimeout.Store(int64(config.RequestTimeout))
		c.server.loopback.Store(config.LoopbackClientConfig)
		chain := func(api http.Handler) http.Handler {
			return buildChain(c.withStatus(c.server.clients.Filter(api)), config)
		}
		if !c.settings.SharedBytes {
			return chain(api)
		}
		quiet := share.QuietWatches{Settle: c.settings.WatchSettle, Quiet: c.settings.WatchQuiet}
		return share.Outermost(chain(share.Filter(api, &unwrapped{resources: c.all}, c.budget.Loans(), quiet)))
	}
	return nil
}

func (c *Cacher) withStatus(api http.Handler) http.Handler {
	status := c.StatusHandler()
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if !c.server.chainRuns.Load() {
			c.server.chainRuns.Store(true)
		}
		if req.URL.Path == StatusPath {
			status.ServeHTTP(w, req)
		} else {
			api.ServeHTTP(w, req)
		}
	})
}

// server is what a Cacher knows of the API server around it. Without Install that is nothing.
type server struct {
	clients *clients.Table // set by Install
	// These two are set once the server has built its handler chain.
	requestTimeout atomic.Int64 // in nanoseconds
	loopback       atomic.Pointer[rest.Config]
	// chainRuns is set once any request has come through the chain that has the filter, and bypassed
	// if a list or watch came another way before that.
	chainRuns, bypassed atomic.Bool
}

const filterBypassed = "requests bypass the filter of cacher.Install"

// whyNoFilter says why Crowsnest sees nothing of the server's HTTP requests, if that is so.
func (s *server) whyNoFilter() string {
	switch {
	case s.clients == nil:
		return "the server does not use cacher.Install"
	case s.bypassed.Load():
		return filterBypassed
	}
	return ""
}

// checkFiltered is told of each list and watch that reaches a cache. Those that a handler makes for
// itself, as the stream's does, do not pass the filter even where it is in place.
func (s *server) checkFiltered(ctx context.Context) {
	if s.clients == nil || s.chainRuns.Load() {
		return
	}
	// Code in the process makes up request information too, but has no time of arrival.
	_, overHTTP := request.ReceivedTimestampFrom(ctx)
	if info, ok := request.RequestInfoFrom(ctx); ok && overHTTP && (info.Verb == "list" || info.Verb == "watch") && info.IsResourceRequest {
		if s.bypassed.CompareAndSwap(false, true) {
			klog.Background().WithName("crowsnest").Error(nil, "Requests bypass the filter of cacher.Install, so no bytes are shared: "+
				"call it on the outermost server's configuration, after BuildHandlerChainFunc has been set", "path", info.Path)
		}
	}
}

// unwrapped is a share.Observer. It tells the log of each resource that a server has left on other storage,
// which is correct, but slower than its owner expects.
type unwrapped struct {
	resources func() []*Resource
	told      sync.Map // its keys are of type schema.GroupResource
}

// Knows implements share.Observer. It disregards the groups of stores, since two groups may have one.
func (s *unwrapped) Knows(info *request.RequestInfo) bool {
	_, told := s.told.Load(schema.GroupResource{Group: info.APIGroup, Resource: info.Resource})
	return told || slices.ContainsFunc(s.resources(), func(r *Resource) bool { return r.name.Resource == info.Resource })
}

// Listed implements share.Observer.
func (s *unwrapped) Listed(info *request.RequestInfo) {
	name := schema.GroupResource{Group: info.APIGroup, Resource: info.Resource}
	if _, told := s.told.LoadOrStore(name, struct{}{}); !told {
		klog.Background().WithName("crowsnest").Info("A resource is not on Crowsnest: if it is stored in etcd, pass its RESTOptionsGetter to Cacher.Wrap", "resource", name.String())
	}
}
