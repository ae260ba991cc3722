package informer

import (
	"fmt"
	"maps"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"
)

// indexValue is one value that the index function of that name gives.
type indexValue struct{ name, value string }

func valuesOf(indexers cache.Indexers, key string, obj any) (all []indexValue, _ error) {
	for name, indexer := range indexers {
		values, err := indexer(obj)
		if err != nil {
			return nil, fmt.Errorf("the index %q failed on %s: %w", name, key, err)
		}
		for _, value := range values {
			all = append(all, indexValue{name, value})
		}
	}
	return all, nil
}

// bucket has the keys of the objects with one value.
type bucket struct {
	indexValue
	keys sets.Set[string]
}

// indexes remembers where each key is, so that taking it out needs no old object.
type indexes struct {
	byName map[string]map[string]*bucket
	byKey  map[string][]*bucket
}

func newIndexes() indexes {
	return indexes{byName: map[string]map[string]*bucket{}, byKey: map[string][]*bucket{}}
}

func (x indexes) keys(name, value string) sets.Set[string] {
	if b := x.byName[name][value]; b != nil {
		return b.keys
	}
	return nil
}

func (x indexes) add(key string, values ...indexValue) {
	for _, v := range values {
		if x.byName[v.name] == nil {
			x.byName[v.name] = map[string]*bucket{}
		}
		b := x.byName[v.name][v.value]
		if b == nil {
			// The value may point into a packed object, which would then stay for as long as it does.
			b = &bucket{indexValue{v.name, strings.Clone(v.value)}, sets.Set[string]{}}
			x.byName[b.name][b.value] = b
		}
		if !b.keys.Has(key) {
			b.keys.Insert(key)
			x.byKey[key] = append(x.byKey[key], b)
		}
	}
}

func (x indexes) remove(key string) {
	for _, b := range x.byKey[key] {
		if b.keys.Delete(key).Len() == 0 {
			delete(x.byName[b.name], b.value)
		}
	}
	delete(x.byKey, key)
}

// adopt takes over indexes with other names.
func (x indexes) adopt(other indexes) {
	maps.Copy(x.byName, other.byName)
	for key, buckets := range other.byKey {
		x.byKey[key] = append(x.byKey[key], buckets...)
	}
}
