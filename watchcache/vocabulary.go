package watchcache

import (
	"strings"
	"sync"
	"sync/atomic"
)

const (
	maxNames, maxNameLen = 1024, 128
	// nameOverhead is what a name costs in the list and the map, with their room for growth.
	nameOverhead = 72
)

// vocabulary numbers the names of a cache's labels and fields. It only grows, and once it is
// full, entries spell out the names that it lacks.
type vocabulary struct {
	list atomic.Pointer[[]string]
	size atomic.Int64

	mu     sync.RWMutex // guards places, and appending to list
	places map[string]int
}

// place returns the name's number, unless there is no room for it.
func (v *vocabulary) place(name string) (int, bool) {
	v.mu.RLock()
	place, ok := v.places[name]
	full := len(v.places) == maxNames
	v.mu.RUnlock()
	if ok || full || len(name) > maxNameLen {
		return place, ok
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	if place, ok = v.places[name]; ok || len(v.places) == maxNames {
		return place, ok
	}
	if v.places == nil {
		v.places = map[string]int{}
		v.list.Store(new([]string))
	}
	name, place = strings.Clone(name), len(v.places)
	v.places[name] = place
	v.list.Store(new(append(*v.list.Load(), name)))
	v.size.Add(int64(len(name) + nameOverhead))
	return place, true
}

func (v *vocabulary) name(place int) string { return (*v.list.Load())[place] }
