package envelope

import (
	"bytes"
	"fmt"
	"math"
	"slices"

	"github.com/fxamacker/cbor/v2"
)

// These are from RFC 8949. The first byte of a value has its type, and a small number or the length of a large one.
const (
	selfDescribed = "\xd9\xd9\xf7"

	typeBits  = 0xe0
	arrayType = 0x80
	mapType   = 0xa0
	maxInline = 23
	null      = 0xf6
)

// cborEnvelope cannot compare envelopes but by their lengths, as the server shuffles the members of maps.
type cborEnvelope struct{ before, after []byte }

func readCBOR(empty []byte) (Envelope, error) {
	e, items, err := cutCBOR(empty)
	if err == nil && len(items) > 0 {
		err = errNoPlace
	}
	return e, err
}

func (e cborEnvelope) Head(count int, _ int64) []byte {
	// An array starts as its count would by itself, but for the type.
	start, _ := cbor.Marshal(uint(count)) // cannot fail
	start[0] |= arrayType
	return slices.Concat(e.before, start)
}

func (e cborEnvelope) Tail() []byte { return e.after }
func (cborEnvelope) Traits() Traits { return Traits{} }

func (e cborEnvelope) Items(list []byte) ([][]byte, error) {
	other, items, err := cutCBOR(list)
	if err == nil && len(other.before)+len(other.after) != len(e.before)+len(e.after) {
		return nil, errOtherEnvelope
	}
	return items, err
}

func cutCBOR(list []byte) (e cborEnvelope, items [][]byte, err error) {
	rest := bytes.TrimPrefix(list, []byte(selfDescribed))
	if len(rest) == 0 || rest[0] < mapType || rest[0] > mapType+maxInline {
		return e, nil, errNoPlace
	}
	members, rest := rest[0]-mapType, rest[1:]
	for range members {
		var name, value []byte
		if name, rest, err = cutValue(rest); err == nil {
			value, rest, err = cutValue(rest)
		}
		if err != nil {
			return e, nil, err
		}
		if string(name[1:]) == itemsMember {
			e = cborEnvelope{before: list[:len(list)-len(rest)-len(value)], after: rest}
			if items, err = elementsOf(value); err != nil {
				return e, nil, err
			}
		}
	}
	switch {
	case len(rest) > 0:
		return e, nil, ErrIncomplete // and followed by a Status
	case e.before == nil:
		return e, nil, errNoPlace
	}
	return e, items, nil
}

func elementsOf(array []byte) (elements [][]byte, err error) {
	if array[0] == null {
		return nil, nil
	}
	start, number := 1, array[0]&^typeBits
	if number > maxInline {
		start += 1 << (number - maxInline - 1)
	}
	if array[0]&typeBits != arrayType || start > min(9, len(array)) {
		return nil, fmt.Errorf("%w: its items are no array of a stated length", ErrLayout)
	}
	for rest := array[start:]; len(rest) > 0 && err == nil; {
		var element []byte
		element, rest, err = cutValue(rest)
		elements = append(elements, element)
	}
	return elements, err
}

// anyCBOR has no limits, as it reads only what the server has written. The options are valid.
var anyCBOR, _ = cbor.DecOptions{MaxNestedLevels: math.MaxUint16, MaxArrayElements: math.MaxInt32, MaxMapPairs: math.MaxInt32}.DecMode()

type skipped struct{}

func (*skipped) UnmarshalCBOR([]byte) error { return nil }

func cutValue(data []byte) (value, rest []byte, err error) {
	if rest, err = anyCBOR.UnmarshalFirst(data, new(skipped)); err != nil {
		return nil, nil, fmt.Errorf("%w: %w", ErrIncomplete, err)
	}
	return data[:len(data)-len(rest)], rest, nil
}
