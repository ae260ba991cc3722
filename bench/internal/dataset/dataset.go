// Package dataset makes the objects that the benchmark stores. Equal arguments give equal bytes.
package dataset

import (
	"fmt"
	"math/rand/v2"
	"strconv"

	"k8s.io/apimachinery/pkg/runtime/schema"
)

// A Shape is a kind of object together with the way it is stored.
type Shape string

const (
	// Typed objects are Pods stored as protobuf.
	Typed Shape = "typed"
	// Unstructured objects are the same Pods as a custom resource, stored as JSON.
	Unstructured Shape = "unstructured"
	// Small objects are ConfigMaps of under 1 KB.
	Small Shape = "small"
	// Secrets hold 4 KB of random bytes each.
	Secrets Shape = "secrets"
)

// Shapes lists every shape.
var Shapes = []Shape{Typed, Unstructured, Small, Secrets}

// Kind returns what objects of the shape are served as.
func (s Shape) Kind() schema.GroupVersionKind {
	switch s {
	case Unstructured:
		return schema.GroupVersionKind{Group: "bench.example.com", Version: "v1", Kind: "Task"}
	case Small:
		return schema.GroupVersionKind{Version: "v1", Kind: "ConfigMap"}
	case Secrets:
		return schema.GroupVersionKind{Version: "v1", Kind: "Secret"}
	default:
		return schema.GroupVersionKind{Version: "v1", Kind: "Pod"}
	}
}

const (
	// IDLabel has the object's index as its value.
	IDLabel = "id"
	// TenLabel has a tenth of the index as its value. Only small objects carry it.
	TenLabel = "ten"
	// LoneNamespace holds object 0 and no other.
	LoneNamespace = "lone"

	workloads  = 250
	namespaces = 50
)

// A Dataset is a collection of objects, numbered from 0.
type Dataset struct {
	Shape   Shape
	Objects int
}

// StoragePrefix is the etcd prefix above every dataset.
const StoragePrefix = "/registry"

// Prefix is the dataset's resource prefix.
func (d Dataset) Prefix() string { return fmt.Sprintf("/%s-%d", d.Shape, d.Objects) }

// Key is the etcd key of object i.
func (d Dataset) Key(i int) string {
	return StoragePrefix + d.Prefix() + "/" + Namespace(i) + "/" + Name(i)
}

// Namespace is the namespace of object i.
func Namespace(i int) string {
	if i == 0 {
		return LoneNamespace
	}
	return "team-" + newRandom(namespaceStream, i%namespaces).word(6)
}

// Name is the name of object i.
func Name(i int) string {
	w := workloadOf(i)
	return w.name + "-" + w.hash + "-" + newRandom(nameStream, i).word(3) + strconv.FormatInt(int64(i/workloads+36), 36)
}

// A workload is what the replicas of one Deployment have in common.
type workload struct {
	name, hash string
	// random yields the same further values for every replica.
	random
}

func workloadOf(i int) workload {
	r := newRandom(workloadStream, i%workloads)
	return workload{name: r.pick("payment", "search", "checkout", "ledger", "media", "gateway") + "-" + r.word(5), hash: r.word(10), random: r}
}

const (
	namespaceStream = iota
	nameStream
	workloadStream
	objectStream
)

type random struct{ *rand.Rand }

func newRandom(stream uint64, n int) random { return random{rand.New(rand.NewPCG(stream, uint64(n)))} }

func (r random) text(alphabet string, n int) string {
	out := make([]byte, n)
	for i := range out {
		out[i] = alphabet[r.IntN(len(alphabet))]
	}
	return string(out)
}

func (r random) word(n int) string            { return r.text("bcdfghjklmnpqrstvwxz2456789", n) }
func (r random) hex(n int) string             { return r.text("0123456789abcdef", n) }
func (r random) pick(values ...string) string { return values[r.IntN(len(values))] }

func (r random) uid() string {
	return r.hex(8) + "-" + r.hex(4) + "-4" + r.hex(3) + "-a" + r.hex(3) + "-" + r.hex(12)
}
