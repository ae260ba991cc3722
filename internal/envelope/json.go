package envelope

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
)

type jsonEnvelope struct{ head, tail []byte }

// JSON reads the envelope of an empty list in compact JSON, which ends with its only newline.
func JSON(empty []byte) (Envelope, error) {
	if !bytes.HasSuffix(empty, []byte("\n")) {
		return nil, ErrIncomplete
	}
	if members, ok := bytes.CutPrefix(empty, []byte("{")); ok {
		const name = `"items":`
		for at := 0; at < len(members); {
			end := at + elementLength(members[at:])
			if member := string(members[at:end]); member == name+"[]" || member == name+"null" {
				return jsonEnvelope{
					head: slices.Concat([]byte("{"), members[:at], []byte(name+"[")),
					tail: slices.Concat([]byte("]"), members[end:]),
				}, nil
			}
			at = end + 1
		}
	}
	return nil, fmt.Errorf("%w: it has no empty member called items", ErrLayout)
}

func (e jsonEnvelope) Head(int64) []byte { return e.head }
func (jsonEnvelope) NeedsSize() bool     { return false }
func (jsonEnvelope) Separator() string   { return "," }
func (e jsonEnvelope) Tail() []byte      { return e.tail }

func (e jsonEnvelope) Items(list []byte) (items [][]byte, err error) {
	rest, hasHead := bytes.CutPrefix(list, e.head)
	rest, hasTail := bytes.CutSuffix(rest, e.tail)
	if !hasHead || !hasTail {
		if !json.Valid(list) {
			return nil, ErrIncomplete
		}
		return nil, fmt.Errorf("%w: its envelope depends on its items", ErrShape)
	}
	for len(rest) > 0 {
		n := elementLength(rest)
		items = append(items, rest[:n])
		if n == len(rest) {
			break
		}
		if rest[n] != ',' {
			return nil, fmt.Errorf("%w: its items end early", ErrShape)
		}
		rest = rest[n+1:]
	}
	return items, nil
}

// elementLength returns the distance to the comma or bracket that ends an element of an array or
// a member of an object, or else the length of text. It trusts the encoder for the syntax,
// which makes it much cheaper than a jsontext.Decoder.
func elementLength(text []byte) int {
	depth := 0
	for i := 0; i < len(text); i++ {
		switch text[i] {
		case '"':
			for i++; i < len(text) && text[i] != '"'; i++ {
				if text[i] == '\\' {
					i++
				}
			}
		case '{', '[':
			depth++
		case '}', ']':
			if depth--; depth < 0 {
				return i
			}
		case ',':
			if depth == 0 {
				return i
			}
		}
	}
	return len(text)
}
