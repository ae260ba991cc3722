package suite

import (
	"github.com/crowsnest/crowsnest/bench/internal/dataset"
	"github.com/crowsnest/crowsnest/bench/internal/report"
)

// A scenario is what one contender process does. Its steps share the process, so one that needs a
// cold cache comes first, and the others warm up what they need.
type scenario struct {
	shapes []dataset.Shape
	// resize, unless nil, changes the dataset.
	resize func(dataset.Dataset) dataset.Dataset
	// noisy scenarios are repeated if there is time.
	noisy bool
	// whole runs a real kube-apiserver, in place of one store in the contender process.
	whole bool
	// limited sets its memory as the guide to sizing does.
	limited bool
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
	// extended lists the shapes that take the step only with Options.Extended.
	extended []dataset.Shape
	// oursOnly leaves stock out.
	oursOnly bool
	// cumulative steps measure what the steps before them have left, so they bring those with them.
	cumulative bool
	// needsPods leaves the step out if a user's objects are of another kind.
	needsPods bool
}

type row struct {
	id, title string
	unit      report.Unit
}

var (
	typed  = []dataset.Shape{dataset.Typed}
	custom = []dataset.Shape{dataset.Unstructured}
	pods   = []dataset.Shape{dataset.Typed, dataset.Unstructured}
)

// A section is a table of the report.
type section struct {
	title     string
	scenarios []scenario
}

