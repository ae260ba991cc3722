package telemetry

import (
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/runtime/schema"
	stock "k8s.io/apiserver/pkg/storage/cacher/metrics"
	"k8s.io/component-base/metrics"
	"k8s.io/component-base/metrics/legacyregistry"
)

const namespace = "crowsnest"

var (
	memoryBytes       = gauge("memory_bytes", "Bytes held, by kind: entries, history, decoded, frames, shared, indexes, snapshots or incoming.", "kind")
	watchers          = gauge("watchers", "Open watchers, by state: starting, live or lagging.", "state")
	unreadable        = gauge("unreadable_objects", "Stored values that cannot be decrypted or decoded.")
	ready             = gauge("ready", "Caches of the resource that are filled and serving.")
	behind            = gauge("behind", "Caches of the resource that cannot show that they are current.")
	reduced           = gauge("reduced", "Caches of the resource that work in a reduced mode, by mode.", "mode")
	formLookups       = counter("form_lookups_total", "Uses of a decoded object or wire frame, by whether it was there already.", "kind", "result")
	rebuilds          = counter("rebuilds_total", "Caches thrown away and filled again, by cause.", "cause")
	backfills         = counter("backfills_total", "Reads of etcd's history for watches from before the fill, by result.", "result")
	refusals          = counter("refusals_total", "Requests answered with 429, by reason.", "reason")
	etcdFallback      = counter("fallback_scans_total", "Scans sent to etcd because the cache lagged.")
	sharedReads       = counter("shared_reads_total", "HTTP lists and watches with initial events from the cache, by outcome: shared, or why not.", "outcome")
	sharedObjects     = counter("shared_objects_total", "Objects that were sent from shared bytes, encoded to make them, or checked against them.", "action")
	sharedMismatches  = counter("shared_mismatches_total", "Stores that stopped sharing bytes because they differed from the encoder's.")
	packingMismatches = counter("packing_mismatches_total", "Caches that stopped packing because an object unpacked to something else.")

	// BudgetBytes is the sum of the memory budgets in use.
	BudgetBytes = metrics.NewGauge(&metrics.GaugeOpts{
		Namespace: namespace, Name: "memory_budget_bytes", StabilityLevel: metrics.ALPHA,
		Help: "The limit on all kinds of memory_bytes but entries, together.",
	})

	gauges   = []*metrics.GaugeVec{memoryBytes, watchers, unreadable, ready, behind, reduced}
	counters = []*metrics.CounterVec{formLookups, rebuilds, backfills, refusals, etcdFallback, sharedReads, sharedObjects, sharedMismatches, packingMismatches}
)

func gauge(name, help string, labels ...string) *metrics.GaugeVec {
	return metrics.NewGaugeVec(&metrics.GaugeOpts{Namespace: namespace, Name: name, Help: help, StabilityLevel: metrics.ALPHA},
		append([]string{"group", "resource"}, labels...))
}

func counter(name, help string, labels ...string) *metrics.CounterVec {
	return metrics.NewCounterVec(&metrics.CounterOpts{Namespace: namespace, Name: name, Help: help, StabilityLevel: metrics.ALPHA},
		append([]string{"group", "resource"}, labels...))
}

