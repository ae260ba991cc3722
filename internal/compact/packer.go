package compact

import (
	"encoding/binary"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cespare/xxhash/v2"
	"k8s.io/apimachinery/pkg/runtime"
)

const (
	// maxObsolete bounds the bytes of an earlier version that a later one keeps alive for nothing.
	maxObsolete = 1 << 10
	// maxSlack is the most that the allocator may add to a plain image, which is otherwise split.
	maxSlack = 1 << 9
	// smallPatch is a size at which a patch is taken however small its parent is.
	smallPatch = 32
)

// Packer packs the objects of one resource, and counts the memory of those that its user holds.
// It is safe for concurrent use.
type Packer struct {
	onMismatch func(error)
	packed     atomic.Uint64 // objects so far
	disabled   atomic.Bool

	mu       sync.Mutex // guards the fields below, and changes to Packed.holds
	baseless map[layout]*family
	bases    bases
	held     int // the bytes of all that is held
}

// NewPacker returns a Packer that allocates nothing more until it is used. If an object ever
// unpacks to something else, it calls onMismatch, once, and keeps all further objects as they are.
func NewPacker(onMismatch func(error)) *Packer {
	return &Packer{onMismatch: onMismatch}
}

// Pack packs obj, which the caller must not touch again.
//
// identity tells the object from its siblings. The caller stores it, so text that occurs in it,
// such as a name or a UID, is not stored again. previous is nil, or an earlier version that was
// packed with the same identity.
func (p *Packer) Pack(identity string, obj runtime.Object, previous *Packed) *Packed {
	return p.pack(identity, obj, func(e *encoder) *Packed {
		if v := e.patch(identity, previous); v != nil {
			return v
		}
		return p.amongSiblings(e, identity)
	})
}

// PackAlone is Pack for an object that must neither keep another alive, nor be kept alive by one.
func (p *Packer) PackAlone(identity string, obj runtime.Object) *Packed {
	return p.pack(identity, obj, func(e *encoder) *Packed { return p.alone(e, identity) })
}

// pack hands store an encoder that has the object's image.
func (p *Packer) pack(identity string, obj runtime.Object, store func(*encoder) *Packed) *Packed {
	root := reflect.ValueOf(obj)
	if root.Kind() != reflect.Pointer || root.IsNil() || p.disabled.Load() {
		return KeepDecoded(obj)
	}
	e := newEncoder()
	defer e.release()
	e.layout = layout{plan: planFor(root.Type().Elem()), local: time.Local}
	e.heap = AllocSize(e.plan.size)
	if e.value(e.plan, root.UnsafePointer()); e.refused {
		return KeepDecoded(obj)
	}
	v := store(e)
	v.heap, v.checksum = clampSize(e.heap), uint32(xxhash.Sum64(e.buf))
	if isSampled(p.packed.Add(1)) && !p.check(v, identity, obj) {
		return KeepDecoded(obj)
	}
	return v
}

// patch returns the encoder's image as a difference from an earlier version, or nil if that does not pay.
func (e *encoder) patch(identity string, earlier *Packed) *Packed {
	if earlier == nil || earlier.family.layout != e.layout {
		return nil
	}
	if earlier.storedAs == asPatch {
		earlier = earlier.parent
	}
	x := newExpander()
	defer x.release()
	parent := x.expand(earlier, identity).data
	delta, copied := e.diff(parent, identity, e.buf)
	whole := len(earlier.data)
	if earlier.parent != nil && earlier.parent != earlier.family.base {
		whole += len(earlier.parent.data)
	}
	if len(delta) > smallPatch+whole/2 || len(parent)-copied > maxObsolete {
		return nil
	}
	return &Packed{storedAs: asPatch, data: string(delta), parent: earlier, family: earlier.family}
}

