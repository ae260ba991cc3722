package share

import (
	"context"
	"maps"
	"net/http"

	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/endpoints/responsewriter"

	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/internal/upstream"
)

// exchange is one client's list, watch or deletion of a collection. Its fields do not change once it is in a context.
type exchange struct {
	// api is what the filter passes requests to.
	api  http.Handler
	req  *http.Request // as it was passed on
	info *request.RequestInfo
	w    http.ResponseWriter // as it came in
	// The server writes to one of these. Neither is set for a list that must not be taken.
	list   *listWriter
	watch  *watchWriter
	socket *socket    // nil for a watch
	open   *openWatch // nil for a list, and under APIServingWithRoutine
}

type exchangeKey struct{}

func exchangeFrom(ctx context.Context) *exchange {
	x, _ := ctx.Value(exchangeKey{}).(*exchange)
	return x
}

// Filter returns the handler that must be the innermost of the chain, in front of api.
func Filter(api http.Handler, observer Observer, loans *memory.Loans, quiet QuietWatches) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		info, _ := request.RequestInfoFrom(req.Context())
		switch {
		case info != nil && info.IsResourceRequest && info.Verb == "watch":
			serveWatch(&exchange{api: api, info: info, w: w}, req, quiet)
		case info != nil && info.IsResourceRequest && (info.Verb == "list" || info.Verb == "deletecollection"):
			s := &socket{ctx: req.Context(), w: w, loan: loans.Open(userOf(req.Context()))}
			serveList(exchange{api: api, info: info, w: w, socket: s}, req, observer)
		default:
			api.ServeHTTP(w, req)
		}
	})
}

func (x *exchange) bind(ctx context.Context, req *http.Request) {
	x.req = req.WithContext(context.WithValue(ctx, exchangeKey{}, x))
	x.req.Header = maps.Clone(req.Header)
}

func serveList(x exchange, req *http.Request, observer Observer) {
	ctx, ordinary := req.Context(), x
	defer x.socket.loan.End()
	defer context.AfterFunc(ctx, x.socket.ended)()

	x.list = &listWriter{ResponseWriter: x.w, x: &x, observer: observer}
	x.bind(upstream.AroundSerialization(ctx, x.list.serialize), req)
	upstream.CatchExit(func() { x.api.ServeHTTP(responsewriter.WrapForHTTP1Or2(x.list), x.req) })
	switch x.list.finish() {
	case unsent:
		x.list.taken.resource.metrics.SharedRead(repeated.String())
		ordinary.bind(ctx, req)
		x.api.ServeHTTP(responsewriter.WrapForHTTP1Or2(&listWriter{ResponseWriter: x.w, x: &ordinary, observer: observer}), ordinary.req)
	case broken:
		abort(ctx)
	case sent:
	}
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
