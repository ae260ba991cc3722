package entry

import (
	"maps"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/crowsnest/crowsnest/internal/memory"
)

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
