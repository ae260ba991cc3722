// This file joins upstream's server fixture in the scratch copy.

package testing

import (
	"context"
	"encoding/json"
	"fmt"
	"regexp"

	"k8s.io/apiextensions-apiserver/pkg/apiserver"
	"k8s.io/client-go/discovery"

	"github.com/crowsnest/crowsnest/cacher"
)

// useCrowsnest puts a server on Crowsnest. Defer the result, which makes it report as it stops.
func useCrowsnest(t Logger, config *apiserver.Config, server *TestServer) func() {
	caches, err := cacher.Install(&config.GenericConfig.Config)
	if err != nil {
		t.Fatalf("installing Crowsnest: %v", err)
	}
	config.ExtraConfig.CRDRESTOptionsGetter = caches.Wrap(config.ExtraConfig.CRDRESTOptionsGetter)

	return func() {
		if tearDown := server.TearDownFn; tearDown != nil {
			server.TearDownFn = func() {
				if err := report(discovery.NewDiscoveryClientForConfigOrDie(server.ClientConfig)); err != nil {
					t.Errorf("asking the server about Crowsnest: %v", err)
				}
				tearDown()
			}
		}
	}
}

var sharingSeries = regexp.MustCompile(`(?m)^crowsnest_shared_.*`)

// report prints the resources that are on Crowsnest, and the metrics of shared bytes.
func report(client *discovery.DiscoveryClient) error {
	body, err := client.RESTClient().Get().AbsPath(cacher.StatusPath).DoRaw(context.Background())
	if err != nil {
		return err
	}
	var status cacher.Status
	if err := json.Unmarshal(body, &status); err != nil {
		return err
	}
	for _, r := range status.Resources {
		fmt.Printf("on Crowsnest: %s.%s\n", r.Resource, r.Group)
	}
	metrics, err := client.RESTClient().Get().AbsPath("/metrics").DoRaw(context.Background())
	for _, series := range sharingSeries.FindAll(metrics, -1) {
		fmt.Printf("%s\n", series)
	}
	return err
}
