package suite

import (
	"slices"

	"github.com/crowsnest/crowsnest/bench/internal/dataset"
	"github.com/crowsnest/crowsnest/bench/internal/report"
)

// A scenario is what one contender process does. Its steps share the process, so one that needs a
// cold cache comes first, and the others warm up what they need.
type scenario struct {
	shapes []dataset.Shape
	// resize, unless nil, changes the dataset.
	resize func(dataset.Dataset) dataset.Dataset
	// whole runs a real kube-apiserver, in place of one store in the contender process.
	whole bool
	// limited sets its memory as the guide to sizing does.
	limited bool
	// costly lists the contenders for which every step is costly.
	costly []report.Contender
	// tightBudget sets Crowsnest's memory budget to half of the stored bytes.
	tightBudget bool
	// backend puts Crowsnest over the stock etcd store, which the stock cacher is over too.
	backend bool
	steps   []step
}

// A step does one piece of work, checks it and records a figure for each of its rows.
type step struct {
	run  func(*trial) error
	rows []row
	// shapes, unless nil, narrows the scenario's.
	shapes []dataset.Shape
	// contenders defaults to stock and Crowsnest.
	contenders []report.Contender
	// costly lists the contenders that take the step only Options.CostlyRepetitions times.
	costly []report.Contender
	// extended lists the contenders that take the step only with Options.Extended.
	extended []report.Contender
	// cumulative steps measure what the steps before them have left, so they bring those with them.
	cumulative bool
	// needsPods leaves the step out if a user's objects are of another kind.
	needsPods bool
}

type row struct {
	id, title string
	unit      report.Unit
	targets   targets
}

type targets map[dataset.Shape]float64

func target(typed, unstructured float64) targets {
	return targets{dataset.Typed: typed, dataset.Unstructured: unstructured}
}

// and adds the target for a further shape.
func (t targets) and(shape dataset.Shape, target float64) targets {
	t[shape] = target
	return t
}

// flat is the most by which a cost may grow and still be called unchanged.
const flat = 2

var (
	typed     = []dataset.Shape{dataset.Typed}
	custom    = []dataset.Shape{dataset.Unstructured}
	small     = []dataset.Shape{dataset.Small}
	pods      = []dataset.Shape{dataset.Typed, dataset.Unstructured}
	noWorse   = targets{dataset.Small: 1}
	staysFlat = targets{dataset.Typed: flat, dataset.Small: flat}

	aThirdMore = target(1.33, 1.33)

	stockOnly    = []report.Contender{report.Stock}
	oursOnly     = []report.Contender{report.Crowsnest}
	caches       = []report.Contender{report.Stock, report.Crowsnest}
	withUncached = append(slices.Clip(caches), report.Uncached)
	withLimit    = append(slices.Clip(caches), report.Limit)
)

// A section is a table of the report.
type section struct {
	title     string
	scenarios []scenario
}

