package stream_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/apiserver/pkg/authorization/authorizerfactory"

	"github.com/crowsnest/crowsnest/cacher/stream"
)

func TestBadRequestsAreNamed(t *testing.T) {
	s := newFixture(t).serve(t, stream.Config{MaxResources: 2})
	for rawQuery, cause := range map[string]string{
		"":                                  "at least one",
		"resources=" + podsPath:             `unknown parameter "resources"`,
		"resource=%zz":                      "invalid URL escape",
		query(podsPath, podsPath, podsPath): "too many resources: 3, of at most 2",
	} {
		s.expectRefusal(t, rawQuery, "", http.StatusBadRequest, cause)
	}
	for resource, cause := range map[string]string{
		api + "/krakens":                              `unknown resource "krakens"`,
		"/apis/example.apiserver.k8s.io/v2/pods":      "unknown resource",
		"pods":                                        "path of a collection",
		"":                                            "path of a collection",
		api + "/namespaces/ns/pods/a":                 "path of a collection",
		api + "/namespaces/ns/pods/a/status":          "path of a collection",
		api + "/namespaces//pods":                     "path of a collection",
		api + "/watch/pods":                           "path of a collection",
		api + "/namespaces/../pods":                   "invalid namespace",
		api + "/namespaces/ns/buoys":                  "not namespaced",
		podsPath + "?labelSelector=a+in":              "labelSelector",
		podsPath + "?labelSelector=a&labelSelector=b": "repeated",
		podsPath + "?labelselector=a":                 `unknown parameter "labelselector"`,
		podsPath + "?fieldSelector=a":                 "fieldSelector",
		podsPath + "?fieldSelector=spec.sail%3Dup":    "spec.sail",
		podsPath + "?resourceVersion=-1":              "invalid resourceVersion",
		podsPath + "?" + strings.Repeat("a", 5000):    "longer than 4096 bytes",
	} {
		s.expectRefusal(t, query(buoysPath, resource), "", http.StatusBadRequest, cause)
	}

	id := lastID(s.open(t, "", podsPath).expect(t, "0 SYNCED"))
	s.expectRefusal(t, query(buoysPath), id, http.StatusBadRequest, "not from a stream of these resources")
	s.expectRefusal(t, query(podsPath+"?labelSelector=a"), id, http.StatusBadRequest, "not from a stream of these resources")
	prefix, _, _ := strings.Cut(id, ".")
	for _, bad := range []string{"", ".", ".x", ".5.5", ".-5", ".5-", ".5-0", ".1-1", ".5~", ".5~!", ".0~1", ".99999999999999999999"} {
		s.expectRefusal(t, query(podsPath), prefix+bad, http.StatusBadRequest, "last event id")
	}

	for method, want := range map[string]int{http.MethodPost: http.StatusMethodNotAllowed, http.MethodGet: http.StatusUnauthorized} {
		response := httptest.NewRecorder()
		s.handler.ServeHTTP(response, httptest.NewRequest(method, "/?"+query(podsPath), nil))
		if response.Code != want {
			t.Errorf("%s without a user: got %d, want %d", method, response.Code, want)
		}
	}
}

func TestEachResourceIsAuthorizedAsAWatch(t *testing.T) {
	f, asked := newFixture(t), make(chan string, 100)
	s := serve(t, authorizer.AuthorizerFunc(func(_ context.Context, a authorizer.Attributes) (authorizer.Decision, string, error) {
		labels, _ := a.GetLabelSelector()
		fields, _ := a.GetFieldSelector()
		asked <- fmt.Sprint(a.GetUser().GetName(), " ", a.GetVerb(), " ", a.IsResourceRequest(), " ", a.GetAPIGroup(), " ", a.GetAPIVersion(), " ",
			a.GetResource(), " ", a.GetNamespace(), " ", a.GetName(), " ", labels.String(), " ", fields)
		switch a.GetNamespace() {
		case "mine":
			return authorizer.DecisionAllow, "", nil
		case "broken":
			return authorizer.DecisionNoOpinion, "", errors.New("the webhook is down")
		}
		return authorizer.DecisionNoOpinion, "not yours", nil
	}), stream.Config{}, f.group(), true)

	mine := api + "/namespaces/mine/pods?labelSelector=app%3Dx&fieldSelector=metadata.name%3Da"
	s.expectRefusal(t, query(mine, buoysPath), "", http.StatusForbidden, `User "sailor" cannot watch resource "buoys"`)
	if got, want := <-asked, "sailor watch true example.apiserver.k8s.io v1 pods mine a app=x [{= metadata.name a}]"; got != want {
		t.Errorf("the authorizer was asked %q, want %q", got, want)
	}
	s.expectRefusal(t, query(podsPath), "", http.StatusForbidden, "at the cluster scope: not yours")
	s.expectRefusal(t, query(api+"/namespaces/broken/pods"), "", http.StatusInternalServerError, "the webhook is down")
	s.open(t, "", mine).expect(t, "0 SYNCED")
}

func TestBadConfigurationIsNamed(t *testing.T) {
	refused := func(want string, _ *stream.Handler, err error) {
		t.Helper()
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
	allow := authorizerfactory.NewAlwaysAllowAuthorizer()
	h, err := stream.New(nil, stream.Config{})
	refused("needs an authorizer", h, err)
	h, err = stream.New(allow, stream.Config{Heartbeat: -1})
	refused("Heartbeat must not be negative", h, err)
	h, err = stream.New(allow, stream.Config{}, nil)
	refused("is nil", h, err)
	h, err = stream.New(allow, stream.Config{}, groupOf(nil))
	refused("nothing to stream", h, err)
}
