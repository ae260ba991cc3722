package compact

import (
	"math/bits"
	"reflect"
	"runtime/metrics"
	"time"
	"unsafe"
)

// What the runtime allocates. These feed estimates only; a test holds them
// against the measured heap.
const (
	stringSize    = 2 * int(wordSize)
	interfaceSize = 2 * int(wordSize)
	sliceSize     = 3 * int(wordSize)

	mapHeaderSize  = 48
	mapTableSize   = 40
	mapGroupSlots  = 8
	mapTableSlots  = 1024
	handleOverhead = 160 // an entry in the map of package unique
)

const (
	// The allocator has size classes up to maxSmallAlloc, and gives whole pages beyond.
	maxSmallAlloc = 32 << 10
	pageSize      = 8 << 10
)

// sizeClasses has the class of each small size, by eights. The runtime tells them as the buckets
// of a histogram, each of which starts one byte above a class.
var sizeClasses = func() (classes [maxSmallAlloc/8 + 1]uint16) {
	sample := []metrics.Sample{{Name: "/gc/heap/allocs-by-size:bytes"}}
	metrics.Read(sample)
	buckets := sample[0].Value.Float64Histogram().Buckets
	for i := range classes {
		for buckets[0] <= float64(8*i) {
			buckets = buckets[1:]
		}
		classes[i] = uint16(min(buckets[0]-1, maxSmallAlloc))
	}
	return classes
}()

// AllocSize returns the heap that an allocation of n bytes takes.
func AllocSize(n int) int {
	if n > maxSmallAlloc {
		return (n + pageSize - 1) &^ (pageSize - 1)
	}
	return int(sizeClasses[(n+7)/8])
}

// allocFloor returns the largest size up to n that the allocator does not round up.
func allocFloor(n int) int {
	if n > maxSmallAlloc {
		return n &^ (pageSize - 1)
	}
	for n &^= 7; AllocSize(n) != n; {
		n -= 8
	}
	return n
}

// mapSize estimates a map made for n entries: one group of slots, or a power
// of two of them, at most seven eighths full. A slot has one control byte.
// A long map is several tables, of which some fill up and split before the others.
func mapSize(n, slotSize int) int {
	switch {
	case n == 0:
		return mapHeaderSize
	case n <= mapGroupSlots:
		return mapHeaderSize + AllocSize(mapGroupSlots*(slotSize+1))
	}
	slots := 1 << bits.Len(uint(n*8/7-1))
	if slots <= mapTableSlots {
		return mapHeaderSize + mapTableSize + AllocSize(slots*(slotSize+1))
	}
	tables := slots / mapTableSlots
	if n > slots*27/32 {
		tables += (tables + 2) / 3
	}
	return mapHeaderSize + tables*(mapTableSize+AllocSize(mapTableSlots*(slotSize+1)))
}

// Measure estimates the heap that an object of any type retains.
func Measure(obj any) int {
	return new(sizer).reachable(reflect.ValueOf(obj))
}

// treeDepth is deeper than typed objects go.
const treeDepth = 64

// sizer takes an object for a tree, as decoded ones are, until it gets deep enough for a cycle.
// Only then does it note references, which costs more than all the rest.
type sizer struct {
	depth   int
	counted map[reference]bool
}

type reference struct {
	to  unsafe.Pointer
	typ reflect.Type
}

// first reports whether v, a pointer, slice or map, leads somewhere new.
func (s *sizer) first(v reflect.Value) bool {
	if v.IsNil() {
		return false
	}
	if s.counted == nil {
		if s.depth < treeDepth {
			return true
		}
		s.counted = map[reference]bool{}
	}
	ref := reference{v.UnsafePointer(), v.Type()}
	counted := s.counted[ref]
	s.counted[ref] = true
	return !counted
}

// reachable returns the bytes that v refers to, without those of v itself.
func (s *sizer) reachable(v reflect.Value) int {
	n := 0
	s.depth++
	switch v.Kind() {
	case reflect.String:
		n = AllocSize(v.Len())
	case reflect.Pointer:
		if v.Type() != reflect.TypeFor[*time.Location]() && s.first(v) { // zones are shared
			n = AllocSize(int(v.Type().Elem().Size())) + s.reachable(v.Elem())
		}
	case reflect.Interface:
		if v = v.Elem(); v.IsValid() && v.Kind() != reflect.Pointer && v.Kind() != reflect.Map {
			n = AllocSize(int(v.Type().Size()))
		}
		n += s.reachable(v)
	case reflect.Struct:
		for i := range v.NumField() {
			n += s.reachable(v.Field(i))
		}
	case reflect.Array:
		n = s.elements(v)
	case reflect.Slice:
		if s.first(v) {
			n = AllocSize(v.Cap()*int(v.Type().Elem().Size())) + s.elements(v)
		}
	case reflect.Map:
		if s.first(v) {
			n = mapSize(v.Len(), int(v.Type().Key().Size()+v.Type().Elem().Size())) + s.members(v)
		}
	}
	s.depth--
	return n
}

func (s *sizer) members(v reflect.Value) int {
	n := 0
	// The maps that are likely to be long are spared reflection's two allocations for each member.
	if v.CanInterface() {
		switch members := v.Interface().(type) {
		case map[string]string:
			for key, value := range members {
				n += AllocSize(len(key)) + AllocSize(len(value))
			}
			return n
		case map[string][]byte:
			for key, value := range members {
				n += AllocSize(len(key)) + AllocSize(cap(value))
			}
			return n
		}
	}
	for it := v.MapRange(); it.Next(); {
		n += s.reachable(it.Key()) + s.reachable(it.Value())
	}
	return n
}

func (s *sizer) elements(v reflect.Value) int {
	n := 0
	if !isScalar(v.Type().Elem()) {
		for i := range v.Len() {
			n += s.reachable(v.Index(i))
		}
	}
	return n
}
