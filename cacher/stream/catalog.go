package stream

import (
	"errors"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/endpoints"
	"k8s.io/apiserver/pkg/registry/rest"
	genericapiserver "k8s.io/apiserver/pkg/server"
)

// collection is REST storage that the server offers a watch of.
type collection interface {
	rest.Storage
	rest.Scoper
	rest.Lister
	rest.Watcher
}

// resource is a collection in one served version.
type resource struct {
	collection
	kind      schema.GroupVersionKind
	convertor runtime.ObjectConvertor
	// encoder is made as the watch handler makes its own. It has the same identifier, so that
	// streams share the cache's encodings with one another and with JSON watches.
	encoder runtime.Encoder
}

// catalog is what may be streamed. It never changes.
type catalog map[schema.GroupVersionResource]*resource

func newCatalog(groups []*genericapiserver.APIGroupInfo) (catalog, error) {
	c := catalog{}
	for _, group := range groups {
		if group == nil || group.Scheme == nil || group.NegotiatedSerializer == nil {
			return nil, errors.New("an API group to stream is nil, or lacks its scheme or serializer")
		}
		for _, version := range group.PrioritizedVersions {
			if err := c.addVersion(group, version); err != nil {
				return nil, fmt.Errorf("streaming %s: %w", version, err)
			}
		}
	}
	if len(c) == 0 {
		return nil, errors.New("there is nothing to stream: no API group has a resource that can be listed and watched")
	}
	return c, nil
}

func (c catalog) addVersion(group *genericapiserver.APIGroupInfo, version schema.GroupVersion) error {
	format, ok := runtime.SerializerInfoForMediaType(group.NegotiatedSerializer.SupportedMediaTypes(), runtime.ContentTypeJSON)
	if !ok {
		return errors.New("its serializer does not offer JSON")
	}
	for name, storage := range group.VersionedResourcesStorageMap[version.Version] {
		watchable, ok := storage.(collection)
		if !ok || strings.Contains(name, "/") {
			continue
		}
		kind, err := endpoints.GetResourceKind(version, storage, group.Scheme)
		if err != nil {
			return err
		}
		c[version.WithResource(name)] = &resource{
			collection: watchable,
			kind:       kind,
			convertor:  group.Scheme,
			encoder:    group.NegotiatedSerializer.EncoderForVersion(format.Serializer, kind.GroupVersion()),
		}
	}
	return nil
}
