package stream_test

import (
	"bufio"
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/authentication/request/anonymous"
	"k8s.io/apiserver/pkg/authorization/authorizerfactory"
	"k8s.io/apiserver/pkg/registry/generic/registry"
	"k8s.io/apiserver/pkg/registry/rest"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/util/compatibility"
	restclient "k8s.io/client-go/rest"

	"github.com/crowsnest/crowsnest/cacher/stream"
	"github.com/crowsnest/crowsnest/integration/testenv"
)

func ExampleInstall() {
	config, group := newServerConfig(), groupOf(map[string]rest.Storage{"pods": onePod{}})

	config.LongRunningFunc = stream.LongRunning(config.LongRunningFunc)
	server, err := config.Complete(nil).New("example", genericapiserver.NewEmptyDelegate())
	if err != nil {
		panic(err)
	}
	if err := stream.Install(server, stream.Config{}, group); err != nil {
		panic(err)
	}

	listener := httptest.NewServer(server.Handler)
	defer listener.Close()
	response, err := http.Get(listener.URL + stream.Path + "?resource=/apis/example.apiserver.k8s.io/v1/pods")
	if err != nil {
		panic(err)
	}
	defer func() { _ = response.Body.Close() }()
	for lines := bufio.NewScanner(response.Body); lines.Scan(); {
		if data, ok := strings.CutPrefix(lines.Text(), "data: "); ok {
			fmt.Println(data)
		}
		if strings.Contains(lines.Text(), "SYNCED") {
			break
		}
	}
	// Output:
	// {"type":"ADDED","resource":"/apis/example.apiserver.k8s.io/v1/pods","index":0,"object":{"kind":"Pod","apiVersion":"example.apiserver.k8s.io/v1","metadata":{"name":"web","resourceVersion":"7"},"spec":{},"status":{}}}
	// {"type":"SYNCED","resource":"/apis/example.apiserver.k8s.io/v1/pods","index":0,"resourceVersion":"9"}
}

func ExampleNew() {
	handler, err := stream.New(authorizerfactory.NewAlwaysAllowAuthorizer(), stream.Config{MaxResources: 1}, groupOf(map[string]rest.Storage{"pods": onePod{}}))
	if err != nil {
		panic(err)
	}
	defer handler.Close()

	response := httptest.NewRecorder()
	handler.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/events?resource=/apis/example.apiserver.k8s.io/v1/krakens", nil))
	fmt.Println(response.Code, strings.Contains(response.Body.String(), "unknown resource"))
	// Output: 400 true
}

func newServerConfig() *genericapiserver.Config {
	config := genericapiserver.NewConfig(testenv.Codecs)
	config.ExternalAddress, config.LoopbackClientConfig = "127.0.0.1:443", &restclient.Config{}
	config.EffectiveVersion = compatibility.DefaultBuildEffectiveVersion()
	config.Authentication.Authenticator = anonymous.NewAuthenticator(nil)
	config.Authorization.Authorizer = authorizerfactory.NewAlwaysAllowAuthorizer()
	return config
}

// onePod stands in for a registry on Crowsnest.
type onePod struct{ *registry.Store }

func (onePod) New() runtime.Object   { return &example.Pod{} }
func (onePod) NamespaceScoped() bool { return true }

func (onePod) Watch(context.Context, *internalversion.ListOptions) (watch.Interface, error) {
	w := watch.NewRaceFreeFake()
	w.Add(&example.Pod{ObjectMeta: metav1.ObjectMeta{Name: "web", ResourceVersion: "7"}})
	end := metav1.ObjectMeta{ResourceVersion: "9", Annotations: map[string]string{metav1.InitialEventsAnnotationKey: "true"}}
	w.Action(watch.Bookmark, &example.Pod{ObjectMeta: end})
	return w, nil
}
