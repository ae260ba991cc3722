package compact

import (
	"encoding/json"
	"math"
	"math/bits"
)

// A JSON value starts with a number: one of these tags in the low bits, and an
// argument above it.
const (
	tagConstant = iota // index into constants
	tagInt             // none; the value follows
	tagFloat           // none; the bits follow, reversed so that round numbers are short
	tagNumber          // length of the literal that follows
	tagLiteral         // length of the literal that follows
	tagShared          // index into the table
	tagObject          // number of members that follow
	tagArray           // number of elements that follow

	tagBits = 3
	tagMask = 1<<tagBits - 1
)

// A member of an object starts with these flags, below the index or the length
// of its key.
const (
	memberShared = 1 << iota // the key is in the table
	memberEmpty              // the value is {}, as most in managedFields are, and is left out

	memberBits = iota
)

const (
	constNull = iota
	constFalse
	constTrue
	constNilObject
	constNilArray
)

var constants = [...]any{
	constNull:      nil,
	constFalse:     false,
	constTrue:      true,
	constNilObject: map[string]any(nil),
	constNilArray:  []any(nil),
}

func (e *encoder) tag(tag, argument int) {
	e.uint(uint64(argument)<<tagBits | uint64(tag))
}

func (e *encoder) jsonValue(v any) {
	switch v := v.(type) {
	case map[string]any:
		if v == nil {
			e.tag(tagConstant, constNilObject)
			return
		}
		e.tag(tagObject, len(v))
		e.jsonMembers(v)
	case string:
		if index, shared := e.strings.lookup(v, e.owner); shared {
			e.strings.box(index)
			e.tag(tagShared, index)
			return
		}
		e.jsonLiteral(tagLiteral, v)
	case []any:
		if v == nil {
			e.tag(tagConstant, constNilArray)
			return
		}
		e.tag(tagArray, len(v))
		e.jsonElements(v)
	case int64:
		e.tag(tagInt, 0)
		e.uint(uint64(v))
		if uint64(v) > math.MaxUint8 { // the runtime boxes smaller ones for free
			e.heap += 8
		}
	case float64:
		e.tag(tagFloat, 0)
		e.uint(bits.ReverseBytes64(math.Float64bits(v)))
		e.heap += 8
	case bool:
		if v {
			e.tag(tagConstant, constTrue)
		} else {
			e.tag(tagConstant, constFalse)
		}
	case nil:
		e.tag(tagConstant, constNull)
	case json.Number:
		e.jsonLiteral(tagNumber, string(v))
	default:
		e.refused = true
	}
}

func (e *encoder) jsonLiteral(tag int, s string) {
	e.tag(tag, len(s))
	e.literal(s)
	e.heap += stringSize
}

func (e *encoder) jsonMembers(m map[string]any) {
	e.heap += mapSize(len(m), stringSize+interfaceSize)
	if len(m) == 0 || !e.descend() {
		return
	}
	for k, v := range m {
		empty := 0
		if object, ok := v.(map[string]any); ok && object != nil && len(object) == 0 {
			empty = memberEmpty
		}
		if index, shared := e.strings.lookup(k, e.owner); shared {
			e.int(index<<memberBits | memberShared | empty)
		} else {
			e.int(len(k)<<memberBits | empty)
			e.literal(k)
		}
		if empty != 0 {
			e.heap += mapHeaderSize
		} else {
			e.jsonValue(v)
		}
	}
	e.depth--
}

func (e *encoder) jsonElements(list []any) {
	e.heap += sliceSize + allocSize(len(list)*interfaceSize)
	if !e.descend() {
		return
	}
	for _, v := range list {
		e.jsonValue(v)
	}
	e.depth--
}

func (d *decoder) jsonValue() any {
	head := d.uint()
	argument := int(head >> tagBits)
	switch head & tagMask {
	case tagInt:
		return int64(d.uint())
	case tagFloat:
		return math.Float64frombits(bits.ReverseBytes64(d.uint()))
	case tagNumber:
		return json.Number(d.literal(argument))
	case tagLiteral:
		return d.literal(argument)
	case tagShared:
		return d.entries[argument].boxed
	case tagObject:
		return d.jsonMembers(argument)
	case tagArray:
		return d.jsonElements(argument)
	}
	return constants[argument]
}

func (d *decoder) jsonMembers(n int) map[string]any {
	m := make(map[string]any, n)
	for range n {
		head := d.int()
		var k string
		if head&memberShared != 0 {
			k = d.entries[head>>memberBits].text
		} else {
			k = d.literal(head >> memberBits)
		}
		if head&memberEmpty != 0 {
			m[k] = map[string]any{}
		} else {
			m[k] = d.jsonValue()
		}
	}
	return m
}

func (d *decoder) jsonElements(n int) []any {
	list := make([]any, n)
	for i := range list {
		list[i] = d.jsonValue()
	}
	return list
}
