// Package crowsnest joins the scratch copy of k8s.io/kubernetes, whose fixtures call it.
package crowsnest

import (
	"fmt"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/storage"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/tools/cache"
	"k8s.io/kube-openapi/pkg/common"
	"k8s.io/kubernetes/cmd/kube-apiserver/app"
	"k8s.io/kubernetes/cmd/kube-apiserver/app/options"
	controlplane "k8s.io/kubernetes/pkg/controlplane/apiserver"
	controlplaneoptions "k8s.io/kubernetes/pkg/controlplane/apiserver/options"
	"k8s.io/kubernetes/test/crowsnest/wiring"

	"github.com/crowsnest/crowsnest/cacher"
)

// Server is the part that Crowsnest has in one test server.
type Server struct{ caches *cacher.Cacher }

// New returns one that has no storage yet.
func New() *Server {
	caches, err := cacher.New()
	must(err)
	return &Server{caches}
}

// NewConfig takes the place of app.NewConfig.
func (s *Server) NewConfig(kube options.CompletedOptions) (*app.Config, error) {
	config, caches, err := wiring.NewConfig(kube, wiring.Options{})
	if err == nil {
		s.caches = caches
	}
	return config, err
}

// BuildGenericConfig takes the place of upstream's, in a fixture that then calls Use.
func BuildGenericConfig(s *Server, kube controlplaneoptions.CompletedOptions, schemes []*runtime.Scheme, resources *storage.ResourceConfig,
	definitions common.GetOpenAPIDefinitions, name *cache.InformerName,
) (config *server.Config, factory informers.SharedInformerFactory, storages *storage.DefaultStorageFactory, err error) {
	err = wiring.WithInformers(s.caches, kube, wiring.Options{}, func() (err error) {
		config, factory, storages, err = controlplane.BuildGenericConfig(kube, schemes, resources, definitions, name)
		return err
	})
	return config, factory, storages, err
}

// Use puts a server, and the getters of those that it delegates to, on Crowsnest.
func (s *Server) Use(outermost *server.Config, delegates ...*generic.RESTOptionsGetter) {
	must(s.caches.Install(outermost))
	for _, getter := range delegates {
		*getter = s.caches.Wrap(*getter)
	}
}

// Report is for when the server has been made.
func (s *Server) Report() {
	fmt.Printf("on Crowsnest: %d resources\n", len(s.caches.Status().Resources))
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}
