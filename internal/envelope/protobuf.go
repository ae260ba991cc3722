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

	rawField   protowire.Number = 2 // of runtime.Unknown
	lastField  protowire.Number = 4
	metaField  protowire.Number = 1 // of a list
	itemsField protowire.Number = 2
)

type protobufEnvelope struct {
	// before ends with the tag of Raw, and after follows its value.
	before, after []byte
	// listMeta is the value of Raw in an empty list.
	listMeta []byte
}

// Protobuf reads the envelope of an empty list in Kubernetes' protobuf encoding.
func Protobuf(empty []byte) (Envelope, error) {
	e, err := unwrap(empty)
	if err != nil {
		return nil, err
	}
	// Fields are written in the order of their numbers, so any other could follow the items.
	if number, _, n := field(e.listMeta); number != metaField || n != len(e.listMeta) {
		return nil, fmt.Errorf("%w: it has other fields than %d beside its items", ErrLayout, metaField)
	}
	return e, nil
}

// unwrap finds Raw in a list, and takes all of it for listMeta.
func unwrap(list []byte) (e protobufEnvelope, err error) {
	if len(list) >= len(magic) && !bytes.HasPrefix(list, []byte(magic)) {
		return e, fmt.Errorf("%w: it lacks the magic number", ErrLayout)
	}
	for at := len(magic); at < len(list); {
		number, value, n := field(list[at:])
		switch {
		case n < 0:
			return e, ErrIncomplete
		case number == rawField:
			e = protobufEnvelope{before: list[:at+protowire.SizeTag(rawField)], listMeta: value, after: list[at+n:]}
		case number == lastField && e.before != nil:
			return e, nil
		}
		at += n
	}
	return e, ErrIncomplete
}

func (e protobufEnvelope) Head(size int64) []byte {
	return slices.Concat(e.before, protowire.AppendVarint(nil, uint64(len(e.listMeta))+uint64(size)), e.listMeta)
}

func (protobufEnvelope) NeedsSize() bool   { return true }
func (protobufEnvelope) Separator() string { return "" }
func (e protobufEnvelope) Tail() []byte    { return e.after }

// Items leaves each item its tag and length.
func (e protobufEnvelope) Items(list []byte) (items [][]byte, err error) {
	rest, hasHead := bytes.CutPrefix(list, e.before)
	raw, n := protowire.ConsumeBytes(rest)
	raw, hasMeta := bytes.CutPrefix(raw, e.listMeta)
	if !hasHead || n < 0 || !hasMeta || !bytes.Equal(rest[n:], e.after) {
		if _, err := unwrap(list); err != nil {
			return nil, err
		}
		return nil, fmt.Errorf("%w: its envelope depends on its items", ErrShape)
	}
	for len(raw) > 0 {
		number, _, n := field(raw)
		if n < 0 || number != itemsField {
			return nil, fmt.Errorf("%w: its items are not field %d", ErrLayout, itemsField)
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
