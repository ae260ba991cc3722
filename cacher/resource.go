package cacher

import (
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/storage"
)

// Resource is one resource's storage, for code in the server's process. It lies below the
// registry: no authorization, admission or validation applies, and objects are in the version
// that the server uses in memory.
type Resource struct {
	// Storage is what the registry reads and writes. As with the stock cacher, the items of a
	// list share their maps and slices with other lists, and must not be modified.
	Storage storage.Interface
	// Prefix starts the key of every object.
	Prefix string
	// New and NewList return an empty object and an empty list.
	New, NewList func() runtime.Object
	// GetAttrs returns the labels and fields that selectors see.
	GetAttrs storage.AttrFunc

	name    schema.GroupResource
	version string
	// onDemand is set if it was opened when the server was serving already, as a custom resource is.
	onDemand bool
}

// Resource returns a resource once its registry has been set up. If it has several stores, as a
// custom resource has one for each version, this is the newest.
func (c *Cacher) Resource(name schema.GroupResource) (*Resource, error) {
	for _, r := range slices.Backward(c.all()) {
		if r.name == name {
			return new(*r), nil
		}
	}
	return nil, fmt.Errorf("resource %q has no storage: it is unknown, not installed yet, or destroyed", name)
}

// EventObject is the object in the ADDED, MODIFIED and DELETED events of a cached resource. It
// belongs to the one who received it. Its name, namespace, UID and resource version cost nothing
// to read; GetObject returns the typed object, as a copy that the caller owns.
type EventObject interface {
	runtime.Object
	runtime.CacheableObject
	metav1.Object
	// Previous returns a copy of the object as it was before a MODIFIED event, and otherwise nil.
	Previous() runtime.Object
}
