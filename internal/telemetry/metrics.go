package telemetry

import (
	"slices"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/runtime/schema"
	stock "k8s.io/apiserver/pkg/storage/cacher/metrics"
	"k8s.io/component-base/metrics"
	"k8s.io/component-base/metrics/legacyregistry"

	"github.com/crowsnest/crowsnest/internal/memory"
)

const namespace = "crowsnest"

var (
	lookups           = counter("form_lookups_total", "Uses of a decoded object or wire frame, by whether it was there already.", "kind", "result")
	rebuilds          = counter("rebuilds_total", "Caches thrown away and filled again, by cause.", "cause")
	backfills         = counter("backfills_total", "Reads of etcd's history for watches from before the fill, by result.", "result")
	refusals          = counter("refusals_total", "Requests answered with 429, by reason.", "reason")
	fallbackScans     = counter("fallback_scans_total", "Scans sent to etcd because the cache lagged.")
	listWaits         = counter("list_waits_total", "Lists that could not be cut into batches, and waited for memory.")
	sharedReads       = counter("shared_reads_total", "HTTP lists and watches with initial events from the cache, by outcome: shared, or why not.", "outcome")
	sharedObjects     = counter("shared_objects_total", "Objects that were sent from shared bytes, encoded to make them, or checked against them.", "action")
	sharedMismatches  = counter("shared_mismatches_total", "Stores that stopped sharing bytes because they differed from the encoder's.")
	packingMismatches = counter("packing_mismatches_total", "Caches that stopped packing because an object unpacked to something else.")

	counters = []*metrics.CounterVec{lookups, rebuilds, backfills, refusals, fallbackScans, listWaits, sharedReads, sharedObjects, sharedMismatches, packingMismatches}
)

func counter(name, help string, labels ...string) *metrics.CounterVec {
	return metrics.NewCounterVec(&metrics.CounterOpts{Namespace: namespace, Name: name, Help: help, StabilityLevel: metrics.ALPHA},
		append([]string{"group", "resource"}, labels...))
}

// register adds our series, and the stock cacher's that we keep up, to the server's registry.
var register = sync.OnceFunc(func() {
	stock.Register()
	registerBuildInfo()
	legacyregistry.CustomMustRegister(&collector{})
	for _, c := range counters {
		legacyregistry.MustRegister(c)
	}
})

// RebuildCause is a value of the label "cause".
type RebuildCause string

// The causes of a rebuild.
const (
	Restored   RebuildCause = "restored"
	Compacted  RebuildCause = "compacted"
	OutOfOrder RebuildCause = "out_of_order"
	Diverged   RebuildCause = "diverged"
	OtherCause RebuildCause = "other"
)

// open has the stores whose series exist. A custom resource has one store per version, and two while
// it is being changed.
var open struct {
	sync.Mutex
	resources []*Resource
}

// Resource is one store's part in the series of its resource.
type Resource struct {
	schema.GroupResource
	budget *memory.Budget
	gauges func() Gauges // guarded by open; nil without a cache

	// These are nil without a cache.
	DecodedHits, DecodedMisses, FrameHits, FrameMisses, FallbackScans metrics.CounterMetric
	// These are the stock cacher's series.
	Received, Dispatched, InitialEvents, Terminated metrics.CounterMetric
	Resync                                          stock.ResyncMetrics
}

// Acquire returns the series of a store on a budget. They last until Release.
func Acquire(gr schema.GroupResource, budget *memory.Budget) *Resource {
	register()
	r := &Resource{GroupResource: gr, budget: budget}
	open.Lock()
	defer open.Unlock()
	open.resources = append(open.resources, r)
	return r
}

// Cached adds the series of a cache, before the store is in use. gauges is called for each scrape.
func (r *Resource) Cached(gauges func() Gauges) *Resource {
	group, name := r.Group, r.Resource
	// Rebuilds and mismatches are rare, and increase() misses the first one of a series that starts at 1.
	for _, cause := range []RebuildCause{Restored, Compacted, OutOfOrder, Diverged, OtherCause} {
		rebuilds.WithLabelValues(group, name, string(cause))
	}
	sharedMismatches.WithLabelValues(group, name)
	packingMismatches.WithLabelValues(group, name)
	r.DecodedHits, r.DecodedMisses = lookups.WithLabelValues(group, name, "decoded", "hit"), lookups.WithLabelValues(group, name, "decoded", "miss")
	r.FrameHits, r.FrameMisses = lookups.WithLabelValues(group, name, "frame", "hit"), lookups.WithLabelValues(group, name, "frame", "miss")
	r.FallbackScans = fallbackScans.WithLabelValues(group, name)
	r.Received, r.Dispatched = stock.EventsReceivedCounter.WithLabelValues(group, name), stock.EventsCounter.WithLabelValues(group, name)
	r.InitialEvents, r.Terminated = stock.InitCounter.WithLabelValues(group, name), stock.TerminatedWatchersCounter.WithLabelValues(group, name)
	r.Resync = stock.NewResyncMetrics(r.GroupResource)
	open.Lock()
	defer open.Unlock()
	r.gauges = gauges
	return r
}

// Release removes our series for the resource, if this was its last store.
func (r *Resource) Release() {
	open.Lock()
	defer open.Unlock()
	open.resources = slices.DeleteFunc(open.resources, func(other *Resource) bool { return other == r })
	if slices.ContainsFunc(open.resources, func(other *Resource) bool { return other.GroupResource == r.GroupResource }) {
		return
	}
	for _, c := range counters {
		if c.IsCreated() {
			c.DeletePartialMatch(prometheus.Labels{"group": r.Group, "resource": r.Resource})
		}
	}
}

// CacheState sets the stock cacher's gauges.
func (r *Resource) CacheState(revision int64, maxEvents int) {
	stock.RecordResourceVersion(r.GroupResource, uint64(revision))
	stock.WatchCacheCapacity.WithLabelValues(r.Group, r.Resource).Set(float64(maxEvents))
}

// Rebuilt counts a cache that was thrown away.
func (r *Resource) Rebuilt(cause RebuildCause) {
	rebuilds.WithLabelValues(r.Group, r.Resource, string(cause)).Inc()
}

// Backfilled counts a read of etcd's history.
func (r *Resource) Backfilled(result string) {
	// The series that is alerted on starts at zero, so that its first rise shows.
	backfills.WithLabelValues(r.Group, r.Resource, "failed").Add(0)
	backfills.WithLabelValues(r.Group, r.Resource, result).Inc()
}

// Refused counts a 429.
func (r *Resource) Refused(reason string) {
	refusals.WithLabelValues(r.Group, r.Resource, reason).Inc()
}

// ListWaits counts a list that waits for memory.
func (r *Resource) ListWaits() { listWaits.WithLabelValues(r.Group, r.Resource).Inc() }

// SharedRead counts a request that shared bytes served, or could not serve.
func (r *Resource) SharedRead(outcome string) {
	sharedReads.WithLabelValues(r.Group, r.Resource, outcome).Inc()
}

// SharedObjects counts what was done with the shared bytes of n objects.
func (r *Resource) SharedObjects(action string, n int) {
	sharedObjects.WithLabelValues(r.Group, r.Resource, action).Add(float64(n))
}

// SharedMismatch counts a store that stopped sharing bytes.
func (r *Resource) SharedMismatch() {
	sharedMismatches.WithLabelValues(r.Group, r.Resource).Inc()
}

// PackingMismatch counts a cache that stopped packing.
func (r *Resource) PackingMismatch() {
	packingMismatches.WithLabelValues(r.Group, r.Resource).Inc()
}
