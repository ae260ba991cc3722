package cacher

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crowsnest/crowsnest/internal/quota"
)

// fallbacks limits the scans that read the store in the place of a cache, over all resources.
type fallbacks struct {
	// places has a token for each scan under way. One resource may hold them all, as when its
	// webhook hangs, so there is a spare for a resource that has no scan.
	places, spare chan struct{}
}

func newFallbacks(limit int) fallbacks {
	return fallbacks{places: make(chan struct{}, limit), spare: make(chan struct{}, min(limit, 1))}
}

// take returns the function that gives the place back, or a 429 if there is none within patience.
// own counts the resource's scans. Administrators and the loopback client need no place.
func (f fallbacks) take(ctx context.Context, resource schema.GroupResource, own *atomic.Int64, patience time.Duration) (release func(), err error) {
	if quota.Privileged(ctx) {
		return func() {}, nil
	}
	first := own.Add(1) == 1
	defer func() {
		if err != nil {
			own.Add(-1)
		}
	}()
	releaseOf := func(place chan struct{}) func() {
		return func() {
			<-place
			own.Add(-1)
		}
	}
	switch {
	case tryPut(f.places):
		return releaseOf(f.places), nil
	case first && tryPut(f.spare):
		return releaseOf(f.spare), nil
	case patience > 0 && cap(f.places) > 0:
		select {
		case f.places <- struct{}{}:
			return releaseOf(f.places), nil
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(patience):
		}
	}
	return nil, apierrors.NewTooManyRequests(fmt.Sprintf("the cache of %s is behind the store, which is serving its limit of %d scans in its place",
		resource, cap(f.places)), 1)
}

func tryPut(place chan<- struct{}) bool {
	select {
	case place <- struct{}{}:
		return true
	default:
		return false
	}
}
