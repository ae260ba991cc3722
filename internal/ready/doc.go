// Package ready keeps the encoded bytes of objects, compressed, and writes sequences of them. It
// knows nothing of HTTP or of any encoding: the caller brings the [Encoder] of a [Form].
//
// An object's bytes are in a pack (pack.go) with those of a few others, and can be read back by
// themselves, so an object is encoded once whatever selects it. For a gzip client, each run (run.go) of
// neighbours is repacked as a block (block.go), which goes out as it is. Runs end at the same objects
// whoever asks, so a change spoils one.
//
// Packs hang in cells (cell.go) on the [Shelf] of their objects, and nothing else holds them. They go
// away with the objects, and never keep one alive.
//
// A [Sender] works through a sequence one [Stage] at a time: it first makes what is missing, and then
// writes. So nobody waits for another's socket, and a client that stops reading holds one stage.
// A [Group] makes no blocks, and is for consumers that take one object at a time.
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
	// Confidential says that no neighbour may keep the object's bytes.
	Confidential() bool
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
	// End evicts the tenant now, unless that has been done.
	End()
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
