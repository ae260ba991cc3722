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
	// multiple, unless zero, multiplies the number of objects.
	multiple int
	// shareLists is server.Config.ShareLists.
	shareLists bool
	// tightBudget sets Crowsnest's memory budget to half of the stored bytes.
	tightBudget bool
	steps       []step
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

// flat is the most by which a cost may grow and still be called unchanged.
const flat = 2

var (
	typed     = []dataset.Shape{dataset.Typed}
	small     = []dataset.Shape{dataset.Small}
	pods      = []dataset.Shape{dataset.Typed, dataset.Unstructured}
	staysFlat = targets{dataset.Typed: flat, dataset.Small: flat}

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
	{"Memory and writes", []scenario{
		{shapes: dataset.Shapes, steps: []step{
			{run: afterFill, rows: []row{
				{"ready", "Time until ready", report.Seconds, target(1.2, 1.2)},
				{"heap-fill", "Live heap after the fill", report.Bytes, target(4, 15)},
				{"gc", "CPU of one garbage collection", report.Seconds, target(5, 15)},
				{"heap-stored", "Live heap after the fill ÷ stored bytes", report.Times, target(1.5, 1.5)},
			}},
			{run: ingest, rows: []row{
				{"ingest", "CPU per ingested write", report.Seconds, target(1.2, 1.2)},
				{"heap-updated", "Live heap after each object is updated once", report.Bytes, target(4, 15)},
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
	{"Lists", []scenario{
		{shapes: dataset.Shapes, steps: []step{
			{run: firstList(jsonFormat), rows: []row{
				{"list-first", "CPU of the first full list, cold, JSON", report.Seconds, target(0.5, 0.5)},
			}},
			{run: repeatedList, contenders: withUncached, rows: []row{
				{"list-repeated", "CPU of a repeated full list, JSON", report.Seconds, target(0.95, 0.95)},
				{"heap-listed", "Live heap while full lists keep the cache warm", report.Bytes, nil},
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
		{shapes: typed, steps: []step{
			{run: firstList(protobufFormat), costly: caches, rows: []row{
				{"list-first-proto", "CPU of the first full list, cold, protobuf", report.Seconds, nil},
			}},
		}},
	}},
	{"Watches", []scenario{
		{shapes: dataset.Shapes, steps: []step{
			{run: firstClient(jsonFormat), rows: []row{
				{"first-json", "CPU of the first watch-list client, cold, JSON", report.Seconds, target(0.5, 0.5)},
			}},
			{run: moreClients(jsonFormat), costly: stockOnly, rows: []row{
				{"sink-json", "CPU of 20 more watch-list clients, JSON, into a sink", report.Seconds, target(40, 40)},
				{"heap-json", "Live heap while JSON watch-lists keep the cache warm", report.Bytes, nil},
			}},
			{run: overTLS(jsonFormat, plain, warm), shapes: pods, contenders: withLimit, costly: stockOnly, rows: []row{
				{"tls-json", "CPU of 5 more watch-list clients, JSON, over TLS", report.Seconds, target(6, 6)},
			}},
			{run: overTLS(jsonFormat, gzipped, warm), shapes: pods, contenders: withLimit, costly: caches, rows: []row{
				{"tls-json-gzip", "CPU of 5 more watch-list clients, JSON, over TLS, gzip", report.Seconds, nil},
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
				{"sink-proto", "CPU of 20 more watch-list clients, protobuf, into a sink", report.Seconds, target(10, 0)},
				{"heap-proto", "Live heap while protobuf watch-lists keep the cache warm", report.Bytes, nil},
			}},
			{run: overTLS(protobufFormat, plain, warm), contenders: withLimit, rows: []row{
				{"tls-proto", "CPU of 5 more watch-list clients, protobuf, over TLS", report.Seconds, target(1.7, 0)},
			}},
			{run: overTLS(protobufFormat, gzipped, warm), contenders: withLimit, costly: caches, rows: []row{
				{"tls-proto-gzip", "CPU of 5 more watch-list clients, protobuf, over TLS, gzip", report.Seconds, nil},
			}},
			{run: slowWatchers, costly: caches, extended: stockOnly, rows: []row{
				{"slow-p99", "A healthy watcher's p99 beside a paused and a never-reading one ÷ alone", report.Times, staysFlat},
			}},
		}},
	}},
	{"Over the wire from a cold cache", []scenario{
		once(pods, overTLS(jsonFormat, plain, cold), row{"cold-json", "CPU of the first 5 watch-list clients, JSON, over TLS", report.Seconds, nil}),
		once(pods, overTLS(jsonFormat, gzipped, cold), row{"cold-json-gzip", "CPU of the first 5 watch-list clients, JSON, over TLS, gzip", report.Seconds, nil}),
		once(typed, overTLS(protobufFormat, plain, cold), row{"cold-proto", "CPU of the first 5 watch-list clients, protobuf, over TLS", report.Seconds, nil}),
		once(typed, overTLS(protobufFormat, gzipped, cold), row{"cold-proto-gzip", "CPU of the first 5 watch-list clients, protobuf, over TLS, gzip", report.Seconds, nil}),
	}},
	{"Peak memory", []scenario{
		{shapes: pods, shareLists: true, steps: []step{
			{run: peakOfLists, costly: caches, rows: []row{
				{"rss-lists", "Peak RSS during 20 concurrent full lists", report.Bytes, target(1, 1)},
			}},
		}},
		once(pods, peakOfWatchLists, row{"rss-watchlists", "Peak RSS during 50 concurrent watch-lists", report.Bytes, target(1, 1)}),
	}},
	{"A controller in the server's process: a loopback informer on stock, a subscriber on Crowsnest", []scenario{
		once(pods, inProcess,
			row{"subscriber-heap", "In-process handler: heap added once synced", report.Bytes, target(10, 10)},
			row{"subscriber-sync", "In-process handler: CPU until synced", report.Seconds, nil},
			row{"subscriber-p50", "In-process handler: latency from commit, p50", report.Seconds, nil},
			row{"subscriber-p99", "In-process handler: latency from commit, p99", report.Seconds, nil}),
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
	{"A hundred times the objects", []scenario{
		{shapes: small, multiple: 100, steps: []step{
			{run: huge, costly: caches, extended: stockOnly, rows: []row{
				{"huge-ready", "Time until ready", report.Seconds, nil},
				{"huge-heap", "Live heap after the fill", report.Bytes, nil},
				{"huge-selective", "CPU per write, 50,000 watchers with distinct label selectors", report.Seconds, nil},
				{"huge-rss", "Peak RSS, with those watchers", report.Bytes, nil},
			}},
		}},
	}},
}

// once is a scenario of one costly step.
func once(shapes []dataset.Shape, run func(*trial) error, rows ...row) scenario {
	return scenario{shapes: shapes, steps: []step{{run: run, costly: caches, rows: rows}}}
}

// growth is a scenario whose rows compare a cache with itself, so that stock is only context.
func growth(run func(*trial) error, rows ...row) scenario {
	return scenario{shapes: small, steps: []step{{run: run, costly: caches, extended: stockOnly, rows: rows}}}
}
