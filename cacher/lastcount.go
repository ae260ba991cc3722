package cacher

import (
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
)

// lastCount is how many objects an uncached resource had when the server last asked, which it does about
// once a minute for its own metrics. The status view only reads it, so no viewer waits for etcd or loads it.
type lastCount struct{ latest atomic.Pointer[objectCount] }

type objectCount struct {
	objects int64
	at      time.Time
}

// countOf returns the count that the uncached stores of one name share, as they share their objects.
func (c *Cacher) countOf(name schema.GroupResource) *lastCount {
	for _, r := range c.all() {
		if u, ok := r.Storage.(*uncached); ok && r.name == name {
			return u.count
		}
	}
	return &lastCount{}
}

func (c *lastCount) set(objects int64) { c.latest.Store(&objectCount{objects, time.Now()}) }

// forgetIfZero is for when an object has been created. Any other count is still about right.
func (c *lastCount) forgetIfZero() {
	if latest := c.latest.Load(); latest != nil && latest.objects == 0 {
		c.latest.CompareAndSwap(latest, nil)
	}
}

// get returns nil if there is no count.
func (c *lastCount) get() (objects *int64, at time.Time) {
	if latest := c.latest.Load(); latest != nil {
		return new(latest.objects), latest.at
	}
	return nil, time.Time{}
}
