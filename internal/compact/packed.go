package compact

import (
	"math"
	"reflect"
	"sync/atomic"
	"time"
	"unsafe"

	"k8s.io/apimachinery/pkg/runtime"
)

// representation says what the data of a Packed is.
type representation uint8

const (
	asDecoded representation = iota // nothing; the object is held as it is
	asPlain                         // the image
	asDelta                         // a delta from a plain parent, or from none
	asPatch                         // a delta from an earlier version, which is not itself a patch

	// maxChain is the most that one read visits: a patch, a delta and a plain image.
	maxChain = 3
)

// Packed is an immutable object, packed. It is read with the identity that it was packed with.
type Packed struct {
	data   string
	parent *Packed
	family *family
	// heap is what an object that is kept decoded takes, or else an unpacked one without its strings and bytes.
	heap uint32
	// holds counts the calls of Hold and the children that are held. It changes under the Packer's lock.
	holds    atomic.Int32
	checksum uint32
	storedAs representation
}

// layout is what it takes to read an image.
type layout struct {
	plan  *plan
	local *time.Location
}

// family is what objects have in common: those with one base, or those with one layout and no base.
// An object that is kept decoded has its own.
type family struct {
	layout
	decoded runtime.Object
	base    *Packed
}

const (
	packedSize = int(unsafe.Sizeof(Packed{}))
	familySize = int(unsafe.Sizeof(family{}))
)

// KeepDecoded holds obj as it is. The caller must not touch it again.
func KeepDecoded(obj runtime.Object) *Packed {
	return &Packed{family: &family{decoded: obj}, heap: clampSize(Measure(obj))}
}

// Unpack returns a new copy of the object, which the caller may modify. It takes no lock. The
// copy's strings point into packed data, so clone any that will long outlive the copy.
func (v *Packed) Unpack(identity string) runtime.Object {
	obj, _ := v.View(identity)
	if v.storedAs == asDecoded && obj != nil {
		return obj.DeepCopyObject()
	}
	return obj
}

// View returns the object for reading only, and the heap that it takes beside v. That is none if
// the object was kept decoded.
func (v *Packed) View(identity string) (obj runtime.Object, size int) {
	if v.storedAs == asDecoded {
		return v.family.decoded, 0
	}
	x := newExpander()
	im := x.expand(v, identity)
	d := decoder{reader: reader{data: im.data}, segments: im.segments, local: v.family.local}
	root := reflect.New(v.family.plan.typ)
	d.value(v.family.plan, root.UnsafePointer())
	x.release()
	return root.Interface().(runtime.Object), int(v.heap) + d.heap
}

// Checksum is the same for equal objects in any process of one binary. It is 0 if the object was kept decoded.
func (v *Packed) Checksum() uint32 { return v.checksum }

// UnpackedSize estimates, from above, the heap that one result of Unpack takes.
func (v *Packed) UnpackedSize() int {
	if v.storedAs == asDecoded || v.storedAs == asPlain {
		return int(v.heap) + len(v.data)
	}
	delta := reader{data: v.data}
	return int(v.heap) + delta.int()
}

// Size returns the bytes that v keeps alive, leaving out a base that some held object uses.
func (v *Packed) Size() (size int) {
	for ; v != nil && (v != v.family.base || v.holds.Load() == 0); v = v.parent {
		size += v.ownSize()
	}
	return size
}

// ImageSize is the length of the object's fields as plain bytes, or the heap of one that was kept decoded.
func (v *Packed) ImageSize() int {
	if v.storedAs == asDecoded {
		return int(v.heap)
	}
	return v.UnpackedSize() - int(v.heap)
}

// ownSize leaves out the parent.
func (v *Packed) ownSize() int {
	size := AllocSize(packedSize) + AllocSize(len(v.data))
	if v.storedAs == asDecoded {
		size += int(v.heap)
	}
	if v.storedAs == asDecoded || v == v.family.base {
		size += AllocSize(familySize)
	}
	return size
}

func clampSize(n int) uint32 {
	return uint32(min(n, math.MaxInt32))
}
