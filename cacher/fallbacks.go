package cacher

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crowsnest/crowsnest/internal/quota"
)

// fallbacks limits the scans that read the store in the place of a cache, over all resources.
// One resource may hold all places, as when its webhook hangs, so there is a spare for a resource that holds none.
// A place that comes free goes to the longest waiter who may have it, which a semaphore could not tell.
type fallbacks struct {
	limit int

	mu      sync.Mutex // guards the fields below
	running map[schema.GroupResource]int
	taken   int       // of the limit's places
	spare   *fallback // its holder, or nil
	waiting []*fallback
}

// fallback is one scan's claim to a place.
type fallback struct {
	resource schema.GroupResource
	admitted chan struct{} // closed once it has one
}

func newFallbacks(limit int) *fallbacks {
	return &fallbacks{limit: limit, running: map[schema.GroupResource]int{}}
}

// take returns the function that gives the place back, or a 429 if there is none within patience.
// Administrators and the loopback client need no place.
func (f *fallbacks) take(ctx context.Context, resource schema.GroupResource, patience time.Duration) (release func(), err error) {
	if quota.Privileged(ctx) {
		return func() {}, nil
	}
	if f.limit > 0 {
		scan := &fallback{resource: resource, admitted: make(chan struct{})}
		release = func() { f.leave(scan) }
		if f.enter(scan) {
			return release, nil
		}
		select {
		case <-scan.admitted:
			return release, nil
		case <-time.After(patience):
		case <-ctx.Done():
		}
		release()
	}
	message := fmt.Sprintf("the cache of %s is behind the store, which is serving its limit of %d scans in its place", resource, f.limit)
	return nil, cmp.Or[error](ctx.Err(), apierrors.NewTooManyRequests(message, 1))
}

// enter admits the scan, or else queues it.
func (f *fallbacks) enter(scan *fallback) (admitted bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if admitted = f.admit(scan); !admitted {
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
	if f.spare == scan {
		f.spare = nil
	} else {
		f.taken--
	}
	if f.running[scan.resource]--; f.running[scan.resource] == 0 {
		delete(f.running, scan.resource)
	}
	f.waiting = slices.DeleteFunc(f.waiting, f.admit)
}

// admit gives the scan a place if there is one for it. It needs mu.
func (f *fallbacks) admit(scan *fallback) bool {
	switch {
	case f.taken < f.limit:
		f.taken++
	case f.spare == nil && f.running[scan.resource] == 0:
		f.spare = scan
	default:
		return false
	}
	f.running[scan.resource]++
	close(scan.admitted)
	return true
}
