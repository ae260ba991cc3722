package stream

import (
	"net/http"
	"time"

	"k8s.io/apiserver/pkg/endpoints/request"
	genericapiserver "k8s.io/apiserver/pkg/server"
)

// Path is where Install mounts the stream. Users need "get" on it as a non-resource URL, as well
// as "watch" on the resources.
const Path = "/crowsnest/stream"

// LongRunning extends a server's LongRunningFunc to requests for Path. Without it, each stream
// would take a seat among the requests in flight, and be cut at the request timeout.
func LongRunning(others request.LongRunningRequestCheck) request.LongRunningRequestCheck {
	return func(req *http.Request, info *request.RequestInfo) bool {
		return req.URL.Path == Path || others != nil && others(req, info)
	}
}

// Install serves the resources of the groups at Path, behind the server's authentication and
// with its authorizer. The streams end when the server shuts down, after its ShutdownDelayDuration.
func Install(server *genericapiserver.GenericAPIServer, config Config, groups ...*genericapiserver.APIGroupInfo) error {
	h, err := New(server.Authorizer, config, groups...)
	if err != nil {
		return err
	}
	err = server.AddPreShutdownHook("crowsnest-streams", func() error {
		// Any sooner, and load balancers would send the clients straight back.
		time.AfterFunc(server.ShutdownDelayDuration, h.Close)
		return nil
	})
	if err != nil {
		return err
	}
	server.Handler.NonGoRestfulMux.Handle(Path, h)
	return nil
}
