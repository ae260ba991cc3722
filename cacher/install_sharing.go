package cacher

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/share"
	"github.com/crowsnest/crowsnest/internal/telemetry"
)

// sharing is what a Cacher has if Install gave its server a filter. It tells the log of the two
// ways to install only in part. Either is correct, but slower than its owner expects.
type sharing struct {
	cacher *Cacher

	// chainRuns is set once any request has come through the chain that has the filter, and bypassed
	// if a list or watch came another way before that.
	chainRuns, bypassed atomic.Bool
	// strays has the schema.GroupResource of each resource that was found on other storage.
	strays sync.Map
}

// resource returns the sharing of a new store. Without sharing that is nil, and takes no request.
func (s *sharing) resource(example runtime.Object, metrics *telemetry.Resource) *share.Resource {
	if s == nil {
		return nil
	}
	return share.NewResource(example, s.cacher.settings.CheckSharedEvery, metrics)
}

func (s *sharing) noteChainRuns() {
	if s != nil && !s.chainRuns.Load() {
		s.chainRuns.Store(true)
	}
}

// checkFiltered is told of each list and watch that reaches a cache. Those that a handler makes for
// itself, as the stream's does, do not pass the filter even where it is in place.
func (s *sharing) checkFiltered(ctx context.Context) {
	if s == nil || s.chainRuns.Load() {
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

// Knows implements share.Observer. It disregards the groups of stores, since two groups may have one.
func (s *sharing) Knows(info *request.RequestInfo) bool {
	_, told := s.strays.Load(schema.GroupResource{Group: info.APIGroup, Resource: info.Resource})
	return told || slices.ContainsFunc(s.cacher.all(), func(r *Resource) bool { return r.name.Resource == info.Resource })
}

// Listed implements share.Observer.
func (s *sharing) Listed(info *request.RequestInfo) {
	name := schema.GroupResource{Group: info.APIGroup, Resource: info.Resource}
	if _, told := s.strays.LoadOrStore(name, struct{}{}); !told {
		klog.Background().WithName("crowsnest").Info("A resource is not on Crowsnest: if it is stored in etcd, pass its RESTOptionsGetter to Cacher.Wrap", "resource", name.String())
	}
}
