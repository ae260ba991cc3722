package compact

import (
	"reflect"
	"sync"
	"time"
	"unique"
	"unsafe"

	"k8s.io/apimachinery/pkg/api/resource"
)

// op says how a field is read and written.
type op uint8

const (
	// Numbers and booleans are copied as bits, so only their width matters.
	op8 op = iota
	op16
	op32
	op64
	opArray
	opRefuseAlways // complex numbers, which no API can serialize

	// From here on, one word (field.probe) tells whether the field is zero.
	opString
	opBytes
	opStrings
	opHandle // unique.Handle[string], as in metav1.FieldsV1
	opLocation
	opPointer
	opSlice
	opMap
	opStringMap
	opBytesMap
	opQuantityMap
	opJSONObject
	opJSONValue
	opRefuse // can be expressed only while it is nil
)

const wordSize = unsafe.Sizeof(uintptr(0))

// plan is the layout of one type. It is immutable once planFor returns it.
type plan struct {
	typ    reflect.Type
	size   int
	fields []field
}

// field is a part of a type that is not itself a struct.
type field struct {
	op     op
	offset uintptr
	probe  uintptr
	typ    reflect.Type
	key    *plan // of a map
	elem   *plan // of a pointer, array, slice or map
}

// sliceHeader is the layout of every slice.
type sliceHeader struct {
	data     unsafe.Pointer
	len, cap int
}

// plans is bounded by the number of types in the binary.
var plans = struct {
	sync.RWMutex
	byType map[reflect.Type]*plan
}{byType: map[reflect.Type]*plan{}}

func planFor(t reflect.Type) *plan {
	plans.RLock()
	p := plans.byType[t]
	plans.RUnlock()
	if p != nil {
		return p
	}
	plans.Lock()
	defer plans.Unlock()
	return compile(t)
}

func compile(t reflect.Type) *plan {
	p := plans.byType[t]
	if p == nil {
		// Registered before it is filled, so that a recursive type finds itself.
		p = &plan{typ: t, size: int(t.Size())}
		plans.byType[t] = p
		p.add(t, 0, true)
	}
	return p
}

// add appends the fields of the t that lies at offset.
func (p *plan) add(t reflect.Type, offset uintptr, exported bool) {
	if t.Size() == 0 {
		return
	}
	if t.Kind() == reflect.Struct && t != reflect.TypeFor[unique.Handle[string]]() {
		for i := range t.NumField() {
			f := t.Field(i)
			p.add(f.Type, offset+f.Offset, f.IsExported())
		}
		return
	}
	f := field{op: opFor(t, exported), offset: offset, probe: offset, typ: t}
	switch f.op {
	case opString:
		f.probe += wordSize // the length: an empty string may have any address
	case opMap:
		f.key, f.elem = compile(t.Key()), compile(t.Elem())
	case opPointer, opArray, opSlice, opQuantityMap:
		f.elem = compile(t.Elem())
	}
	p.fields = append(p.fields, f)
}

func opFor(t reflect.Type, exported bool) op {
	switch t {
	case reflect.TypeFor[unique.Handle[string]]():
		return opHandle
	case reflect.TypeFor[*time.Location]():
		return opLocation
	}
	if isScalar(t) {
		switch t.Size() {
		case 1:
			return op8
		case 2:
			return op16
		case 4:
			return op32
		}
		return op64
	}
	switch t.Kind() {
	case reflect.String:
		return opString
	case reflect.Complex64, reflect.Complex128:
		return opRefuseAlways
	case reflect.Array:
		return opArray
	case reflect.Pointer:
		// A package may compare its private pointers, and a copy would differ.
		if exported {
			return opPointer
		}
	case reflect.Slice:
		switch t.Elem().Kind() {
		case reflect.Uint8:
			return opBytes
		case reflect.String:
			return opStrings
		}
		return opSlice
	case reflect.Map:
		return opForMap(t.Key(), t.Elem())
	case reflect.Interface:
		if t.NumMethod() == 0 {
			return opJSONValue
		}
	}
	return opRefuse
}

func opForMap(key, elem reflect.Type) op {
	switch {
	case isScalar(key):
		return opMap
	case key.Kind() != reflect.String:
		return opRefuse // the key may hold a pointer, and so an identity
	case elem.Kind() == reflect.String:
		return opStringMap
	case elem == reflect.TypeFor[[]byte]():
		return opBytesMap
	case elem == reflect.TypeFor[resource.Quantity]():
		return opQuantityMap
	case elem == reflect.TypeFor[any]():
		return opJSONObject
	}
	return opMap
}

// isScalar reports whether t is a boolean, an integer or a float.
func isScalar(t reflect.Type) bool {
	return t.Kind() >= reflect.Bool && t.Kind() <= reflect.Float64
}
