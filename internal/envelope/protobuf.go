package envelope

import (
	"bytes"
	"fmt"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
)

// A Kubernetes protobuf response is a magic number and a runtime.Unknown, whose field Raw is the list.
const (
	magic = "k8s\x00"

	rawField  protowire.Number = 2 // of runtime.Unknown
	lastField protowire.Number = 4
)

type protobufEnvelope struct {
	// before ends with the tag of Raw, and after follows its value.
	before, after []byte
	// The value of Raw is first, the items, and last. One of the two is the list's metadata.
	first, last []byte
	itemsField  protowire.Number
}

// readProtobuf takes a list to have the fields 1 and 2, which are written in that order.
func readProtobuf(empty []byte) (Envelope, error) {
	e, raw, err := unwrap(empty)
	if err != nil {
		return nil, err
	}
	switch number, _, n := field(raw); {
	case n == len(raw) && number == 1:
		e.first, e.itemsField = raw, 2
	case n == len(raw) && number == 2:
		e.last, e.itemsField = raw, 1
	default:
		return nil, fmt.Errorf("%w: it has other fields than its metadata beside its items", ErrLayout)
	}
	return e, nil
}

// unwrap finds Raw in a list.
func unwrap(list []byte) (e protobufEnvelope, raw []byte, err error) {
	if len(list) >= len(magic) && !bytes.HasPrefix(list, []byte(magic)) {
		return e, nil, fmt.Errorf("%w: it lacks the magic number", ErrLayout)
	}
	for at := len(magic); at < len(list); {
		number, value, n := field(list[at:])
		switch {
		case n < 0:
			return e, nil, ErrIncomplete
		case number == rawField:
			e.before, raw, e.after = list[:at+protowire.SizeTag(rawField)], value, list[at+n:]
		case number == lastField && e.before != nil:
			return e, raw, nil
		}
		at += n
	}
	return e, nil, ErrIncomplete
}

func (e protobufEnvelope) Head(_ int, size int64) []byte {
	return slices.Concat(e.before, protowire.AppendVarint(nil, uint64(len(e.first)+len(e.last))+uint64(size)), e.first)
}

func (e protobufEnvelope) Tail() []byte { return slices.Concat(e.last, e.after) }
func (protobufEnvelope) Traits() Traits { return Traits{NeedsSize: true} }

// Items leaves each item its tag and length.
func (e protobufEnvelope) Items(list []byte) (items [][]byte, err error) {
	rest, hasHead := bytes.CutPrefix(list, e.before)
	raw, n := protowire.ConsumeBytes(rest)
	raw, hasMeta := text{head: e.first, tail: e.last}.inside(raw)
	if !hasHead || n < 0 || !hasMeta || !bytes.Equal(rest[n:], e.after) {
		if _, _, err := unwrap(list); err != nil {
			return nil, err
		}
		return nil, errOtherEnvelope
	}
	for len(raw) > 0 {
		number, _, n := field(raw)
		if n < 0 || number != e.itemsField {
			return nil, fmt.Errorf("%w: its items are not field %d", ErrLayout, e.itemsField)
		}
		items, raw = append(items, raw[:n]), raw[n:]
	}
	return items, nil
}

// field reads one length-delimited field. n is its whole length, or negative if there is none.
func field(b []byte) (number protowire.Number, value []byte, n int) {
	number, kind, tagLength := protowire.ConsumeTag(b)
	if tagLength < 0 || kind != protowire.BytesType {
		return 0, nil, -1
	}
	if value, n = protowire.ConsumeBytes(b[tagLength:]); n < 0 {
		return 0, nil, -1
	}
	return number, value, tagLength + n
}
