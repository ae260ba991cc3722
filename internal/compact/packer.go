package compact

import (
	"math"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
)

// maxLanes bounds how many objects of one resource are packed at once.
const maxLanes = 4

// Packer packs the objects of one resource, which share its string tables. It
// is safe for concurrent use.
type Packer struct {
	first lane
	// more are made when a caller finds the earlier ones busy. Waiting instead
	// would idle cores during a fill; the price is a table for each.
	more [maxLanes - 1]atomic.Pointer[lane]
}

// lane packs one object at a time, against a table of its own.
type lane struct {
	size atomic.Int64 // of the table, so that asking takes no lock

	mu          sync.Mutex // guards the fields below
	strings     interner
	provenances map[reflect.Type]*provenance // for the current table
}

// NewPacker returns a Packer that allocates nothing more until it is used.
func NewPacker() *Packer {
	return &Packer{}
}

// Pack returns the compact form of obj, which the caller must not touch again.
// owner is the object's storage key: strings are shared only between different
// owners, so that updates of one object do not fill the table.
func (p *Packer) Pack(owner string, obj runtime.Object) Packed {
	root := reflect.ValueOf(obj)
	if root.Kind() != reflect.Pointer || root.IsNil() {
		return keep(obj)
	}
	e := newEncoder()
	defer e.release()
	from := p.lock().encodeAndUnlock(e, owner, root)
	if e.refused {
		return keep(obj)
	}
	payload, compressed := e.finish()
	return Packed{payload: payload, from: from, heap: clampSize(e.heap), compressed: compressed}
}

// lock returns the first free lane, locked.
func (p *Packer) lock() *lane {
	if p.first.mu.TryLock() {
		return &p.first
	}
	for i := range p.more {
		if p.more[i].Load() == nil {
			p.more[i].CompareAndSwap(nil, &lane{})
		}
		if l := p.more[i].Load(); l.mu.TryLock() {
			return l
		}
	}
	p.first.mu.Lock()
	return &p.first
}

// encodeAndUnlock is the part of Pack that needs the table.
func (l *lane) encodeAndUnlock(e *encoder, owner string, root reflect.Value) *provenance {
	defer l.mu.Unlock()
	if l.strings.table == nil || l.strings.full() {
		l.strings.startTable()
		l.provenances = map[reflect.Type]*provenance{}
	}
	from := l.provenances[root.Type()]
	if from == nil {
		from = &provenance{plan: planFor(root.Type().Elem()), table: l.strings.table, local: time.Local}
		l.provenances[root.Type()] = from
	}
	e.strings, e.owner, e.local = &l.strings, hashOwner(owner), from.local
	e.heap += allocSize(from.plan.size)
	e.value(from.plan, root.UnsafePointer())
	l.size.Store(int64(l.strings.size()))
	return from
}

// TableSize returns the bytes in the current string tables, with their indexes.
func (p *Packer) TableSize() int {
	size := p.first.size.Load()
	for i := range p.more {
		if l := p.more[i].Load(); l != nil {
			size += l.size.Load()
		}
	}
	return int(size)
}

// Packed is an immutable object in compact form. The zero value unpacks to nil.
type Packed struct {
	payload    string
	from       *provenance
	heap       uint32
	compressed bool
}

// provenance is what it takes to read a payload. All objects of one type that were
// packed against one table share it, which keeps Packed small.
type provenance struct {
	plan  *plan
	table *table
	local *time.Location

	// kept is set, in place of the rest, for an object that has no payload.
	kept runtime.Object
}

// keep holds an object that the compact form cannot express.
func keep(obj runtime.Object) Packed {
	if obj == nil {
		return Packed{}
	}
	return Packed{from: &provenance{kept: obj}, heap: clampSize(measure(obj))}
}

// Unpack returns a new copy of the object, which the caller may modify. It
// takes no lock of the Packer. The copy's strings point into the payload, so
// clone any that will outlive both the copy and p.
func (p Packed) Unpack() runtime.Object {
	switch {
	case p.from == nil:
		return nil
	case p.from.kept != nil:
		return p.from.kept.DeepCopyObject()
	}
	d := decoder{data: p.payload, entries: p.from.table.load(), local: p.from.local}
	if p.compressed {
		d.decompress()
	}
	root := reflect.New(p.from.plan.typ)
	d.value(p.from.plan, root.UnsafePointer())
	return root.Interface().(runtime.Object)
}

// Size returns the bytes that p holds, rounded up roughly as the allocator
// does, without the shared table.
func (p Packed) Size() int {
	if p.from != nil && p.from.kept != nil {
		return int(p.heap)
	}
	return allocSize(len(p.payload))
}

// UnpackedSize estimates the heap that one result of Unpack retains beyond
// what p and its table hold.
func (p Packed) UnpackedSize() int {
	return int(p.heap)
}

func clampSize(n int) uint32 {
	return uint32(min(n, math.MaxInt32))
}
