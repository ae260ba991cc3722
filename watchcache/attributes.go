package watchcache

import (
	"encoding/binary"
	"maps"
	"slices"
	"sort"
	"strings"
)

// attributes is a set of labels or fields in one string, as length-prefixed names and values in
// name order. Beside a map it is small, has no pointers to scan, and compares in one step.
// It implements labels.Labels and fields.Fields.
//
// A set of more than maxScanned pairs starts with a table for binary search: tableMark, the
// number of pairs, and the offset of each, in four bytes apiece.
type attributes string

const (
	maxScanned = 16
	// tableMark is zero in more bytes than a length is ever written with.
	tableMark = "\x80\x00"
)

func appendAttributes(buf []byte, set map[string]string) []byte {
	names := slices.AppendSeq(make([]string, 0, maxScanned), maps.Keys(set))
	slices.Sort(names)
	start, hasTable := len(buf), len(names) > maxScanned
	if hasTable {
		buf = binary.LittleEndian.AppendUint32(append(buf, tableMark...), uint32(len(names)))
		buf = append(buf, make([]byte, 4*len(names))...)
	}
	for i, name := range names {
		if hasTable {
			binary.LittleEndian.PutUint32(buf[start+tableSlot(1+i):], uint32(len(buf)-start))
		}
		buf = appendText(appendText(buf, name), set[name])
	}
	return buf
}

func tableSlot(i int) int { return len(tableMark) + 4*i }

func (a attributes) fromTable(i int) int {
	return int(binary.LittleEndian.Uint32([]byte(a[tableSlot(i):tableSlot(i+1)])))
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

// near returns a few pairs, among which the name is if the set has it.
func (a attributes) near(name string) string {
	if !strings.HasPrefix(string(a), tableMark) {
		return string(a)
	}
	pairs := a.fromTable(0)
	i := sort.Search(pairs-1, func(i int) bool {
		found, _ := cutText(string(a[a.fromTable(1+i):]))
		return found >= name
	})
	if i == pairs-1 {
		return string(a[a.fromTable(1+i):])
	}
	return string(a[a.fromTable(1+i):a.fromTable(2+i)])
}

func (a attributes) Lookup(name string) (string, bool) {
	var found, value string
	for rest := a.near(name); rest != ""; {
		found, rest = cutText(rest)
		if value, rest = cutText(rest); found == name {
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
