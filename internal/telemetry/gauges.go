package telemetry

import (
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/component-base/metrics"

	"github.com/crowsnest/crowsnest/internal/memory"
)

var (
	memoryBytes = gauge("memory_bytes", "Bytes held, by kind.", "kind")
	watchers    = gauge("watchers", "Open watchers, by state: starting, live or lagging.", "state")
	unreadable  = gauge("unreadable_objects", "Stored values that cannot be decrypted or decoded.")
	ready       = gauge("ready", "Caches of the resource that are filled and serving.")
	behind      = gauge("behind", "Caches of the resource that cannot show that they are current.")
	reduced     = gauge("reduced", "Caches of the resource that work in a reduced mode, by mode.", "mode")
	budgetBytes = metrics.NewDesc(namespace+"_memory_budget_bytes", "The limit on all kinds of memory_bytes but entries and decoded, together.", nil, nil, metrics.ALPHA, "")
)

func gauge(name, help string, labels ...string) *metrics.Desc {
	return metrics.NewDesc(namespace+"_"+name, help, append([]string{"group", "resource"}, labels...), nil, metrics.ALPHA, "")
}

// Watchers counts open watchers by state.
type Watchers struct{ Starting, Live, Lagging int }

// Gauges is the state of one cache.
type Gauges struct {
	Watchers
	Memory        memory.Usage
	Unreadable    int
	Ready, Behind bool
	// Reduced says of each mode whether it is in force.
	Reduced map[string]bool
}

// collector reads the gauges when they are scraped, and adds up those of a resource's stores.
type collector struct{ metrics.BaseStableCollector }

func (*collector) DescribeWithStability(out chan<- *metrics.Desc) {
	for _, desc := range []*metrics.Desc{memoryBytes, watchers, unreadable, ready, behind, reduced, budgetBytes} {
		out <- desc
	}
}

func (*collector) CollectWithStability(out chan<- metrics.Metric) {
	type series struct {
		desc     *metrics.Desc
		resource schema.GroupResource
		label    string
	}
	sums, budgets, limit := map[series]int64{}, map[*memory.Budget]bool{}, int64(0)
	one := map[bool]int64{true: 1}
	open.Lock()
	resources := make([]Resource, len(open.resources))
	for i, r := range open.resources {
		resources[i] = Resource{GroupResource: r.GroupResource, budget: r.budget, gauges: r.gauges}
	}
	open.Unlock()
	for _, r := range resources {
		if !budgets[r.budget] {
			budgets[r.budget], limit = true, limit+r.budget.Limit()
		}
		if r.gauges == nil {
			continue
		}
		g, add := r.gauges(), func(desc *metrics.Desc, label string, n int64) { sums[series{desc, r.GroupResource, label}] += n }
		for kind, bytes := range g.Memory {
			add(memoryBytes, memory.Kind(kind).String(), bytes)
		}
		add(watchers, "starting", int64(g.Starting))
		add(watchers, "live", int64(g.Live))
		add(watchers, "lagging", int64(g.Lagging))
		add(unreadable, "", int64(g.Unreadable))
		add(ready, "", one[g.Ready])
		add(behind, "", one[g.Behind])
		for mode, on := range g.Reduced {
			add(reduced, mode, one[on])
		}
	}
	out <- metrics.NewLazyConstMetric(budgetBytes, metrics.GaugeValue, float64(limit))
	for s, sum := range sums {
		labels := []string{s.resource.Group, s.resource.Resource}
		if s.label != "" {
			labels = append(labels, s.label)
		}
		out <- metrics.NewLazyConstMetric(s.desc, metrics.GaugeValue, float64(sum), labels...)
	}
}
