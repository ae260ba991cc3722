package compact

import (
	"encoding/json"
	"math"
	"math/bits"
	"slices"
	"strings"
)

// A JSON value starts with a number: one of these tags in the low bits, and an
// argument above it.
const (
	tagConstant = iota // index into constants
	tagInt             // none; the value follows
	tagFloat           // none; the bits follow, reversed so that round numbers are short
	tagNumber          // length of the text that follows
	tagString          // length of the text that follows
	tagObject          // number of members that follow
	tagArray           // number of elements that follow

	tagBits = 3
	tagMask = 1<<tagBits - 1
)

// A member of an object starts with the length of its key, above one bit. That is memberEmpty if
// the value is {}, as most in managedFields are, and is left out.
const memberEmpty = 1

type member struct {
	key   string
	value any
}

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
		e.jsonText(tagString, v)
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
		e.jsonText(tagNumber, string(v))
	default:
		e.refused = true
	}
}

func (e *encoder) jsonText(tag int, s string) {
	e.tag(tag, len(s))
	e.buf = append(e.buf, s...)
	e.heap += stringSize
}

func (e *encoder) jsonMembers(m map[string]any) {
	e.heap += mapSize(len(m), stringSize+interfaceSize)
	if len(m) == 0 || !e.descend() {
		return
	}
	start := len(e.members)
	for k, v := range m {
		e.members = append(e.members, member{k, v})
	}
	members := e.members[start:]
	slices.SortFunc(members, func(a, b member) int { return strings.Compare(a.key, b.key) })
	for _, m := range members {
		empty := 0
		if object, ok := m.value.(map[string]any); ok && object != nil && len(object) == 0 {
			empty = memberEmpty
		}
		e.int(len(m.key)<<1 | empty)
		e.buf = append(e.buf, m.key...)
		if empty != 0 {
			e.heap += mapHeaderSize
		} else {
			e.jsonValue(m.value)
		}
	}
	clear(e.members[start:])
	e.members = e.members[:start]
	e.depth--
}

func (e *encoder) jsonElements(list []any) {
	e.heap += sliceSize + AllocSize(len(list)*interfaceSize)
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
		return json.Number(d.text(argument))
	case tagString:
		return d.text(argument)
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
		k := d.text(head >> 1)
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
