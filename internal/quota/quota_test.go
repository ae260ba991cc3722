package quota

import (
	"context"
	"math"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/endpoints/request"
)

func TestWhoGetsHowManyPlaces(t *testing.T) {
	const asked = 1000
	overHTTP := request.WithRequestInfo(t.Context(), &request.RequestInfo{})
	as := func(name string, groups ...string) context.Context {
		return request.WithUser(overHTTP, &user.DefaultInfo{Name: name, Groups: groups})
	}
	type turn struct {
		ctx  context.Context
		want int
	}
	for name, c := range map[string]struct {
		limit int
		turns []turn
	}{
		"each leaves room for the next": {100, []turn{{as("a"), 75}, {as("b"), 19}, {as("a"), 0}, {as("c"), 4}, {as("d"), 1}, {as("e"), 1}, {as("f"), 0}}},
		"a limit of two":                {2, []turn{{as("a"), 1}, {as("b"), 1}}},
		"a limit of one":                {1, []turn{{as("a"), 1}, {as("b"), 0}}},
		"no limit to speak of":          {math.MaxInt, []turn{{as("a"), asked}}},
		"without authentication":        {100, []turn{{overHTTP, 100}}},
		"the exempt":                    {1, []turn{{as("root", user.SystemPrivilegedGroup), asked}, {as(user.APIServerUser), asked}, {t.Context(), asked}, {as("root"), 0}}},
	} {
		t.Run(name, func(t *testing.T) {
			q := New(c.limit, "the ship", "berths")
			for i, turn := range c.turns {
				got := 0
				for range asked {
					if err := q.Take(ClientOf(turn.ctx)); err == nil {
						got++
					} else if !apierrors.IsTooManyRequests(err) || !strings.Contains(err.Error(), "limit of") {
						t.Fatalf("the refusal is %v", err)
					}
				}
				if got != turn.want {
					t.Fatalf("client %d got %d places, want %d", i, got, turn.want)
				}
			}
			for _, turn := range c.turns {
				for range turn.want {
					q.Return(ClientOf(turn.ctx))
				}
			}
			if q.taken != 0 || len(q.held) != 0 {
				t.Errorf("left behind: %+v", q)
			}
		})
	}
}
