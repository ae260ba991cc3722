package envelope

import (
	"bytes"
	"regexp"
	"slices"
)

// yamlEnvelope relies on the encoder's block style: a list's members and the dashes of its items start
// their lines, and all else is indented.
type yamlEnvelope struct {
	text
	empty []byte
}

var emptyYAMLMember = regexp.MustCompile(`(?m)^(` + itemsMember + `|` + rowsMember + `): (?:\[\]|null)\n`)

func readYAML(empty []byte) (Envelope, error) {
	at := emptyYAMLMember.FindSubmatchIndex(empty)
	if at == nil {
		return nil, errNoPlace
	}
	return yamlEnvelope{empty: empty, text: text{
		head:   slices.Concat(empty[:at[3]], []byte(":\n")),
		tail:   empty[at[1]:],
		traits: Traits{Table: string(empty[at[2]:at[3]]) == rowsMember},
	}}, nil
}

// Items takes two for one where the first ends in a line break of Unicode's, which does no harm to their text.
func (e yamlEnvelope) Items(list []byte) (items [][]byte, err error) {
	rest, ok := e.inside(list)
	if !ok && !bytes.Equal(list, e.empty) {
		return nil, errOtherEnvelope
	}
	for ok && len(rest) > 0 {
		n := bytes.Index(rest, []byte("\n- ")) + 1
		if n == 0 {
			n = len(rest)
		}
		items, rest = append(items, rest[:n]), rest[n:]
	}
	return items, nil
}
