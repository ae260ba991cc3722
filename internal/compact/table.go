package compact

import (
	"encoding/binary"
	"math/bits"
	"strings"
	"sync/atomic"
	"unique"
)

const (
	// A table is full at either bound. The last string may overshoot the first.
	maxTableText    = 1 << 20
	maxTableEntries = 1 << 14
	// maxSharedLen keeps a few large values from using up a table.
	maxSharedLen = 32 << 10
	// entryOverhead is the cost of an entry besides its text: the entry, its
	// slot in the index, and the room that both keep for growth.
	entryOverhead = 112

	sketchBits = 12
)

// table is an append-only list of shared strings. Its interner writes; readers
// take no lock. That is safe because a reader touches only the fields that its
// payload refers to, each of which was written once, before that payload
// existed. The table is freed with the last Packed that refers to it.
type table struct {
	// entries includes the spare capacity, so it changes only on growth.
	entries atomic.Pointer[[]entry]
}

// entry is a shared string. The forms after text are filled in when the first
// payload needs them, which saves Unpack from making them each time.
type entry struct {
	text   string
	boxed  any
	handle unique.Handle[string]
}

func (t *table) load() []entry {
	if entries := t.entries.Load(); entries != nil {
		return *entries
	}
	return nil
}

// interner is the writing side of a Packer's current table.
type interner struct {
	table   *table
	entries []entry
	index   map[string]int
	recent  []uint16 // by sketch: the index last found, to be checked against the text
	text    int
	seen    filter // outlives tables, so that a new one fills at once
}

func (in *interner) startTable() {
	*in = interner{table: &table{}, index: map[string]int{}, seen: in.seen}
}

func (in *interner) full() bool {
	return in.text >= maxTableText || len(in.entries) >= maxTableEntries
}

func (in *interner) size() int {
	return in.text + len(in.entries)*entryOverhead + 2*len(in.recent)
}

// lookup returns the index of s, adding it if another owner has shown it
// before. It does not retain s.
func (in *interner) lookup(s string, owner uint64) (int, bool) {
	slot := sketch(s)
	if slot < len(in.recent) {
		if i := int(in.recent[slot]); in.entries[i].text == s {
			return i, true
		}
	}
	if len(s) > maxSharedLen {
		return 0, false
	}
	if i, ok := in.index[s]; ok {
		if in.recent == nil {
			in.recent = make([]uint16, 1<<sketchBits)
		}
		in.recent[slot] = uint16(i)
		return i, true
	}
	if in.full() || !in.seen.repeated(s, owner) {
		return 0, false
	}
	return in.add(strings.Clone(s)), true
}

// sketch is a hash that reads at most three words of s, in a fraction of the
// time of a proper one. A collision only costs a look in the index.
func sketch(s string) int {
	const spread = 0x9e3779b97f4a7c15
	n := len(s)
	h := uint64(n)
	switch {
	case n >= 8:
		word := func(i int) uint64 { return binary.LittleEndian.Uint64([]byte(s[i : i+8])) }
		h += word(0) + bits.RotateLeft64(word(n/2-4), 21) + bits.RotateLeft64(word(n-8), 43)
	case n > 0:
		h |= uint64(s[0])<<8 | uint64(s[n/2])<<16 | uint64(s[n*3/4])<<24 | uint64(s[n-1])<<32
	}
	return int((h ^ h>>32) * spread >> (64 - sketchBits))
}

func (in *interner) add(s string) int {
	i := len(in.entries)
	grows := i == cap(in.entries)
	in.entries = append(in.entries, entry{text: s})
	if grows {
		all := in.entries[:cap(in.entries)]
		in.table.entries.Store(&all)
	}
	in.index[s] = i
	in.text += len(s)
	return i
}

// box makes entry i readable as an interface value.
func (in *interner) box(i int) {
	if e := &in.entries[i]; e.boxed == nil {
		e.boxed = e.text
	}
}

// pin makes entry i readable as h, whose value is the entry's text.
func (in *interner) pin(i int, h unique.Handle[string]) {
	if e := &in.entries[i]; e.handle != h {
		e.handle = h
		in.text += len(e.text) // the handle holds a copy of its own
	}
}
