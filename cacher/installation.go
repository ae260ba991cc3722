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

// installation is what a Cacher knows of its server after Install. It tells the log of the two
// ways to install only in part. Either is correct, but slower than its owner expects.
type installation struct {
	cacher *Cacher

	// chainRuns is set once any request has come through the chain that has the filter, and bypassed
	// if a list or watch came another way before that.
	chainRuns, bypassed atomic.Bool
	// strays has the schema.GroupResource of each resource that was found on other storage.
	strays sync.Map
}

// resource returns the sharing of a new store. Without sharing that is nil, and takes no request.
func (in *installation) resource(example runtime.Object, metrics *telemetry.Resource) *share.Resource {
	if in == nil || !in.cacher.settings.SharedBytes {
		return nil
	}
	return share.NewResource(example, in.cacher.settings.CheckSharedEvery, metrics)
}

// serving reports whether the server is known to have had a request.
func (in *installation) serving() bool { return in != nil && in.chainRuns.Load() }

func (in *installation) noteChainRuns() {
	if !in.chainRuns.Load() {
		in.chainRuns.Store(true)
	}
}

// checkFiltered is told of each list and watch that reaches a cache. Those that a handler makes for
// itself, as the stream's does, do not pass the filter even where it is in place.
func (in *installation) checkFiltered(ctx context.Context) {
	if in == nil || in.chainRuns.Load() {
		return
	}
	// Code in the process makes up request information too, but has no time of arrival.
	_, overHTTP := request.ReceivedTimestampFrom(ctx)
	if info, ok := request.RequestInfoFrom(ctx); ok && overHTTP && (info.Verb == "list" || info.Verb == "watch") && info.IsResourceRequest {
		if in.bypassed.CompareAndSwap(false, true) {
			klog.Background().WithName("crowsnest").Error(nil, "Requests bypass the filter of cacher.Install, so no bytes are shared: "+
				"call it on the outermost server's configuration, after BuildHandlerChainFunc has been set", "path", info.Path)
		}
	}
}

// Knows implements share.Observer. It disregards the groups of stores, since two groups may have one.
func (in *installation) Knows(info *request.RequestInfo) bool {
	_, told := in.strays.Load(schema.GroupResource{Group: info.APIGroup, Resource: info.Resource})
	return told || slices.ContainsFunc(in.cacher.all(), func(r *Resource) bool { return r.name.Resource == info.Resource })
}

// Listed implements share.Observer.
func (in *installation) Listed(info *request.RequestInfo) {
	name := schema.GroupResource{Group: info.APIGroup, Resource: info.Resource}
	if _, told := in.strays.LoadOrStore(name, struct{}{}); !told {
		klog.Background().WithName("crowsnest").Info("A resource is not on Crowsnest: if it is stored in etcd, pass its RESTOptionsGetter to Cacher.Wrap", "resource", name.String())
	}
}