// Register adds our series, and the stock cacher's that we keep up, to the server's registry.
var Register = sync.OnceFunc(func() {
	stock.Register()
	registerBuildInfo()
	legacyregistry.MustRegister(BudgetBytes)
	for _, g := range gauges {
		legacyregistry.MustRegister(g)
	}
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

// users counts the holders of each resource's series. A custom resource has one store per
// version, and two while it is being changed.
var users = struct {
	sync.Mutex
	count map[schema.GroupResource]int
}{count: map[schema.GroupResource]int{}}

// Resource is one resource's series. Gauges are shared between its stores, so add to them, and
// take the same away before Release.
type Resource struct {
	schema.GroupResource

	EntryBytes, HistoryBytes, DecodedBytes, FrameBytes    metrics.GaugeMetric
	SharedBytes, IndexBytes, SnapshotBytes, IncomingBytes metrics.GaugeMetric
	Starting, Live, Lagging, Unreadable, Ready, Behind    metrics.GaugeMetric
	DecodedHits, DecodedMisses, FrameHits, FrameMisses    metrics.CounterMetric
	FallbackScans                                         metrics.CounterMetric

	// These are the stock cacher's series.
	Received, Dispatched, InitialEvents, Terminated metrics.CounterMetric
	Resync                                          stock.ResyncMetrics
}

// AcquireUncached is for a resource without a cache, which has only what the methods count. The fields are nil.
func AcquireUncached(gr schema.GroupResource) *Resource {
	hold(gr)
	return &Resource{GroupResource: gr}
}

// hold keeps the resource's series from being removed until Release.
func hold(gr schema.GroupResource) {
	Register()
	users.Lock()
	defer users.Unlock()
	users.count[gr]++
}

// Acquire returns a resource's series.
func Acquire(gr schema.GroupResource) *Resource {
	hold(gr)
	g, r := gr.Group, gr.Resource
	// Rebuilds and mismatches are rare, and increase() misses the first one of a series that starts at 1.
	for _, cause := range []RebuildCause{Restored, Compacted, OutOfOrder, Diverged, OtherCause} {
		rebuilds.WithLabelValues(g, r, string(cause))
	}
	sharedMismatches.WithLabelValues(g, r)
	packingMismatches.WithLabelValues(g, r)
	return &Resource{
		GroupResource: gr,
		EntryBytes:    memoryBytes.WithLabelValues(g, r, "entries"),
		HistoryBytes:  memoryBytes.WithLabelValues(g, r, "history"),
		DecodedBytes:  memoryBytes.WithLabelValues(g, r, "decoded"),
		FrameBytes:    memoryBytes.WithLabelValues(g, r, "frames"),
		SharedBytes:   memoryBytes.WithLabelValues(g, r, "shared"),
		IndexBytes:    memoryBytes.WithLabelValues(g, r, "indexes"),
		SnapshotBytes: memoryBytes.WithLabelValues(g, r, "snapshots"),
		IncomingBytes: memoryBytes.WithLabelValues(g, r, "incoming"),
		Starting:      watchers.WithLabelValues(g, r, "starting"),
		Live:          watchers.WithLabelValues(g, r, "live"),
		Lagging:       watchers.WithLabelValues(g, r, "lagging"),
		Unreadable:    unreadable.WithLabelValues(g, r),
		Ready:         ready.WithLabelValues(g, r),
		Behind:        behind.WithLabelValues(g, r),
		DecodedHits:   formLookups.WithLabelValues(g, r, "decoded", "hit"),
		DecodedMisses: formLookups.WithLabelValues(g, r, "decoded", "miss"),
		FrameHits:     formLookups.WithLabelValues(g, r, "frame", "hit"),
		FrameMisses:   formLookups.WithLabelValues(g, r, "frame", "miss"),
		FallbackScans: etcdFallback.WithLabelValues(g, r),
		Received:      stock.EventsReceivedCounter.WithLabelValues(g, r),
		Dispatched:    stock.EventsCounter.WithLabelValues(g, r),
		InitialEvents: stock.InitCounter.WithLabelValues(g, r),
		Terminated:    stock.TerminatedWatchersCounter.WithLabelValues(g, r),
		Resync:        stock.NewResyncMetrics(gr),
	}
}

// Release removes our series for the resource, if this was their last holder.
func (r *Resource) Release() {
	users.Lock()
	defer users.Unlock()
	if users.count[r.GroupResource]--; users.count[r.GroupResource] > 0 {
		return
	}
	delete(users.count, r.GroupResource)
	labels := prometheus.Labels{"group": r.Group, "resource": r.Resource}
	for _, g := range gauges {
		if g.IsCreated() {
			g.DeletePartialMatch(labels)
		}
	}
	for _, c := range counters {
		if c.IsCreated() {
			c.DeletePartialMatch(labels)
		}
	}
}

// Reduced returns the gauge of a reduced mode.
func (r *Resource) Reduced(mode string) metrics.GaugeMetric {
	return reduced.WithLabelValues(r.Group, r.Resource, mode)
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
