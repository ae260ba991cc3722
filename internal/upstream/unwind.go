package upstream

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"k8s.io/apiserver/pkg/endpoints/metrics"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/server/routine"
)

// The watch handler asks its context for a routine.Task. If there is one, it leaves there the function that serves
// the watch, and returns. So do the routers, of which only one has anything left to do: it records the request, with
// metrics.MonitorRequest, whose first act is to ask the same context for the RequestInfo.

const (
	monitorRequest = "k8s.io/apiserver/pkg/endpoints/metrics.MonitorRequest"
	customHandler  = "k8s.io/apiextensions-apiserver/pkg/apiserver.(*crdHandler).ServeHTTP"
)

// passiveRouters start the names of the functions that need not see the end of a watch.
var passiveRouters = []string{
	handlersPackage + "ListResource.",
	"k8s.io/apiserver/pkg/endpoints.restfulListResource.",
	"k8s.io/apiserver/pkg/endpoints/metrics.Instrument",
	"k8s.io/apiserver/pkg/server.director.",
	"k8s.io/apiserver/pkg/server/mux.",
	"k8s.io/apiserver/pkg/server/filters.withWaitGroup.", // leaves watches alone
	"k8s.io/kube-aggregator/pkg/apiserver.(*proxyHandler).",
	"github.com/emicklei/go-restful/v3.(*Container).",
	"net/http.",
	customHandler,
}

// Unwinder is the context of a watch request whose routers may return before it is served.
type Unwinder struct {
	context.Context
	task routine.Task
	// allowed is set from when storage has said so until the routers have returned.
	allowed atomic.Bool
	// resuming is set while the routers run for a watch that is under way, whose answer is in no metric.
	resuming atomic.Bool
	custom   bool
}

// NewUnwinder returns nil if the server unwinds watches itself, under APIServingWithRoutine.
func NewUnwinder(ctx context.Context) *Unwinder {
	if routine.TaskFrom(ctx) != nil {
		return nil
	}
	u := &Unwinder{}
	u.Context = routine.WithTask(ctx, &u.task)
	return u
}

// Allow must be called by storage. It reports false unless nobody between there and the filter would notice, and the
// labels of the request's metrics are certain. Those of a deprecated version, which has a warning, are not.
func (u *Unwinder) Allow(info *request.RequestInfo, response func() http.Header) bool {
	stack := callStack()
	if !passesOnly(stack, WatchCalls, passiveRouters) || info.Subresource != "" || strings.Contains(info.Path, "/"+info.APIVersion+"/watch/") {
		return false
	}
	if header := response(); !u.resuming.Load() && (header.Get("Warning") != "" || header.Get("Content-Encoding") != "") {
		return false
	}
	u.custom = slices.Contains(stack, customHandler)
	u.allowed.Store(true)
	return true
}

// Value implements context.Context.
func (u *Unwinder) Value(key any) any {
	value := u.Context.Value(key)
	switch value.(type) {
	case *routine.Task:
		if !u.allowed.Load() {
			return nil
		}
	case *request.RequestInfo:
		// The stack also shows that this is the handler's goroutine, to which the task belongs.
		if resuming := u.resuming.Load(); (resuming || u.allowed.Load()) && calledNearBy(monitorRequest) && (resuming || u.task.Func != nil) {
			ExitHandler()
		}
	}
	return value
}

// Route calls the routers. It returns what serves the watch, unless they have answered by themselves, and whether
// Record is due after that.
func (u *Unwinder) Route(req *http.Request, routers func()) (serve func(), unrecorded bool) {
	u.resuming.Store(Resumes(req.Context()))
	defer u.resuming.Store(false)
	defer u.allowed.Store(false)
	unrecorded = CatchExit(routers)
	serve, u.task.Func = u.task.Func, nil
	return serve, unrecorded
}

// Record does what the router would have done at the end of the watch.
func (u *Unwinder) Record(req *http.Request, info *request.RequestInfo, status, size int) {
	verb, scope := "LIST", "cluster" // of the route
	switch {
	case u.custom:
		verb, scope = "WATCH", metrics.CleanScope(info)
	case info.Namespace != "":
		scope = "namespace"
	}
	var elapsed time.Duration
	if received, ok := request.ReceivedTimestampFrom(u); ok {
		elapsed = time.Since(received)
	}
	metrics.MonitorRequest(req, verb, info.APIGroup, info.APIVersion, info.Resource, "", scope, metrics.APIServerComponent, false, "", status, size, elapsed)
}
