package cacher

import (
	"context"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/util/workqueue"
)

const (
	// countInterval is the least time between two counts of a resource for the status view, however many people watch it.
	countInterval = 5 * time.Second
	// countTimeout is how long the view waits for all counts. It must answer when the store does not.
	countTimeout = time.Second
	countWorkers = 4
)

// lastCount is how many objects an uncached resource had when it was last counted, for the status view
// or for the server's own metrics.
type lastCount struct {
	// zeroIsUnknown is set over a backend, whose Stats may return 0 if it cannot count.
	zeroIsUnknown bool

	mu      sync.Mutex // guards the fields below
	objects int64
	at      time.Time
	askedAt time.Time
}

// countOf returns the count that the uncached stores of one name share, as they share their objects.
func (c *Cacher) countOf(name schema.GroupResource) *lastCount {
	for _, r := range c.all() {
		if u, ok := r.Storage.(*uncached); ok && r.name == name {
			return u.count
		}
	}
	return &lastCount{zeroIsUnknown: c.settings.Backend != nil}
}

// countUncached brings the counts up to date. One that fails stays as it was, and shows its age.
func (c *Cacher) countUncached(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, countTimeout)
	defer cancel()
	resources := c.all()
	workqueue.ParallelizeUntil(ctx, countWorkers, len(resources), func(i int) {
		if u, ok := resources[i].Storage.(*uncached); ok && u.count.claim(time.Now()) {
			if objects, err := u.countObjects(ctx); err == nil {
				u.count.set(objects)
			}
		}
	})
}

// claim reports whether the caller is to make the next count.
func (c *lastCount) claim(now time.Time) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if now.Sub(c.askedAt) < countInterval {
		return false
	}
	c.askedAt = now
	return true
}

func (c *lastCount) set(objects int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.objects, c.at = objects, time.Now()
}

// get returns nil if there is no count.
func (c *lastCount) get() (objects *int64, at time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.at.IsZero() || c.objects == 0 && c.zeroIsUnknown {
		return nil, time.Time{}
	}
	return new(c.objects), c.at
}
