package watchcache

import (
	"errors"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/compact"
)

const (
	// Survivors are repacked once their bases take minSparseBytes and one part in sparseShare of
	// the packed objects, which pays for a look at every entry.
	minSparseBytes = 32 << 10
	sparseShare    = 8
	repackInterval = 5 * time.Second
)

// mispacked holds a resourceType for each cache that has had a packing mismatch, so that the
// caches which follow it do not pack either.
var mispacked sync.Map

type resourceType struct {
	resource schema.GroupResource
	object   reflect.Type
}

func (c *Cache) startPacking() {
	id := resourceType{c.config.Resource, c.objectType}
	if _, ok := mispacked.Load(id); ok {
		c.config.Unpacked = true
	}
	c.footprint.packer = compact.NewPacker(func(err error) {
		mispacked.Store(id, true)
		c.origin.metrics.PackingMismatch()
		klog.Background().Error(err, "Packing failed a check; new objects of this resource stay unpacked. Please report this, and restart with --crowsnest-packing=false", "resource", id.resource)
	})
}

// pack packs the object of e. other is nil, or another entry with its key.
func (c *Cache) pack(e *Entry, obj runtime.Object, other *Entry) *compact.Packed {
	if c.config.Unpacked {
		return compact.Keep(obj)
	}
	if c.config.Confidential {
		return c.footprint.packer.PackAlone(e.identity(), obj)
	}
	var version *compact.Packed
	if other != nil && other.identity() == e.identity() {
		version = other.packed.Load()
	}
	return c.footprint.packer.Pack(e.identity(), obj, version)
}

// repacker frees the bases that few survivors use. One pass runs at a time, on a goroutine of its
// own. It reads a snapshot, and takes the writer's lock only to swap the few objects of one base.
type repacker struct {
	running atomic.Bool

	// These describe the last pass, and belong to upkeep.
	startedAt time.Time
	sparse    int
	floor     int64
}

// considerRepacking starts a pass if one is due, and reports whether upkeep has to come back.
func (c *Cache) considerRepacking(now time.Time) bool {
	r := &c.repacker
	if r.running.Load() {
		return true
	}
	c.footprint.packer.DropUnused()
	size, sparse := c.footprint.packer.Size()
	floor := c.history.extent().floor
	if sparse < max(minSparseBytes, size/sparseShare) || sparse == r.sparse && floor == r.floor {
		return false
	}
	if now.Sub(r.startedAt) >= repackInterval {
		r.startedAt, r.sparse, r.floor = now, sparse, floor
		r.running.Store(true)
		c.wg.Go(func() {
			defer r.running.Store(false)
			c.repack(floor)
		})
	}
	return true
}

// repack leaves alone the bases that events after the floor still need.
func (c *Cache) repack(floor int64) {
	held := func(yield func(*Entry, *compact.Packed) bool) {
		for e := range c.Snapshot().Covered(c.everything) {
			if e.unreadable == nil && !yield(e, e.packed.Load()) {
				return
			}
		}
	}
	for _, group := range compact.Survivors(held, (*Entry).identity) {
		select {
		case <-c.stop:
			return
		default:
		}
		if !compact.Repack(c.footprint.packer, group, floor) || !c.swap(group, floor) {
			continue
		}
		for _, s := range group {
			// A decoded object points into the old base.
			if f, _ := s.Owner.find(decodedForm); f != nil {
				c.origin.drop(&f.lease)
				f.Evict()
			}
		}
	}
}

func (c *Cache) swap(group []compact.Survivor[*Entry], floor int64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range group {
		if c.Snapshot().Get(s.Owner.key) != s.Owner {
			return false
		}
	}
	if !compact.Replace(c.footprint.packer, group, floor) {
		return false
	}
	for _, s := range group {
		s.Owner.packed.Store(s.Repacked)
	}
	return true
}

// WhyUnpacked returns why new objects are held as they were decoded, or nil.
func (c *Cache) WhyUnpacked() error {
	if _, ok := mispacked.Load(resourceType{c.config.Resource, c.objectType}); ok {
		return errors.New("packing failed a check")
	}
	if c.config.Unpacked {
		return errors.New("packing is turned off")
	}
	return nil
}
