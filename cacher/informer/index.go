package informer

import (
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"
)

// index has the keys of the objects for which an index function gives each value.
type index map[string]sets.Set[string]

// indexValues has the values of one object, by the name of the index.
type indexValues map[string][]string

func valuesOf(indexers cache.Indexers, key string, obj any) (indexValues, error) {
	all := make(indexValues, len(indexers))
	for name, indexer := range indexers {
		values, err := indexer(obj)
		if err != nil {
			return nil, fmt.Errorf("the index %q failed on %s: %w", name, key, err)
		}
		all[name] = values
	}
	return all, nil
}

// indexes has them by name.
type indexes map[string]index

func (x indexes) add(key string, all indexValues) {
	for name, values := range all {
		if x[name] == nil {
			x[name] = index{}
		}
		for _, value := range values {
			if x[name][value] == nil {
				// The value may point into a packed object, which would then stay for as long as it does.
				x[name][strings.Clone(value)] = sets.Set[string]{}
			}
			x[name][value].Insert(key)
		}
	}
}

func (x indexes) remove(key string, all indexValues) {
	for name, values := range all {
		for _, value := range values {
			if x[name][value].Delete(key).Len() == 0 {
				delete(x[name], value)
			}
		}
	}
}
