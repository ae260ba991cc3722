package watchcache

import (
	"encoding/binary"
	"iter"
	"maps"
	"slices"
)

// attributes is a set of labels or fields in one string, as length-prefixed names and values in
// name order. Beside a map it is small, has no pointers to scan, and compares in one step.
// It implements labels.Labels and fields.Fields.
type attributes string

func appendAttributes(buf []byte, set map[string]string) []byte {
	names := slices.AppendSeq(make([]string, 0, 16), maps.Keys(set))
	slices.Sort(names)
	for _, name := range names {
		buf = appendText(appendText(buf, name), set[name])
	}
	return buf
}

func appendText(buf []byte, text string) []byte {
	return append(binary.AppendUvarint(buf, uint64(len(text))), text...)
}

// cutText undoes appendText.
func cutText(s string) (text, rest string) {
	length := 0
	for i, shift := 0, 0; ; i, shift = i+1, shift+7 {
		length |= int(s[i]&0x7f) << shift
		if s[i] < 0x80 {
			return s[i+1 : i+1+length], s[i+1+length:]
		}
	}
}

func (a attributes) all() iter.Seq2[string, string] {
	return func(yield func(name, value string) bool) {
		var name, value string
		for rest := string(a); rest != ""; {
			name, rest = cutText(rest)
			value, rest = cutText(rest)
			if !yield(name, value) {
				return
			}
		}
	}
}

func (a attributes) Lookup(name string) (string, bool) {
	for n, value := range a.all() {
		if n == name {
			return value, true
		}
	}
	return "", false
}

func (a attributes) Has(name string) bool {
	_, ok := a.Lookup(name)
	return ok
}

func (a attributes) Get(name string) string {
	value, _ := a.Lookup(name)
	return value
}
