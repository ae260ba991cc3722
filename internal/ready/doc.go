// Package ready keeps the encoded bytes of objects, compressed, and writes sequences of them. It
// knows nothing of HTTP or of any encoding: the caller brings the [Encoder] of a [Form].
//
// There are two layers, and either can be evicted without the other:
//
//   - A pack (pack.go) has the bytes of a few objects that were encoded together. Any one of them
//     can be read back in microseconds, so an object is encoded once whatever selects it.
//   - A block (block.go) is a run of neighbours, deflated, and goes to a gzip client as it is. It is
//     made from packs. Runs (run.go) end at the same objects whoever asks, so a change spoils one.
//
// Both hang in cells (cell.go) on the [Shelf] of their objects, and nothing else holds them. They go
// away with the objects, and never keep one alive.
//
// A [Sender] works through a sequence one [Stage] at a time: it first makes what is missing, and then
// writes. So nobody waits for another's socket, and a client that stops reading holds one stage.
// A [Group] has packs alone, for consumers that take one object at a time.
package ready

import (
	"bytes"

	"k8s.io/apimachinery/pkg/runtime"
)

// Object is one version of one object.
type Object interface {
	Key() string
	Revision() int64
	// Weight is roughly the bytes that the object takes, decoded or encoded.
	Weight() int
	// Decode returns a copy that the caller owns.
	Decode() runtime.Object
	Shelf() *Shelf
	// Charge charges a tenant to the budget of the object's cache. Unless it is lasting, it is
	// evicted when idle even if there is room.
	Charge(tenant Tenant, size int, lasting bool) Lease
}

// Tenant is memory that a budget can take back.
type Tenant interface {
	// Evict lets go of the memory.
	Evict()
	// Gone reports that it has been freed without that.
	Gone() bool
}

// Lease is a tenant's place in a budget.
type Lease interface {
	// Touch records a use.
	Touch()
}

// Form is one way to encode the objects of a resource.
type Form struct {
	// ID is equal for two forms only if they give every object the same bytes.
	ID string
	// Separator stands between two objects.
	Separator string
	Encode    Encoder
}

// Encoder returns the bytes of each object, which may be parts of scratch. It owns the objects,
// and is called concurrently.
type Encoder func(objects []runtime.Object, scratch *bytes.Buffer) ([][]byte, error)