// amongSiblings returns the encoder's image as a difference from the nearest base, from a new one, or from none.
func (p *Packer) amongSiblings(e *encoder, identity string) *Packed {
	if len(e.buf) < minBase || len(e.buf) > maxBase {
		return p.alone(e, identity)
	}
	s := sketchOf(e.buf)
	p.mu.Lock()
	nearest, similarity := p.bases.nearest(e.layout, &s, len(e.buf))
	p.mu.Unlock()
	v := e.against(nearest, identity)
	if v == nil {
		v, similarity = p.alone(e, identity), chanceSimilarity
	}

	cost := v.ownSize()
	if v.parent != nil && v.parent != v.family.base {
		cost += v.parent.ownSize()
	}
	p.mu.Lock()
	due := p.bases.note(identity, &s, similarity, cost-AllocSize(packedSize), AllocSize(len(e.buf))+packedSize+familySize)
	p.mu.Unlock()
	if !due {
		return v
	}
	f := &family{layout: e.layout}
	f.base = &Packed{storedAs: asPlain, data: string(e.buf), family: f}
	p.mu.Lock()
	p.bases.activate(f, &s)
	p.mu.Unlock()
	return extend(f.base, nil)
}

// against returns nil unless the base and the delta together take little more than the decoded object.
// That is what the object keeps alive once its siblings have gone.
func (e *encoder) against(f *family, identity string) *Packed {
	if f == nil {
		return nil
	}
	delta, _ := e.diff(f.base.data, identity, e.buf)
	if len(f.base.data)+len(delta) > e.heap+len(e.buf)+len(e.buf)/4 || !worthExpanding(delta, e.buf) {
		return nil
	}
	return &Packed{storedAs: asDelta, data: string(delta), parent: f.base, family: f}
}

// worthExpanding reports whether a delta saves enough to be worth expanding on every read.
func worthExpanding(delta, image []byte) bool { return len(delta) <= len(image)-len(image)/8 }

func (p *Packer) alone(e *encoder, identity string) *Packed {
	f := p.familyWithoutBase(e.layout)
	if delta, _ := e.diff("", identity, e.buf); worthExpanding(delta, e.buf) {
		return &Packed{storedAs: asDelta, data: string(delta), family: f}
	}
	if AllocSize(len(e.buf))-len(e.buf) <= maxSlack {
		return &Packed{storedAs: asPlain, data: string(e.buf), family: f}
	}
	// A key of 32 KiB fills its allocation exactly. With the metadata it would take 40.
	fits := allocFloor(len(e.buf))
	return extend(&Packed{storedAs: asPlain, data: string(e.buf[:fits]), family: f}, e.buf[fits:])
}

// extend returns the image that is all of a plain parent, and then the rest.
func extend(parent *Packed, rest []byte) *Packed {
	delta := binary.AppendUvarint(nil, uint64(len(parent.data)+len(rest)))
	delta = appendLiteral(appendStep(delta, nil, fromAligned, len(parent.data)), rest, fromNowhere)
	return &Packed{storedAs: asDelta, data: string(delta), parent: parent, family: parent.family}
}

func (p *Packer) familyWithoutBase(l layout) *family {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.baseless == nil {
		p.baseless = map[layout]*family{}
	}
	if p.baseless[l] == nil {
		p.baseless[l] = &family{layout: l}
	}
	return p.baseless[l]
}

// Hold adds v to what Size counts, with whatever it rests on that is not counted yet.
func (p *Packer) Hold(v *Packed) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for ; v != nil && v.holds.Add(1) == 1; v = v.parent {
		p.held += v.ownSize()
	}
}

// Release undoes Hold. It returns the bytes that Size counts no longer, which are now the caller's
// to count for as long as it keeps v. That is exact if the caller forgets objects in the order in
// which it released them.
func (p *Packer) Release(v *Packed) (freed int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for ; v != nil && v.holds.Add(-1) == 0; v = v.parent {
		if freed += v.ownSize(); v == v.family.base {
			p.bases.dropIf(func(base *Packed) bool { return base == v })
		}
	}
	p.held -= freed
	return freed
}

// Size returns the bytes of the objects that are held, and of the Packer itself.
func (p *Packer) Size() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.held + p.bases.size()
}

// DropUnused forgets the bases that no held object uses, such as those of objects that were packed
// for one request. An object that is held later still has its base, but gets no new siblings.
func (p *Packer) DropUnused() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.bases.dropIf(func(base *Packed) bool { return base.holds.Load() == 0 })
}
