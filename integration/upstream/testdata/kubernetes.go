// Package crowsnest joins the scratch copy of k8s.io/kubernetes, whose fixtures call it.
package crowsnest

import (
	"fmt"

	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/server"

	"github.com/crowsnest/crowsnest/cacher"
)

// Use puts a server, and the getters of those that it delegates to, on Crowsnest. Call the result
// once the server has been made.
func Use(outermost *server.Config, delegates ...*generic.RESTOptionsGetter) (report func()) {
	caches, err := cacher.Install(outermost)
	if err != nil {
		panic(err)
	}
	for _, getter := range delegates {
		*getter = caches.Wrap(*getter)
	}
	return func() { fmt.Printf("on Crowsnest: %d resources\n", len(caches.Status().Resources)) }
}
