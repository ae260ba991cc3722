package share

import (
	"context"
	"maps"
	"net/http"

	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/endpoints/responsewriter"

	"github.com/crowsnest/crowsnest/internal/upstream"
)

// exchange is one client's list or watch. Its fields do not change once it is in a context.
type exchange struct {
	// api is what the filter passes requests to.
	api  http.Handler
	req  *http.Request // as it was passed on
	info *request.RequestInfo
	w    http.ResponseWriter // as it came in
	// One of these is set, and is what the server writes to.
	list  *listWriter
	watch *watchWriter
}

type exchangeKey struct{}

func exchangeFrom(ctx context.Context) *exchange {
	x, _ := ctx.Value(exchangeKey{}).(*exchange)
	return x
}

// Filter returns the handler that must be the innermost of the chain, in front of api.
func Filter(api http.Handler, observer Observer) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		info, _ := request.RequestInfoFrom(req.Context())
		if info == nil || !info.IsResourceRequest || info.Verb != "list" && info.Verb != "watch" {
			api.ServeHTTP(w, req)
			return
		}
		x := &exchange{api: api, info: info, w: w}
		x.req = req.WithContext(context.WithValue(req.Context(), exchangeKey{}, x))
		x.req.Header = maps.Clone(req.Header)
		if info.Verb == "watch" {
			x.watch = &watchWriter{ResponseWriter: w}
			api.ServeHTTP(responsewriter.WrapForHTTP1Or2(x.watch), x.req)
			upstream.AfterWatch(req.Context(), x.watch.finish)
			return
		}
		x.list = &listWriter{ResponseWriter: w, x: x, observer: observer}
		api.ServeHTTP(responsewriter.WrapForHTTP1Or2(x.list), x.req)
		switch x.list.finish() {
		case unsent:
			api.ServeHTTP(w, req.WithContext(context.WithValue(req.Context(), exchangeKey{}, (*exchange)(nil))))
		case broken:
			// The server resets the stream or closes the connection, so no client can take the list for whole.
			panic(http.ErrAbortHandler)
		case sent:
		}
	})
}

// Observer learns of the resources that the server lists by itself, to find any that were left on other storage.
type Observer interface {
	// Knows reports whether the resource would be no news.
	Knows(info *request.RequestInfo) bool
	// Listed is called when a registry in this process has listed a resource that is not known.
	Listed(info *request.RequestInfo)
}

// observe must run on the goroutine that writes the list.
func observe(observer Observer, info *request.RequestInfo) {
	if !observer.Knows(info) && upstream.InListHandler() {
		observer.Listed(info)
	}
}
