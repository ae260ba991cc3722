package live

import (
	"context"
	"crypto/subtle"
	"net/http"
	"strings"

	"k8s.io/apiserver/pkg/authentication/authenticator"
	authenticators "k8s.io/apiserver/pkg/authentication/request/union"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	authorizers "k8s.io/apiserver/pkg/authorization/union"
	genericapiserver "k8s.io/apiserver/pkg/server"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/cacher/stream"
	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
)

const (
	// viewer is the user who holds the key.
	viewer = "live-page"
	// visitor loads the page's files. The server closes the HTTP/2 connection after each request
	// of its own anonymous user, and a browser would lose files that it asks for together.
	visitor = "live-page-visitor"
)

// Admit adds the page's visitors to those whom the server already admits.
func (p *Page) Admit(config *genericapiserver.Config) (err error) {
	buildChain := config.BuildHandlerChainFunc
	config.BuildHandlerChainFunc = func(api http.Handler, config *genericapiserver.Config) http.Handler {
		return leadToPage(buildChain(api, config))
	}
	config.Authentication.Authenticator = authenticators.New(config.Authentication.Authenticator, authenticator.RequestFunc(p.authenticate))
	config.Authorization.Authorizer, err = authorizers.New(
		authorizers.NamedAuthorizer{AuthorizerName: "server", Authorizer: config.Authorization.Authorizer},
		authorizers.NamedAuthorizer{AuthorizerName: viewer, Authorizer: authorizer.AuthorizerFunc(authorize)},
	)
	return err
}

// leadToPage redirects a browser that was given the server's address. To an API client, which has
// a token, "/" is the list of the server's paths.
func leadToPage(server http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		path := req.URL.Path
		if req.Method == http.MethodGet && (path+"/" == pagePath || path == "/" && req.Header.Get("Authorization") == "") {
			http.Redirect(w, req, pagePath, http.StatusFound)
		} else {
			server.ServeHTTP(w, req)
		}
	})
}

// authenticate knows the key on the page's own requests only. Anywhere else it is no credential.
func (p *Page) authenticate(req *http.Request) (*authenticator.Response, bool, error) {
	var key string
	switch path := req.URL.Path; {
	case req.Method == http.MethodGet && isFile(path):
		return &authenticator.Response{User: &user.DefaultInfo{Name: visitor}}, true, nil
	case req.Method == http.MethodPost && path == sessionPath:
		key = strings.TrimPrefix(req.Header.Get("Authorization"), "Bearer ")
	case req.Method == http.MethodGet && isData(path):
		if cookie, err := req.Cookie(p.cookie); err == nil {
			key = cookie.Value
		}
	}
	if subtle.ConstantTimeCompare([]byte(key), []byte(p.key)) != 1 {
		return nil, false, nil
	}
	return &authenticator.Response{User: &user.DefaultInfo{Name: viewer, Groups: []string{user.AllAuthenticated}}}, true, nil
}

func authorize(_ context.Context, a authorizer.Attributes) (authorizer.Decision, string, error) {
	var allowed bool
	switch isViewer, verb, path := a.GetUser().GetName() == viewer, a.GetVerb(), a.GetPath(); {
	case a.IsResourceRequest():
		allowed = isViewer && verb == "watch" && a.GetAPIGroup() == v1alpha1.GroupVersion.Group
	case verb == "get":
		allowed = isFile(path) || isViewer && isData(path)
	case verb == "post":
		allowed = isViewer && path == sessionPath
	}
	if allowed {
		return authorizer.DecisionAllow, "", nil
	}
	return authorizer.DecisionNoOpinion, "", nil
}

func isFile(path string) bool { return files[path] != file{} }

func isData(path string) bool {
	return path == stream.Path || path == cacher.StatusPath || path == sessionPath
}
