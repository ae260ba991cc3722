package cacher

import (
	"context"
	"testing"
	"time"

	"k8s.io/apiserver/pkg/endpoints/request"
)

func TestOnlyAnHTTPListHoldsItsObjects(t *testing.T) {
	timed, cancel := context.WithTimeout(t.Context(), time.Hour)
	defer cancel()
	as := func(ctx context.Context, verb string) context.Context {
		return request.WithRequestInfo(ctx, &request.RequestInfo{Verb: verb})
	}
	for name, c := range map[string]struct {
		ctx  context.Context
		want bool
	}{
		"a list":                       {as(timed, "list"), true},
		"a controller with a deadline": {timed, false},
		"a stream that lists first":    {as(timed, "watch"), false},
		"a context that never ends":    {as(context.Background(), "list"), false},
	} {
		if got := endsWithResponse(c.ctx); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}