// sections is the whole benchmark, in the order in which it runs and is reported.
var sections = []section{
	{"A running cluster", []scenario{
		{shapes: typed, resize: inCluster("running", 1), whole: true, costly: caches, steps: []step{{run: runningCluster, needsPods: true, rows: []row{
			{"cluster-memory", "Running cluster: live heap plus stacks", report.Bytes, target(2, 0)},
			{"cluster-rss", "Running cluster: peak RSS", report.Bytes, target(1.8, 0)},
			{"cluster-cpu", "Running cluster: CPU per second", report.Seconds, target(1.2, 0)},
			{"cluster-watch", "Memory of one open watch, with its share of a connection", report.Bytes, target(1.5, 0)},
		}}, {run: clusterFrames, needsPods: true, contenders: oursOnly, cumulative: true, rows: []row{
			{"cluster-frames", "Running cluster: the encoded frames of recent events", report.Bytes, nil},
		}}}},
		{shapes: typed, resize: inCluster("large", 3), whole: true, costly: caches, steps: []step{{run: runningCluster, needsPods: true, rows: []row{
			{"cluster-large-memory", "Three times the nodes and Pods: live heap plus stacks", report.Bytes, target(2, 0)},
			{"cluster-large-rss", "Three times the nodes and Pods: peak RSS", report.Bytes, target(1.8, 0)},
			{"cluster-large-cpu", "Three times the nodes and Pods: CPU per second", report.Seconds, target(1.2, 0)},
		}}}},
		{shapes: typed, resize: inCluster("small", 0.05), whole: true, costly: caches, steps: []step{{run: runningCluster, needsPods: true, rows: []row{
			{"cluster-small-memory", "A twentieth of the nodes and Pods: live heap plus stacks", report.Bytes, nil},
			{"cluster-small-rss", "A twentieth of the nodes and Pods: peak RSS", report.Bytes, nil},
			{"cluster-small-cpu", "A twentieth of the nodes and Pods: CPU per second", report.Seconds, nil},
		}}}},
		{shapes: typed, resize: inCluster("credentials", 1), whole: true, steps: []step{{run: clusterCredentials, needsPods: true, rows: []row{
			{"cluster-token", "CPU of a get with a new token that is bound to a Pod", report.Seconds, target(0.95, 0)},
			{"cluster-secret", "CPU of a kubelet's get of a Secret", report.Seconds, target(0.95, 0)},
		}}}},
	}},
	{"A whole kube-apiserver", []scenario{
		{shapes: pods, whole: true, costly: stockOnly, steps: []step{
			{run: kubeHeap, rows: []row{
				{"kube-heap-rest", "Server's live heap before any read", report.Bytes, target(2.7, 0)},
			}},
			{run: kubeFirst(jsonList), rows: []row{
				{"kube-first", "CPU of the first list of all", report.Seconds, target(1, 1)},
			}},
			{run: kubeRepeated(jsonList, 5), contenders: withLimit, rows: []row{
				{"kube-lists", "CPU of 5 concurrent lists", report.Seconds, target(15, 40)},
			}},
			{run: kubeRepeated(jsonList.plain(), 5), contenders: withLimit, rows: []row{
				{"kube-lists-plain", "CPU of 5 concurrent lists, no gzip", report.Seconds, nil},
			}},
			{run: kubeRepeated(jsonList.paged(), 1), rows: []row{
				{"kube-pages", "CPU of a list in pages of 500", report.Seconds, target(5, 12)},
			}},
			{run: kubeChanged, rows: []row{
				{"kube-changed", "CPU of a list after 1% of the objects changed", report.Seconds, target(5, 12)},
			}},
			{run: kubeFirst(jsonWatchList), rows: []row{
				{"kube-first-watchlist", "CPU of the first watch-list", report.Seconds, target(1, 1)},
			}},
			{run: kubeRepeated(jsonWatchList, 5), contenders: withLimit, rows: []row{
				{"kube-watchlists", "CPU of 5 concurrent watch-lists", report.Seconds, target(20, 25)},
			}},
			{run: kubeRepeated(jsonWatchList.plain(), 5), contenders: withLimit, rows: []row{
				{"kube-watchlists-plain", "CPU of 5 concurrent watch-lists, no gzip", report.Seconds, nil},
			}},
			{run: kubeRepeated(metadataList, 5), contenders: withLimit, rows: []row{
				{"kube-metadata", "CPU of 5 concurrent metadata-only lists", report.Seconds, target(15, 40)},
			}},
			{run: kubeFirst(protobufList), shapes: typed, rows: []row{
				{"kube-first-proto", "CPU of the first protobuf list", report.Seconds, nil},
			}},
			{run: kubeRepeated(protobufList, 5), shapes: typed, contenders: withLimit, rows: []row{
				{"kube-proto", "CPU of 5 concurrent protobuf lists", report.Seconds, target(6, 0)},
			}},
			{run: kubeRepeated(protobufWatchList, 5), shapes: typed, contenders: withLimit, rows: []row{
				{"kube-watchlists-proto", "CPU of 5 concurrent protobuf watch-lists", report.Seconds, nil},
			}},
			{run: kubeRepeated(tableList.paged(), 1), rows: []row{
				{"kube-table", "CPU of a Table in pages of 500, as kubectl get asks", report.Seconds, target(1.2, 1.2)},
			}},
			{run: kubeByNode, needsPods: true, rows: []row{
				{"kube-node", "CPU of a list of one node's 30 objects", report.Seconds, nil},
			}},
			{run: kubeGets, rows: []row{
				{"kube-get", "CPU of a get", report.Seconds, target(1, 1.3)},
			}},
			{run: kubeHeap, cumulative: true, rows: []row{
				{"kube-heap-read", "Server's live heap after every kind of read", report.Bytes, target(2.2, 5.5)},
			}},
			{run: kubeAfterIdle, costly: caches, rows: []row{
				{"kube-idle", "CPU of a list after 45 idle seconds", report.Seconds, target(10, 30)},
			}},
			{run: kubePeak, cumulative: true, rows: []row{
				{"kube-rss", "Server's peak RSS over every kind of read", report.Bytes, target(2.7, 5)},
			}},
		}},
		{shapes: pods, whole: true, costly: stockOnly, steps: []step{
			{run: kubeLive, rows: []row{
				{"kube-live", "CPU per live event, 400 watches that began as gzip watch-lists", report.Seconds, target(1.7, 1.7)},
			}},
			{run: kubeQuiet, shapes: typed, rows: []row{
				{"kube-quiet", "CPU per event for such watches, when it is the first after a quiet time", report.Seconds, nil},
			}},
		}},
	}},
	{"The worst moment of a whole kube-apiserver", []scenario{
		{shapes: pods, resize: half, whole: true, costly: stockOnly, steps: []step{
			{run: worstPeaks, rows: []row{
				{"worst-json", "Peak RSS with half the objects, after 4 JSON lists", report.Bytes, nil},
				{"worst-tables", "Then after 4 unpaged Tables", report.Bytes, nil},
				{"worst-exact", "Then after 4 exact lists from before the fill", report.Bytes, nil},
				{"worst-indented", "Then after 2 indented lists, as curl gets", report.Bytes, nil},
				{"worst-rss", "Peak RSS after all of those and a YAML list", report.Bytes, target(7, 9)},
			}},
			{run: worstGrowth, contenders: oursOnly, cumulative: true, rows: []row{
				{"worst-added", "What those add to the peak of the JSON lists", report.Bytes, nil},
				{"worst-growth", "That peak ÷ the peak of the JSON lists", report.Times, aThirdMore},
			}},
			{run: worstRestart, contenders: oursOnly, cumulative: true, rows: []row{
				{"worst-restart", "Peak RSS of a restart under 10 paging clients ÷ the peak of the JSON lists", report.Times, aThirdMore},
			}},
		}},
		{shapes: pods, resize: half, whole: true, costly: caches, steps: []step{
			{run: worstBurst, rows: []row{
				{"worst-burst", "Peak RSS when 4 lists follow a burst of 8 writes to each object", report.Bytes, nil},
			}},
		}},
		{shapes: pods, resize: half, whole: true, limited: true, costly: caches, steps: []step{
			{run: worstLimited, contenders: oursOnly, rows: []row{
				{"worst-limited", "Peak RSS under every kind of read and a restart at once ÷ the guide's container", report.Times, target(1, 1)},
			}},
		}},
		{shapes: pods, resize: times(5), whole: true, costly: caches, steps: []step{
			{run: worstAtScale, contenders: oursOnly, rows: []row{
				{"worst-added-large", "What those add with ten times as many objects", report.Bytes, nil},
				{"worst-growth-large", "That peak ÷ the peak of the JSON lists, with ten times as many", report.Times, aThirdMore},
			}},
		}},
	}},
	{"The cache alone: memory and writes", []scenario{
		{shapes: dataset.Shapes, steps: []step{
			{run: afterFill, rows: []row{
				{"ready", "Time until ready", report.Seconds, target(1, 1.2)},
				{"heap-fill", "Live heap after the fill", report.Bytes, target(8, 32).and(dataset.Small, 4).and(dataset.Secrets, 1)},
				{"gc", "CPU of one garbage collection", report.Seconds, target(5, 15)},
				{"heap-stored", "Live heap after the fill ÷ stored bytes", report.Times, target(1.5, 1.5)},
			}},
			{run: ingest, rows: []row{
				{"ingest", "CPU per ingested write", report.Seconds, target(1, 1.2)},
				{"heap-updated", "Live heap after a status update of each object", report.Bytes, target(11, 45)},
			}},
			{run: gets, shapes: pods, contenders: report.Contenders, rows: []row{
				{"gets", "Consistent gets per second, 8 callers", report.PerSecond, target(0.95, 0.95)},
			}},
			{run: updates, shapes: pods, contenders: withUncached, rows: []row{
				{"updates", "Updates per second, 8 callers", report.PerSecond, target(0.95, 0.95)},
			}},
		}},
		{shapes: pods, tightBudget: true, steps: []step{
			{run: rewriteFiveTimes, contenders: oursOnly, costly: oursOnly, rows: []row{
				{"heap-rewritten", "Live heap after five rewrites ÷ stored bytes, with a budget of half the stored bytes", report.Times, target(1.5, 1.5)},
			}},
		}},
	}},
	{"The cache alone: lists", []scenario{
		{shapes: dataset.Shapes, steps: []step{
			{run: firstList(jsonFormat), rows: []row{
				{"list-first", "CPU of the first full list, cold, JSON", report.Seconds, target(0.5, 0.5)},
			}},
			{run: repeatedList, contenders: withUncached, rows: []row{
				{"list-repeated", "CPU of a repeated full list, JSON", report.Seconds, target(0.5, 0.5)},
				{"heap-listed", "Live heap right after repeated full lists", report.Bytes, target(8, 30).and(dataset.Secrets, 0.7)},
			}},
			{run: labelList, shapes: pods, contenders: withUncached, rows: []row{
				{"list-label", "CPU per label list that matches one object", report.Seconds, target(30, 30)},
			}},
			{run: consistentLists(atRandom), shapes: pods, contenders: report.Contenders, rows: []row{
				{"consistent-p50", "Consistent list latency, 8 readers at random times: p50", report.Seconds, target(30, 30)},
				{"consistent-p99", "Consistent list latency, 8 readers at random times: p99", report.Seconds, target(20, 20)},
			}},
			{run: consistentLists(polling), shapes: pods, contenders: report.Contenders, rows: []row{
				{"polling-p50", "Consistent list latency, 8 readers that poll: p50", report.Seconds, target(30, 30)},
				{"polling-p99", "Consistent list latency, 8 readers that poll: p99", report.Seconds, target(20, 20)},
			}},
		}},
	}},
	{"The cache alone: watches", []scenario{
		{shapes: dataset.Shapes, steps: []step{
			{run: firstClient(jsonFormat), rows: []row{
				{"first-json", "CPU of the first watch-list client, cold, JSON", report.Seconds, target(0.5, 0.5)},
			}},
			{run: moreClients(jsonFormat), costly: stockOnly, rows: []row{
				{"sink-json", "CPU of 5 more watch-list clients, JSON, into a sink", report.Seconds, target(40, 40)},
				{"heap-json", "Live heap right after JSON watch-lists", report.Bytes, target(4, 15).and(dataset.Secrets, 0.7)},
			}},
			{run: storm, shapes: pods, rows: []row{
				{"storm-p99", "Commit-to-delivery p99, 1,000 watchers, during a watch-list storm, warm", report.Seconds, target(2, 2)},
			}},
			{run: fanOut(steady), shapes: pods, contenders: withLimit, rows: []row{
				{"fanout", "CPU per delivered event, 2,000 unfiltered watchers, steady writes", report.Seconds, target(4, 4)},
			}},
			{run: fanOut(burst), shapes: pods, contenders: withLimit, rows: []row{
				{"fanout-burst", "CPU per delivered event, 2,000 unfiltered watchers, a burst of writes", report.Seconds, target(4, 4)},
			}},
			{run: selective, shapes: pods, rows: []row{
				{"selective", "CPU per write, 10,000 watchers with distinct label selectors", report.Seconds, target(30, 30)},
			}},
		}},
		{shapes: typed, steps: []step{
			{run: firstClient(protobufFormat), rows: []row{
				{"first-proto", "CPU of the first watch-list client, cold, protobuf", report.Seconds, nil},
			}},
			{run: moreClients(protobufFormat), costly: stockOnly, rows: []row{
				{"sink-proto", "CPU of 5 more watch-list clients, protobuf, into a sink", report.Seconds, target(10, 0)},
				{"heap-proto", "Live heap right after protobuf watch-lists", report.Bytes, target(4, 0)},
			}},
			{run: slowWatchers, costly: caches, extended: stockOnly, rows: []row{
				{"slow-p99", "A healthy watcher's p99 beside a paused and a never-reading one ÷ alone", report.Times, staysFlat},
			}},
		}},
	}},
	{"The cache alone, over the stock etcd store as its backend", []scenario{
		{shapes: pods, backend: true, steps: []step{
			{run: afterBackendFill, rows: []row{
				{"backend-ready", "Over a backend: time until ready", report.Seconds, nil},
				{"backend-heap", "Over a backend: live heap after the fill", report.Bytes, target(8, 30)},
			}},
			{run: ingest, rows: []row{
				{"backend-ingest", "Over a backend: CPU per ingested write", report.Seconds, nil},
				{"backend-updated", "Over a backend: live heap after a status update of each object", report.Bytes, nil},
			}},
		}},
	}},
	{"A controller in the server's process: a loopback informer on stock, a subscriber on Crowsnest", []scenario{
		{shapes: pods, costly: caches, steps: []step{{run: inProcess, needsPods: true, rows: []row{
			{"subscriber-heap", "In-process handler: heap added once synced", report.Bytes, target(10, 10)},
			{"subscriber-sync", "In-process handler: CPU until synced", report.Seconds, nil},
			{"subscriber-p50", "In-process handler: latency from commit, p50", report.Seconds, nil},
			{"subscriber-p99", "In-process handler: latency from commit, p99", report.Seconds, nil},
		}}}},
	}},
	{"Load on etcd, and one client's effect on another", []scenario{
		{shapes: small, costly: caches, steps: []step{
			{run: idleResources, rows: []row{
				{"idle", "CPU of server and etcd per second, 1,000 unused resources", report.Seconds, noWorse},
			}},
		}},
		{shapes: small, resize: bulkDataset, steps: []step{
			{run: bulkDeletion, rows: []row{
				{"bulk-cpu", "CPU of server and etcd for a deletion of 40,000 keys", report.Seconds, noWorse},
				{"bulk-wait", "Time from that deletion until the next write is served", report.Seconds, nil},
			}},
		}},
		{shapes: small, steps: []step{
			{run: heavySelector, rows: []row{
				{"heavy-selector", "Delay of an event beside another namespace's heavy selector", report.Seconds, noWorse},
			}},
		}},
	}},
	{"Growth", []scenario{
		growth(growWatchers,
			row{"growth-fanout", "CPU per delivered event, 2,000 unfiltered watchers ÷ 200", report.Times, staysFlat},
			row{"growth-selective", "CPU per write, 10,000 selective watchers ÷ 1,000", report.Times, staysFlat}),
		growth(growObjects,
			row{"growth-fill", "CPU of the fill per object, ten times the objects", report.Times, staysFlat},
			row{"growth-heap", "Live heap per object, ten times the objects", report.Times, staysFlat},
			row{"growth-watchlist", "CPU per initial event, ten times the objects", report.Times, staysFlat},
			row{"growth-list", "CPU per item of a full list, ten times the objects", report.Times, staysFlat},
			row{"growth-page", "CPU per page of 500, ten times the objects", report.Times, staysFlat},
			row{"growth-match", "CPU per label list that matches 10, ten times the objects", report.Times, staysFlat},
			row{"growth-ingest", "CPU per ingested write, ten times the objects", report.Times, staysFlat}),
	}},
	{"Ten times the objects in a whole kube-apiserver", []scenario{
		{shapes: custom, resize: times(10), whole: true, costly: caches, steps: []step{
			{run: kubeAtScale, contenders: oursOnly, rows: []row{
				{"scale-rss", "Server's peak RSS, 20 concurrent lists from a cold start", report.Bytes, target(0, 1.5e9)},
				{"scale-cpu", "CPU of those lists", report.Seconds, nil},
				{"scale-heap", "Server's live heap after them", report.Bytes, nil},
			}},
		}},
	}},
	{"Millions of small objects", []scenario{
		{shapes: small, costly: caches, steps: []step{
			{run: writerRate, contenders: oursOnly, rows: []row{
				{"writer", "Events applied with 1,000,000 held, 100 at a time", report.PerSecond, targets{dataset.Small: 100_000}},
				{"writer-single", "Events applied with 1,000,000 held, one at a time", report.PerSecond, nil},
			}},
		}},
		{shapes: small, resize: times(300), costly: caches, steps: []step{
			{run: huge, contenders: oursOnly, rows: []row{
				{"huge-ready", "Time until ready with 3,000,000", report.Seconds, nil},
				{"huge-heap", "Live heap after the fill", report.Bytes, nil},
				{"huge-selective", "CPU per write, 50,000 watchers with distinct label selectors", report.Seconds, nil},
				{"huge-rss", "Peak RSS, with those watchers", report.Bytes, nil},
			}},
		}},
	}},
}

// times multiplies the number of objects, up to the most that the benchmark stores.
func times(n int) func(dataset.Dataset) dataset.Dataset {
	return func(d dataset.Dataset) dataset.Dataset {
		d.Objects = min(d.Objects*n, 3_000_000)
		return d
	}
}

// half leaves a whole server the objects that it needs for its checks.
func half(d dataset.Dataset) dataset.Dataset {
	d.Objects = max(d.Objects/2, 4*contentSample)
	return d
}

// growth is a scenario whose rows compare a cache with itself, so that stock is only context.
func growth(run func(*trial) error, rows ...row) scenario {
	return scenario{shapes: small, steps: []step{{run: run, costly: caches, extended: stockOnly, rows: rows}}}
}
