package etcd3

import (
	"maps"
	"slices"
	"sync"
)

// watchSet owns the goroutines of a store's watches for as long as they use etcd. After that each
// is its client's, and lasts until the client has taken the last event or left.
type watchSet struct {
	reading sync.WaitGroup

	mu       sync.Mutex // guards the fields below
	watchers map[*watcher]struct{}
	closed   bool
}

func (s *watchSet) start(w *watcher, run func() error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		w.finish(nil)
		return
	}
	if s.watchers == nil {
		s.watchers = map[*watcher]struct{}{}
	}
	s.watchers[w] = struct{}{}
	s.reading.Add(1)
	go func() {
		err := run()
		s.mu.Lock()
		delete(s.watchers, w)
		s.mu.Unlock()
		s.reading.Done()
		w.finish(err)
	}()
}

func (s *watchSet) all() []*watcher {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.watchers))
}

func (s *watchSet) close() {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	for _, w := range s.all() {
		w.interrupt()
	}
	s.reading.Wait()
}
