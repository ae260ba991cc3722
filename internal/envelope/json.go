package envelope

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
)

// jsonEnvelope leaves each indented item the line break before it.
type jsonEnvelope struct{ text }

func readJSON(empty []byte) (Envelope, error) {
	if !json.Valid(empty) {
		return nil, ErrIncomplete
	}
	members, isObject := bytes.CutPrefix(empty, []byte("{"))
	for at := 0; isObject && at < len(members); {
		end := at + elementLength(members[at:])
		member := bytes.TrimRight(members[at:end], "\n")
		label, value, _ := bytes.Cut(member, []byte(":"))
		indent, name, _ := bytes.Cut(bytes.TrimSuffix(label, []byte(`"`)), []byte(`"`))
		if value = bytes.TrimSpace(value); (string(name) == itemsMember || string(name) == rowsMember) && (string(value) == "[]" || string(value) == "null") {
			end = at + len(member)
			return jsonEnvelope{text{
				head:   slices.Concat([]byte("{"), members[:end-len(value)], []byte("[")),
				tail:   slices.Concat(indent, []byte("]"), members[end:]),
				traits: Traits{Separator: ",", Table: string(name) == rowsMember, Indented: len(indent) > 0},
			}}, nil
		}
		at = end + 1
	}
	return nil, errNoPlace
}

func (e jsonEnvelope) Items(list []byte) (items [][]byte, err error) {
	rest, ok := e.inside(list)
	if !ok {
		// A convertor may give no row for any of a few objects.
		if other, err := readJSON(list); err == ErrIncomplete || err == nil && bytes.Equal(other.Head(0, 0), e.head) && bytes.Equal(other.Tail(), e.tail) {
			return nil, err
		}
		return nil, errOtherEnvelope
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
