package informer

import (
	"fmt"
	"maps"
	"slices"
	"sync"

	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"
)

// store is a cache.Indexer of items. client-go's own would unpack them, for its index functions, under the lock
// that readers need. Here a reader never waits for more than a few map operations, or a copy of references.
type store struct {
	unpacker *unpacker
	// version is an empty store of client-go's, which keeps the resource version and publishes it as a metric.
	version cache.ThreadSafeStore

	// writing is held for the whole of each change, and lets its holder read the fields below.
	writing sync.Mutex

	mu       sync.RWMutex // guards the fields below
	items    map[string]item
	indexers cache.Indexers // never changes, but is replaced
	indexes  indexes
}

var _ cache.Indexer = (*store)(nil)

// valuesOf also shows that the item can be unpacked.
func (s *store) valuesOf(indexers cache.Indexers, key string, it item) ([]indexValue, error) {
	if !it.exists() {
		return nil, nil
	}
	obj, err := s.unpacker.unpack(it, 0)
	if err != nil {
		return nil, err
	}
	return valuesOf(indexers, key, obj)
}

func (s *store) buildIndexes(indexers cache.Indexers, items map[string]item) (indexes, error) {
	built := newIndexes()
	for key, it := range items {
		values, err := s.valuesOf(indexers, key, it)
		if err != nil {
			return built, err
		}
		built.add(key, values...)
	}
	return built, nil
}

// set removes the key if there is no item, and returns what it had. It needs writing, as does replace.
func (s *store) set(key string, it item, resourceVersion string) (old item, err error) {
	old = s.items[key]
	added, err := s.valuesOf(s.indexers, key, it)
	if err != nil {
		return old, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.indexes.remove(key)
	s.indexes.add(key, added...)
	if s.items[key] = it; !it.exists() {
		delete(s.items, key)
	}
	if resourceVersion != "" {
		s.Bookmark(resourceVersion)
	}
	return old, nil
}

func (s *store) replace(items map[string]item, resourceVersion string) (old map[string]item, err error) {
	built, err := s.buildIndexes(s.indexers, items)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	old, s.items, s.indexes = s.items, items, built
	s.Bookmark(resourceVersion)
	return old, nil
}

func (s *store) AddIndexers(indexers cache.Indexers) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	if taken := sets.KeySet(s.indexers).Intersection(sets.KeySet(indexers)); taken.Len() > 0 {
		return fmt.Errorf("indexer conflict: %v", sets.List(taken))
	}
	built, err := s.buildIndexes(indexers, s.items)
	if err != nil {
		return err
	}
	all := cache.Indexers{}
	maps.Copy(all, s.indexers)
	maps.Copy(all, indexers)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.indexers = all
	s.indexes.adopt(built)
	return nil
}

func (s *store) GetIndexers() cache.Indexers {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return maps.Clone(s.indexers)
}

func (s *store) Get(obj any) (any, bool, error) {
	key, err := keyOf(obj)
	if err != nil {
		return nil, false, err
	}
	return s.GetByKey(key)
}

func (s *store) GetByKey(key string) (any, bool, error) {
	s.mu.RLock()
	it, exists := s.items[key]
	s.mu.RUnlock()
	if !exists {
		return nil, false, nil
	}
	obj, err := s.unpacker.unpack(it, 0)
	return obj, err == nil, err
}

func (s *store) List() []any {
	s.mu.RLock()
	items := slices.AppendSeq(make([]item, 0, len(s.items)), maps.Values(s.items))
	s.mu.RUnlock()
	objects, err := s.unpackAll(items)
	if err != nil {
		utilruntime.HandleError(fmt.Errorf("an informer's list lacks an object: %w", err))
	}
	return objects
}

// unpackAll leaves out what fails, and returns the last error.
func (s *store) unpackAll(items []item) (objects []any, failure error) {
	objects = make([]any, 0, len(items))
	for _, it := range items {
		if obj, err := s.unpacker.unpack(it, 0); err != nil {
			failure = err
		} else {
			objects = append(objects, obj)
		}
	}
	return objects, failure
}

func (s *store) ListKeys() []string {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.AppendSeq(make([]string, 0, len(s.items)), maps.Keys(s.items))
}

func (s *store) indexer(name string) (cache.IndexFunc, error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if s.indexers[name] == nil {
		return nil, fmt.Errorf("there is no index with the name %s", name)
	}
	return s.indexers[name], nil
}

func (s *store) Index(name string, obj any) ([]any, error) {
	indexer, err := s.indexer(name)
	if err != nil {
		return nil, err
	}
	values, err := indexer(obj)
	if err != nil {
		return nil, err
	}
	return s.unpackAll(s.matching(name, values...))
}

func (s *store) ByIndex(name, value string) ([]any, error) {
	if _, err := s.indexer(name); err != nil {
		return nil, err
	}
	return s.unpackAll(s.matching(name, value))
}

// matching returns each item once.
func (s *store) matching(name string, values ...string) (items []item) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	seen := sets.Set[string]{}
	for i, value := range values {
		for key := range s.indexes.keys(name, value) {
			if !seen.Has(key) {
				items = append(items, s.items[key])
			}
			if i < len(values)-1 {
				seen.Insert(key)
			}
		}
	}
	return items
}

func (s *store) IndexKeys(name, value string) ([]string, error) {
	if _, err := s.indexer(name); err != nil {
		return nil, err
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	return sets.List(s.indexes.keys(name, value)), nil
}

func (s *store) ListIndexFuncValues(name string) []string {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.AppendSeq([]string{}, maps.Keys(s.indexes.byName[name]))
}

func (s *store) LastStoreSyncResourceVersion() string {
	return s.version.LastStoreSyncResourceVersion()
}
func (s *store) Bookmark(resourceVersion string) { s.version.Bookmark(resourceVersion) }
