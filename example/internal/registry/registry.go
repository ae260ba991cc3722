// Package registry turns the example's types into REST storage.
//
// Nothing here knows of Crowsnest: the stores take whatever storage the
// RESTOptionsGetter gives them.
package registry

import (
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/registry/rest"
	genericapiserver "k8s.io/apiserver/pkg/server"

	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
)

// Install opens the stores and serves them on server, which closes them when it stops.
// It returns the API group that they make up.
func Install(server *genericapiserver.GenericAPIServer, getter generic.RESTOptionsGetter) (*genericapiserver.APIGroupInfo, error) {
	ships, err := newShipStore(getter)
	if err != nil {
		return nil, fmt.Errorf("opening the store of ships: %w", err)
	}
	harbors, err := newHarborStore(getter)
	if err != nil {
		ships.Destroy()
		return nil, fmt.Errorf("opening the store of harbors: %w", err)
	}
	group := genericapiserver.NewDefaultAPIGroupInfo(v1alpha1.GroupVersion.Group, scheme, metav1.ParameterCodec, Codecs)
	group.NegotiatedSerializer = withoutProtobuf{group.NegotiatedSerializer}
	group.VersionedResourcesStorageMap[v1alpha1.GroupVersion.Version] = map[string]rest.Storage{
		"ships":        ships,
		"ships/status": newShipStatus(ships),
		"harbors":      harbors,
	}
	if err := server.InstallAPIGroup(&group); err != nil {
		ships.Destroy()
		harbors.Destroy()
		return nil, err
	}
	return &group, nil
}

// withoutProtobuf stops offering an encoding that the types lack. Clients that
// prefer it, such as the namespace controller, then get JSON in place of an error.
type withoutProtobuf struct{ runtime.NegotiatedSerializer }

func (s withoutProtobuf) SupportedMediaTypes() []runtime.SerializerInfo {
	return slices.DeleteFunc(slices.Clone(s.NegotiatedSerializer.SupportedMediaTypes()), func(info runtime.SerializerInfo) bool {
		return info.MediaType == runtime.ContentTypeProtobuf
	})
}
