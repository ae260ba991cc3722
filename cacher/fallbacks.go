package cacher

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/crowsnest/crowsnest/internal/quota"
)

// fallbacks limits the scans that read the store in the place of a cache, over all caches.
// One may hold all places, as when its webhook hangs, so there is a spare above the limit for a cache that holds none.
// Each version of a custom resource counts by itself, since the stored one may need no webhook.
// A place that comes free goes to the longest waiter who may have it, which a semaphore could not tell.
type fallbacks struct {
	limit int

	mu      sync.Mutex // guards the fields below
	running map[*cached]int
	taken   int // the sum of running
	waiting []*fallback
}

// fallback is one scan's claim to a place.
type fallback struct {
	of       *cached
	admitted chan struct{} // closed once it has one
}

func newFallbacks(limit int) *fallbacks {
	return &fallbacks{limit: limit, running: map[*cached]int{}}
}

// take returns the function that gives the place back, if there is one within patience and before ctx ends.
// Administrators and the loopback client need no place.
func (f *fallbacks) take(ctx context.Context, of *cached, patience time.Duration) (release func(), ok bool) {
	if quota.Privileged(ctx) {
		return func() {}, true
	}
	if f.limit == 0 {
		return nil, false
	}
	scan := &fallback{of: of, admitted: make(chan struct{})}
	release = func() { f.leave(scan) }
	if f.enter(scan) {
		return release, true
	}
	select {
	case <-scan.admitted:
		return release, true
	case <-time.After(patience):
	case <-ctx.Done():
	}
	release()
	return nil, false
}

// enter admits the scan, or else queues it.
func (f *fallbacks) enter(scan *fallback) (admitted bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if admitted = f.hasRoom(scan); admitted {
		f.admit(scan)
	} else {
		f.waiting = append(f.waiting, scan)
	}
	return admitted
}

// leave takes the scan from the queue, or passes its place on.
func (f *fallbacks) leave(scan *fallback) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if i := slices.Index(f.waiting, scan); i >= 0 {
		f.waiting = slices.Delete(f.waiting, i, i+1)
		return
	}
	f.taken--
	if f.running[scan.of]--; f.running[scan.of] == 0 {
		delete(f.running, scan.of)
	}
	// Admitting one can leave the spare for another.
	for i := slices.IndexFunc(f.waiting, f.hasRoom); i >= 0; i = slices.IndexFunc(f.waiting, f.hasRoom) {
		f.admit(f.waiting[i])
		f.waiting = slices.Delete(f.waiting, i, i+1)
	}
}

// hasRoom needs mu.
func (f *fallbacks) hasRoom(scan *fallback) bool {
	return f.taken < f.limit || f.taken == f.limit && f.running[scan.of] == 0
}

// admit needs mu.
func (f *fallbacks) admit(scan *fallback) {
	f.taken++
	f.running[scan.of]++
	close(scan.admitted)
}
