package clients

import (
	"context"
	"net/http"

	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/endpoints/responsewriter"

	"github.com/crowsnest/crowsnest/internal/upstream"
)

type visitKey struct{}

// Filter counts the lists, watches and writes on their way to next. It belongs behind authentication.
func (t *Table) Filter(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		ctx := req.Context()
		info, _ := request.RequestInfoFrom(ctx)
		if info == nil || !info.IsResourceRequest || info.Verb != "list" && info.Verb != "watch" {
			t.countIfWrite(req, info)
			next.ServeHTTP(w, req)
			return
		}
		v := t.begin(userName(ctx), key{req.UserAgent(), info.APIGroup, info.Resource}, startOf(req, info))
		if v.watches > 0 {
			defer upstream.AfterWatch(ctx, func(bool) { v.end() })
		}
		next.ServeHTTP(responsewriter.WrapForHTTP1Or2(&countingWriter{w, v}), req.WithContext(context.WithValue(ctx, visitKey{}, v)))
	})
}

// countIfWrite leaves the request and its response as they are. info may be nil.
func (t *Table) countIfWrite(req *http.Request, info *request.RequestInfo) {
	if info == nil || !info.IsResourceRequest {
		return
	}
	switch info.Verb {
	case "create", "update", "patch", "delete", "deletecollection":
		t.write(userName(req.Context()), key{req.UserAgent(), info.APIGroup, info.Resource})
	}
}

func userName(ctx context.Context) string {
	if user, ok := request.UserFrom(ctx); ok {
		return user.GetName()
	}
	return ""
}

// startOf counts a watch-list as both a list and a watch.
func startOf(req *http.Request, info *request.RequestInfo) Counts {
	switch {
	case info.Verb == "list":
		return Counts{Lists: 1}
	case req.URL.Query().Get("sendInitialEvents") == "true":
		return Counts{Lists: 1, Watches: 1}
	}
	return Counts{Watches: 1}
}

type countingWriter struct {
	http.ResponseWriter
	visit *visit
}

// Unwrap implements responsewriter.UserProvidedDecorator.
func (w *countingWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *countingWriter) WriteHeader(status int) {
	if status == http.StatusTooManyRequests {
		w.visit.count(Counts{Refusals: 1})
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *countingWriter) Write(p []byte) (int, error) {
	n, err := w.ResponseWriter.Write(p)
	w.visit.count(Counts{Bytes: int64(n)})
	return n, err
}
