// Package dataset makes the objects that the benchmark stores. Equal arguments give equal bytes.
//
// A Corpus holds a few sample objects, built in or read from a user's file, and multiplies them.
// Both take the same path, so their figures can be compared.
package dataset

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
)

// A Shape is a kind of object together with the way it is stored.
type Shape string

const (
	// Typed objects are those of the corpus, stored as protobuf.
	Typed Shape = "typed"
	// Unstructured objects are the same as a custom resource, stored as JSON.
	Unstructured Shape = "unstructured"
	// Small objects are ConfigMaps of under 1 KB.
	Small Shape = "small"
	// Secrets hold 4 KB of random bytes each.
	Secrets Shape = "secrets"
)

// Shapes lists every shape.
var Shapes = []Shape{Typed, Unstructured, Small, Secrets}

// The kinds that the benchmark knows by name.
var (
	Pod       = schema.GroupVersionKind{Version: "v1", Kind: "Pod"}
	configMap = schema.GroupVersionKind{Version: "v1", Kind: "ConfigMap"}
	secret    = schema.GroupVersionKind{Version: "v1", Kind: "Secret"}
	// custom is what unstructured objects are served as.
	custom = schema.GroupVersionKind{Group: "bench.example.com", Version: "v1", Kind: "Task"}
)

const (
	// IDLabel has the object's index as its value.
	IDLabel = "id"
	// LoneNamespace holds object 0 and no other.
	LoneNamespace = "lone"

	// stampAnnotation sorts first, which keeps the stamp near the start of the encoded object.
	stampAnnotation = "a.example.com/stamp"

	namespaces = 50
	// PerNode is how many Pods share a node.
	PerNode = 30
)

// A Dataset is a collection of objects, numbered from 0.
type Dataset struct {
	Shape   Shape
	Kind    schema.GroupVersionKind
	Objects int
	// Cluster, unless empty, names the running cluster that the objects are in, which has a part of etcd to itself.
	Cluster string
}

// Resource is what the dataset is served as.
func (d Dataset) Resource() schema.GroupVersionResource {
	resource, _ := meta.UnsafeGuessKindToResource(d.Kind)
	return resource
}

// Path returns the URL path of an object, of a namespace's collection if the name is empty, or of
// the whole collection if the namespace is too.
func (d Dataset) Path(object types.NamespacedName) string {
	path := "/apis/" + d.Kind.GroupVersion().String()
	if d.Kind.Group == "" {
		path = "/api/" + d.Kind.Version
	}
	if object.Namespace != "" {
		path += "/namespaces/" + object.Namespace
	}
	path += "/" + d.Resource().Resource
	if object.Name != "" {
		path += "/" + object.Name
	}
	return path
}

// EtcdPrefix is the dataset's own part of etcd, as a server's --etcd-prefix.
func (d Dataset) EtcdPrefix() string { return fmt.Sprintf("/%s%s-%d", d.Shape, d.Cluster, d.Objects) }

// ResourcePrefix is where under EtcdPrefix a kube-apiserver looks for the objects.
func (d Dataset) ResourcePrefix() string {
	if d.Shape == Unstructured {
		return "/" + d.Kind.Group + "/" + d.Resource().Resource
	}
	return "/" + d.Resource().Resource
}

// Key is the etcd key of an object.
func (d Dataset) Key(object types.NamespacedName) string {
	return d.EtcdPrefix() + d.ResourcePrefix() + "/" + object.String()
}

// inert lists the built-in kinds that are namespaced and cached, and that make a kube-apiserver do
// nothing but keep them. It would call a webhook, or repair a Service, that it found in etcd.
var inert = []string{
	"v1/Pod", "v1/ConfigMap", "v1/Secret", "v1/ServiceAccount", "v1/PersistentVolumeClaim",
	"apps/v1/Deployment", "apps/v1/ReplicaSet", "apps/v1/StatefulSet", "apps/v1/DaemonSet", "apps/v1/ControllerRevision",
	"batch/v1/Job", "batch/v1/CronJob", "discovery.k8s.io/v1/EndpointSlice", "networking.k8s.io/v1/NetworkPolicy",
}

// SuitsKubeAPIServer reports whether the objects may be put under a real kube-apiserver.
func (d Dataset) SuitsKubeAPIServer() bool {
	return d.Shape == Unstructured || slices.Contains(inert, d.Kind.GroupVersion().String()+"/"+d.Kind.Kind)
}

// Node is the number of the node on which object i runs, if the corpus is of Pods.
func Node(i int) int { return i / PerNode }

// NodeName names a node.
func NodeName(node int) string { return fmt.Sprintf("worker-%d", node) }
