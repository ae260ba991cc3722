package compact

import (
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"
	"unique"
	"unsafe"

	"k8s.io/apimachinery/pkg/api/resource"
)

// MaxMapLen is the most entries that a map of a typed object may have for the object to be packed.
// Sorting more would take longer than decoding them did, and later events of the resource would wait.
const MaxMapLen = 1024

const (
	// maxDepth is far beyond any real object. It is what ends a cycle.
	maxDepth = 1000
	// maxPooledBuffer keeps one huge object from pinning its scratch space.
	maxPooledBuffer = 256 << 10
)

// encoder writes one image. What a method writes, its namesake in decoder reads. Maps with string
// keys are written in key order, so that like objects have like images.
type encoder struct {
	layout
	differ

	buf     []byte
	depth   int
	refused bool // the object is to be kept decoded; buf is void
	heap    int  // bytes that decoding will allocate, apart from text

	keys     []string          // a stack, for sorting
	members  []member          // likewise
	quantity resource.Quantity // an addressable copy of a map element
}

var encoders = sync.Pool{New: func() any { return new(encoder) }}

func newEncoder() *encoder {
	return encoders.Get().(*encoder)
}

func (e *encoder) release() {
	if max(cap(e.buf), cap(e.window), cap(e.delta)) <= maxPooledBuffer {
		*e = encoder{differ: e.differ, buf: e.buf[:0], keys: e.keys, members: e.members}
		encoders.Put(e)
	}
}

// descend reports whether to go one level deeper. If so, the caller must
// decrement depth afterwards.
func (e *encoder) descend() bool {
	if e.refused || e.depth == maxDepth {
		e.refused = true
		return false
	}
	e.depth++
	return true
}

func (e *encoder) uint(n uint64) {
	// Unlike binary.AppendUvarint, this stores no pointer unless buf grows.
	for ; n >= 0x80; n >>= 7 {
		e.buf = append(e.buf, byte(n)|0x80)
	}
	e.buf = append(e.buf, byte(n))
}

func (e *encoder) int(n int) {
	e.uint(uint64(n))
}

// value writes the non-zero fields of the value at base, each after its
// distance from the previous one. A zero ends the list, unless the plan's last
// field has done so.
func (e *encoder) value(p *plan, base unsafe.Pointer) {
	if !e.descend() {
		return
	}
	last := -1
	fields := p.fields
	for i := range fields {
		f := &fields[i]
		if f.isZero(base) {
			continue
		}
		e.int(i - last)
		last = i
		if at := unsafe.Add(base, f.offset); f.op == opString {
			e.string(*(*string)(at)) // most fields; spared a call
		} else {
			e.field(f, at)
		}
	}
	if last != len(fields)-1 {
		e.int(0)
	}
	e.depth--
}

func (f *field) isZero(base unsafe.Pointer) bool {
	at := unsafe.Add(base, f.probe)
	switch {
	case f.op >= opString:
		return *(*uintptr)(at) == 0
	case f.op == op8:
		return *(*uint8)(at) == 0
	case f.op == op32:
		return *(*uint32)(at) == 0
	case f.op == op64:
		return *(*uint64)(at) == 0
	}
	return false // too rare to be worth a test; written even when zero
}

func (e *encoder) field(f *field, at unsafe.Pointer) {
	switch f.op {
	case op8:
		e.uint(uint64(*(*uint8)(at)))
	case op16:
		e.uint(uint64(*(*uint16)(at)))
	case op32:
		e.uint(uint64(*(*uint32)(at)))
	case op64:
		e.uint(*(*uint64)(at))
	case opArray:
		e.elements(f.elem, at, f.typ.Len())
	case opBytes:
		e.bytes(*(*[]byte)(at))
	case opStrings:
		list := *(*[]string)(at)
		e.int(len(list))
		e.heap += AllocSize(len(list) * stringSize)
		for _, s := range list {
			e.string(s)
		}
	case opHandle:
		e.string((*unique.Handle[string])(at).Value())
	case opLocation:
		// A time in UTC has a nil location, so only Local is left to express.
		if *(**time.Location)(at) != e.local {
			e.refused = true
		}
	case opPointer:
		e.heap += AllocSize(f.elem.size)
		e.value(f.elem, *(*unsafe.Pointer)(at))
	case opSlice:
		list := (*sliceHeader)(at)
		e.int(list.len)
		e.heap += AllocSize(list.len * f.elem.size)
		e.elements(f.elem, list.data, list.len)
	case opMap:
		e.reflectMap(f, at)
	case opStringMap:
		m := *(*map[string]string)(at)
		e.mapLen(len(m), 2*stringSize)
		inKeyOrder(e, m, e.string)
	case opBytesMap:
		e.bytesMap(*(*map[string][]byte)(at))
	case opQuantityMap:
		m := *(*map[string]resource.Quantity)(at)
		e.mapLen(len(m), stringSize+f.elem.size)
		inKeyOrder(e, m, func(v resource.Quantity) {
			e.quantity = v
			e.value(f.elem, unsafe.Pointer(&e.quantity))
		})
	case opJSONObject:
		m := *(*map[string]any)(at)
		e.int(len(m))
		e.jsonMembers(m)
	case opJSONValue:
		e.jsonValue(*(*any)(at))
	case opRefuse, opRefuseAlways:
		e.refused = true
	}
}

func (e *encoder) elements(p *plan, first unsafe.Pointer, n int) {
	for i := range n {
		e.value(p, unsafe.Add(first, i*p.size))
	}
}

// mapLen refuses a map that is too long.
func (e *encoder) mapLen(n, slotSize int) {
	e.int(n)
	e.heap += mapSize(n, slotSize)
	e.refused = e.refused || n > MaxMapLen
}

// inKeyOrder writes each key of m, and has write follow it with the value.
func inKeyOrder[V any](e *encoder, m map[string]V, write func(V)) {
	if e.refused {
		return
	}
	start := len(e.keys)
	for k := range m {
		e.keys = append(e.keys, k)
	}
	keys := e.keys[start:]
	slices.Sort(keys)
	for _, k := range keys {
		e.string(k)
		write(m[k])
	}
	clear(e.keys[start:])
	e.keys = e.keys[:start]
}

func (e *encoder) bytesMap(m map[string][]byte) {
	e.mapLen(len(m), stringSize+sliceSize)
	inKeyOrder(e, m, func(v []byte) {
		if v == nil {
			e.int(0)
			return
		}
		e.int(1)
		e.bytes(v)
	})
}

func (e *encoder) reflectMap(f *field, at unsafe.Pointer) {
	m := reflect.NewAt(f.typ, at).Elem()
	if e.mapLen(m.Len(), f.key.size+f.elem.size); e.refused {
		return
	}
	key, elem := reflect.New(f.key.typ), reflect.New(f.elem.typ)
	write := func(k, v reflect.Value) {
		key.Elem().Set(k)
		elem.Elem().Set(v)
		e.value(f.key, key.UnsafePointer())
		e.value(f.elem, elem.UnsafePointer())
	}
	if f.key.typ.Kind() != reflect.String {
		for k, v := range m.Seq2() {
			write(k, v)
		}
		return
	}
	keys := m.MapKeys()
	slices.SortFunc(keys, func(a, b reflect.Value) int { return strings.Compare(a.String(), b.String()) })
	for _, k := range keys {
		write(k, m.MapIndex(k))
	}
}

func (e *encoder) string(s string) {
	e.int(len(s))
	e.buf = append(e.buf, s...)
}

func (e *encoder) bytes(b []byte) {
	e.string(view(b))
}
