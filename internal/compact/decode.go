package compact

import (
	"reflect"
	"strings"
	"time"
	"unique"
	"unsafe"

	"k8s.io/apimachinery/pkg/api/resource"
)

// decoder reads what encoder wrote, into memory that is zero beforehand.
type decoder struct {
	reader             // of the image, whose data nothing that is decoded may point into
	segments []segment // of the image, from about pos on
	local    *time.Location
	heap     int // bytes of text that were copied
}

func (d *decoder) value(p *plan, base unsafe.Pointer) {
	for i := -1; i != len(p.fields)-1; {
		distance := d.int()
		if distance == 0 {
			return
		}
		i += distance
		f := &p.fields[i]
		if at := unsafe.Add(base, f.offset); f.op == opString {
			*(*string)(at) = d.string() // most fields; spared a call
		} else {
			d.field(f, at)
		}
	}
}

func (d *decoder) field(f *field, at unsafe.Pointer) {
	switch f.op {
	case op8:
		*(*uint8)(at) = uint8(d.uint())
	case op16:
		*(*uint16)(at) = uint16(d.uint())
	case op32:
		*(*uint32)(at) = uint32(d.uint())
	case op64:
		*(*uint64)(at) = d.uint()
	case opArray:
		d.elements(f.elem, at, f.typ.Len())
	case opBytes:
		*(*[]byte)(at) = d.bytes()
	case opStrings:
		list := make([]string, d.int())
		for i := range list {
			list[i] = d.string()
		}
		*(*[]string)(at) = list
	case opHandle:
		*(*unique.Handle[string])(at) = d.handle()
	case opLocation:
		*(**time.Location)(at) = d.local
	case opPointer:
		target := reflect.New(f.elem.typ).UnsafePointer()
		*(*unsafe.Pointer)(at) = target
		d.value(f.elem, target)
	case opSlice:
		d.slice(f, (*sliceHeader)(at))
	case opMap:
		d.reflectMap(f, at)
	case opStringMap:
		*(*map[string]string)(at) = d.stringMap()
	case opBytesMap:
		*(*map[string][]byte)(at) = d.bytesMap()
	case opQuantityMap:
		*(*map[string]resource.Quantity)(at) = d.quantityMap(f.elem)
	case opJSONObject:
		*(*map[string]any)(at) = d.jsonMembers(d.int())
	case opJSONValue:
		*(*any)(at) = d.jsonValue()
	}
}

func (d *decoder) slice(f *field, list *sliceHeader) {
	n := d.int()
	var first unsafe.Pointer
	if n == 1 {
		first = reflect.New(f.elem.typ).UnsafePointer() // MakeSlice also allocates a header
	} else {
		first = reflect.MakeSlice(f.typ, n, n).UnsafePointer()
	}
	*list = sliceHeader{data: first, len: n, cap: n}
	d.elements(f.elem, first, n)
}

func (d *decoder) elements(p *plan, first unsafe.Pointer, n int) {
	for i := range n {
		d.value(p, unsafe.Add(first, i*p.size))
	}
}

func (d *decoder) stringMap() map[string]string {
	n := d.int()
	m := make(map[string]string, n)
	for range n {
		k := d.string()
		m[k] = d.string()
	}
	return m
}

func (d *decoder) bytesMap() map[string][]byte {
	n := d.int()
	m := make(map[string][]byte, n)
	for range n {
		k := d.string()
		var v []byte
		if d.int() != 0 {
			v = d.bytes()
		}
		m[k] = v
	}
	return m
}

func (d *decoder) quantityMap(p *plan) map[string]resource.Quantity {
	n := d.int()
	m := make(map[string]resource.Quantity, n)
	for range n {
		k := d.string()
		var q resource.Quantity
		d.value(p, unsafe.Pointer(&q))
		m[k] = q
	}
	return m
}

func (d *decoder) reflectMap(f *field, at unsafe.Pointer) {
	n := d.int()
	m := reflect.MakeMapWithSize(f.typ, n)
	key, elem := reflect.New(f.key.typ), reflect.New(f.elem.typ)
	for range n {
		d.value(f.key, key.UnsafePointer())
		d.value(f.elem, elem.UnsafePointer())
		m.SetMapIndex(key.Elem(), elem.Elem())
		key.Elem().SetZero()
		elem.Elem().SetZero()
	}
	*(*unsafe.Pointer)(at) = m.UnsafePointer() // a map is one pointer
}

func (d *decoder) string() string {
	return d.text(d.int())
}

// text returns the next n bytes. It copies them only if they lie nowhere in one stable segment.
func (d *decoder) text(n int) string {
	if n == 0 {
		return ""
	}
	if s := d.segment().cut(d.pos, n); s != "" {
		d.pos += n
		return s
	}
	d.heap += AllocSize(n)
	return strings.Clone(d.next(n))
}

// segment returns the one that holds the next byte.
func (d *decoder) segment() *segment {
	for d.segments[0].end <= d.pos {
		d.segments = d.segments[1:]
	}
	return &d.segments[0]
}

// bytes never returns nil, nor memory that anything else can see.
func (d *decoder) bytes() []byte {
	n := d.int()
	d.heap += AllocSize(n)
	return []byte(d.next(n))
}

func (d *decoder) handle() unique.Handle[string] {
	n := d.int()
	// Text from a base is that of siblings too, and package unique holds it once for all.
	if n > 0 && (!d.segment().common || d.segment().end < d.pos+n) {
		d.heap += AllocSize(n) + handleOverhead
	}
	return unique.Make(d.next(n)) // which clones the text
}
