package entry

import (
	"encoding/binary"
	"maps"
	"slices"
	"sort"
	"strings"
	"sync/atomic"

	"github.com/crowsnest/crowsnest/internal/memory"
)

// attributes is a set of labels or fields in one string, as names and values in name order. Beside
// a map it is small and has no pointers to scan.
//
// Each name and value starts with a varint. An even one is twice the length of the text that
// follows. An odd one stands for text that is elsewhere: for a name it is a place in the cache's
// table of names, and for a value a length, followed by a place in the entry's key.
//
// A set of more than maxScanned pairs starts with a table for binary search: tableMark, the
// number of pairs, and the offset of each, in four bytes apiece.
type attributes struct {
	set, key string
	names    *nameTable
	// held stands in for all of that if the entry's text has inObject for a set.
	held map[string]string
}

const (
	maxScanned = 16
	// tableMark is zero in more bytes than a number is ever written with.
	tableMark = "\x80\x00"
	// inObject takes the place of labels that are too many to pack, and are read from the decoded
	// object. Like tableMark, it is no number's spelling.
	inObject = "\x81\x00"
	// maxSearchedKey bounds the work of looking for each value in the key.
	maxSearchedKey = 512
)

func appendAttributes(buf []byte, set map[string]string, key string, table *nameTable) []byte {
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
		if place, ok := table.place(name); ok {
			buf = appendNumber(buf, place<<1|1)
		} else {
			buf = appendText(buf, name)
		}
		buf = appendValue(buf, set[name], key)
	}
	return buf
}

func appendNumber(buf []byte, n int) []byte { return binary.AppendUvarint(buf, uint64(n)) }

func cutNumber(s string) (n int, rest string) {
	for i, shift := 0, 0; ; i, shift = i+1, shift+7 {
		n |= int(s[i]&0x7f) << shift
		if s[i] < 0x80 {
			return n, s[i+1:]
		}
	}
}

func appendText[T string | []byte](buf []byte, text T) []byte {
	return append(appendNumber(buf, len(text)<<1), text...)
}

func cutText(s string) (text, rest string) {
	n, s := cutNumber(s)
	return s[:n>>1], s[n>>1:]
}

func appendValue(buf []byte, value, key string) []byte {
	if len(value) > 2 {
		if at := strings.Index(key[:min(len(key), maxSearchedKey)], value); at >= 0 {
			return appendNumber(appendNumber(buf, len(value)<<1|1), at)
		}
	}
	return appendText(buf, value)
}

func cutValue(s, key string) (value, rest string) {
	n, s := cutNumber(s)
	if n&1 == 0 {
		return s[:n>>1], s[n>>1:]
	}
	at, s := cutNumber(s)
	return key[at : at+n>>1], s
}

func (a attributes) cutName(s string) (name, rest string) {
	n, s := cutNumber(s)
	if n&1 == 0 {
		return s[:n>>1], s[n>>1:]
	}
	return a.names.name(n >> 1), s
}

func tableSlot(i int) int { return len(tableMark) + 4*i }

func (a attributes) fromTable(i int) int {
	return int(binary.LittleEndian.Uint32([]byte(a.set[tableSlot(i):tableSlot(i+1)])))
}

// near returns a few pairs, among which the name is if the set has it.
func (a attributes) near(name string) string {
	if !strings.HasPrefix(a.set, tableMark) {
		return a.set
	}
	pairs := a.fromTable(0)
	i := sort.Search(pairs-1, func(i int) bool {
		found, _ := a.cutName(a.set[a.fromTable(1+i):])
		return found >= name
	})
	if i == pairs-1 {
		return a.set[a.fromTable(1+i):]
	}
	return a.set[a.fromTable(1+i):a.fromTable(2+i)]
}

func (a attributes) Lookup(name string) (string, bool) {
	if a.held != nil {
		value, ok := a.held[name]
		return value, ok
	}
	var found, value string
	for rest := a.near(name); rest != ""; {
		found, rest = a.cutName(rest)
		if value, rest = cutValue(rest, a.key); found == name {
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

// entryLabels and entryFields let an entry serve as labels.Labels and fields.Fields without an allocation.
type (
	entryLabels Entry
	entryFields Entry
)

func (l *entryLabels) Has(name string) bool              { return (*Entry)(l).labels().Has(name) }
func (l *entryLabels) Get(name string) string            { return (*Entry)(l).labels().Get(name) }
func (l *entryLabels) Lookup(name string) (string, bool) { return (*Entry)(l).labels().Lookup(name) }
func (f *entryFields) Has(name string) bool              { return (*Entry)(f).fields().Has(name) }
func (f *entryFields) Get(name string) string            { return (*Entry)(f).fields().Get(name) }

const (
	maxNames, maxNameLen = 1024, 128
	// nameOverhead is what a name costs in the list and the map.
	nameOverhead = 72
)

// nameTable numbers the names of a cache's labels and fields. It only grows, by copying, and once it is
// full, entries spell out the names that it lacks.
type nameTable struct {
	account *memory.Account
	current atomic.Pointer[names]
}

type names struct {
	list   []string
	places map[string]int
}

func newNameTable(account *memory.Account) *nameTable {
	t := &nameTable{account: account}
	t.current.Store(&names{places: map[string]int{}})
	return t
}

// place returns the name's number, unless there is no room for it.
func (t *nameTable) place(name string) (int, bool) {
	for {
		old := t.current.Load()
		if place, ok := old.places[name]; ok || len(old.list) == maxNames || len(name) > maxNameLen {
			return place, ok
		}
		next := &names{list: append(slices.Clip(old.list), strings.Clone(name)), places: maps.Clone(old.places)}
		if next.places[next.list[len(old.list)]] = len(old.list); t.current.CompareAndSwap(old, next) {
			t.account.Add(int64(len(name) + nameOverhead))
		}
	}
}

func (t *nameTable) name(place int) string { return t.current.Load().list[place] }