// sections is the whole benchmark, in the order in which it runs and is reported.
var sections = []section{
	{"A running cluster", []scenario{
		{shapes: typed, resize: inCluster("running", 1), noisy: true, whole: true, steps: []step{{run: runningCluster(clusterTime), needsPods: true, rows: []row{
			{"cluster-memory", "Running cluster: live heap plus stacks", report.Bytes},
			{"cluster-rss", "Running cluster: peak RSS", report.Bytes},
			{"cluster-cpu", "Running cluster: CPU per second", report.Seconds},
			{"cluster-watch", "Memory of one open watch, with its share of a connection", report.Bytes},
		}}}},
		{shapes: typed, resize: inCluster("large", 3), whole: true, steps: []step{{run: runningCluster(clusterTime), needsPods: true, rows: []row{
			{"cluster-large-memory", "Three times the nodes and Pods: live heap plus stacks", report.Bytes},
			{"cluster-large-rss", "Three times the nodes and Pods: peak RSS", report.Bytes},
			{"cluster-large-cpu", "Three times the nodes and Pods: CPU per second", report.Seconds},
		}}}},
		{shapes: typed, resize: inCluster("small", 0.05), whole: true, steps: []step{{run: runningCluster(clusterTime / 2), needsPods: true, rows: []row{
			{"cluster-small-memory", "A twentieth of the nodes and Pods: live heap plus stacks", report.Bytes},
			{"cluster-small-rss", "A twentieth of the nodes and Pods: peak RSS", report.Bytes},
			{"cluster-small-cpu", "A twentieth of the nodes and Pods: CPU per second", report.Seconds},
		}}}},
		{shapes: typed, resize: inCluster("secret", 1), noisy: true, whole: true, steps: []step{{run: clusterSecret, needsPods: true, rows: []row{
			{"cluster-secret", "CPU of a kubelet's get of a Secret", report.Seconds},
		}}}},
	}},
	{"A whole kube-apiserver", []scenario{
		{shapes: pods, noisy: true, whole: true, steps: []step{
			{run: kubeHeap, rows: []row{{"kube-heap-rest", "Server's live heap before any read", report.Bytes}}},
			{run: kubeFirst(jsonList), rows: []row{{"kube-first", "CPU of the first list of all", report.Seconds}}},
			{run: kubeRepeated(jsonList, 5), rows: []row{{"kube-lists", "CPU of 5 concurrent lists", report.Seconds}}},
			{run: kubeRepeated(jsonList.plain(), 5), rows: []row{{"kube-lists-plain", "CPU of 5 concurrent lists, no gzip", report.Seconds}}},
			{run: kubeRepeated(jsonList.paged(), 1), rows: []row{{"kube-pages", "CPU of a list in pages of 500", report.Seconds}}},
			{run: kubeChanged, rows: []row{{"kube-changed", "CPU of a list after 1% of the objects changed", report.Seconds}}},
			{run: kubeFirst(jsonWatchList), rows: []row{{"kube-first-watchlist", "CPU of the first watch-list", report.Seconds}}},
			{run: kubeRepeated(jsonWatchList, 5), rows: []row{{"kube-watchlists", "CPU of 5 concurrent watch-lists", report.Seconds}}},
			{run: kubeRepeated(metadataList, 5), rows: []row{{"kube-metadata", "CPU of 5 concurrent metadata-only lists", report.Seconds}}},
			{run: kubeFirst(protobufList), shapes: typed, rows: []row{{"kube-first-proto", "CPU of the first protobuf list", report.Seconds}}},
			{run: kubeRepeated(protobufList, 5), shapes: typed, rows: []row{{"kube-proto", "CPU of 5 concurrent protobuf lists", report.Seconds}}},
			{run: kubeFirst(protobufWatchList), shapes: typed, rows: []row{{"kube-first-watchlist-proto", "CPU of the first protobuf watch-list", report.Seconds}}},
			{run: kubeRepeated(protobufWatchList, 5), shapes: typed, rows: []row{{"kube-watchlists-proto", "CPU of 5 concurrent protobuf watch-lists", report.Seconds}}},
			{run: kubeFirst(tableList.paged()), rows: []row{{"kube-first-table", "CPU of the first Table", report.Seconds}}},
			{run: kubeRepeated(tableList.paged(), 1), rows: []row{{"kube-table", "CPU of a Table in pages of 500, as kubectl get asks", report.Seconds}}},
			{run: kubeByNode, needsPods: true, rows: []row{{"kube-node", "CPU of a list of one node's 30 objects", report.Seconds}}},
			{run: kubeGets, rows: []row{{"kube-get", "CPU of a get", report.Seconds}}},
			{run: kubeHeap, cumulative: true, rows: []row{{"kube-heap-read", "Server's live heap after every kind of read", report.Bytes}}},
			{run: kubePeak, cumulative: true, rows: []row{{"kube-rss", "Server's peak RSS over every kind of read", report.Bytes}}},
			{run: kubeLive, rows: []row{{"kube-live", "CPU per live event, 400 watches that began as gzip watch-lists", report.Seconds}}},
			{run: kubeQuiet, shapes: typed, rows: []row{{"kube-quiet", "CPU per event for such watches, when it is the first after a quiet time", report.Seconds}}},
		}},
	}},
	{"The worst moment of a whole kube-apiserver, with half the objects", []scenario{
		{shapes: pods, resize: half, whole: true, steps: []step{
			{run: worstPeaks, rows: []row{
				{"worst-json", "Peak RSS after 4 JSON lists", report.Bytes},
				{"worst-rss", "Peak RSS after Tables, old revisions, curl and YAML too", report.Bytes},
			}},
			{run: worstRestart, oursOnly: true, cumulative: true, rows: []row{
				{"worst-restart", "Peak RSS of a restart under 10 paging clients ÷ the peak of the JSON lists", report.Times},
			}},
		}},
		{shapes: pods, resize: half, whole: true, steps: []step{{run: worstBurst, extended: custom, rows: []row{
			{"worst-burst", "Peak RSS when 4 lists follow a burst of 8 writes to each object", report.Bytes},
		}}}},
		{shapes: pods, resize: half, whole: true, limited: true, steps: []step{{run: worstLimited, oursOnly: true, rows: []row{
			{"worst-limited", "Peak RSS under every kind of read and a restart at once ÷ the guide's container", report.Times},
		}}}},
	}},
	{"The cache alone", []scenario{
		{shapes: dataset.Shapes, noisy: true, steps: []step{
			{run: afterFill, rows: []row{
				{"ready", "Cache alone: time until ready", report.Seconds},
				{"heap-fill", "Cache alone: live heap after the fill", report.Bytes},
			}},
			{run: ingest, rows: []row{
				{"ingest", "Cache alone: CPU per ingested write", report.Seconds},
				{"heap-updated", "Cache alone: live heap after a status update of each object", report.Bytes},
			}},
		}},
		{shapes: dataset.Shapes, noisy: true, steps: []step{
			{run: firstList, rows: []row{{"list-first", "Cache alone: CPU of the first full list", report.Seconds}}},
			{run: repeatedList, rows: []row{{"list-repeated", "Cache alone: CPU of a repeated full list", report.Seconds}}},
			{run: firstWatchList(jsonFormat), rows: []row{{"first-json", "Cache alone: CPU of the first watch-list", report.Seconds}}},
			{run: firstWatchList(protobufFormat), shapes: typed, rows: []row{{"first-proto", "Cache alone: CPU of the first protobuf watch-list", report.Seconds}}},
			{run: consistentLists, shapes: pods, extended: custom, rows: []row{{"consistent-p50", "Cache alone: median latency of a consistent list", report.Seconds}}},
			{run: fanOut, shapes: pods, extended: custom, rows: []row{{"fanout", "Cache alone: CPU per event, 2,000 unfiltered watchers", report.Seconds}}},
			{run: selective, shapes: pods, extended: custom, rows: []row{{"selective", "Cache alone: CPU per write, 10,000 selective watchers", report.Seconds}}},
			{run: updates, shapes: pods, rows: []row{{"updates", "Cache alone: time per update, with 8 callers at once", report.Seconds}}},
		}},
	}},
	{"The cache alone, over the stock etcd store as its backend", []scenario{
		{shapes: pods, noisy: true, backend: true, steps: []step{
			{run: afterFill, extended: custom, rows: []row{
				{"backend-ready", "Over a backend: time until ready", report.Seconds},
				{"backend-heap", "Over a backend: live heap after the fill", report.Bytes},
			}},
			{run: ingest, extended: custom, rows: []row{
				{"backend-ingest", "Over a backend: CPU per ingested write", report.Seconds},
				{"backend-updated", "Over a backend: live heap after a status update of each object", report.Bytes},
			}},
		}},
	}},
	{"A controller in the server's process: a loopback informer on stock, a subscriber on Crowsnest", []scenario{
		{shapes: typed, steps: []step{{run: inProcess, needsPods: true, rows: []row{
			{"subscriber-heap", "In-process handler: heap added once synced", report.Bytes},
			{"subscriber-sync", "In-process handler: CPU until synced", report.Seconds},
		}}}},
	}},
}

func half(d dataset.Dataset) dataset.Dataset {
	d.Objects = max(d.Objects/2, 1)
	return d
}
