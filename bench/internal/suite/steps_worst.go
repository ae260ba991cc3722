package suite

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/crowsnest/crowsnest/bench/internal/dataset"
	"github.com/crowsnest/crowsnest/bench/internal/report"
	"github.com/crowsnest/crowsnest/integration/localkube"
)

// A load is some clients that read all objects at once.
type load struct {
	reading
	clients int
}

// uncachedLoads are those for which no bytes are kept.
func (t *trial) uncachedLoads() []load {
	exact, indented := jsonList, jsonList.plain()
	exact.query, indented.query = fmt.Sprint("?resourceVersionMatch=Exact&resourceVersion=", t.beforeStart), "?pretty=true"
	return []load{{tableList, 4}, {exact, 4}, {indented, 2}, {yamlList, 1}}
}

// worstPeaks records the peak RSS after four JSON lists, and then after all the uncached loads.
func worstPeaks(t *trial) error {
	var peaks []float64
	for i, l := range append([]load{{jsonList, 4}}, t.uncachedLoads()...) {
		clients, err := t.clients(l.reading, l.clients)
		if err != nil {
			return err
		}
		// No collection is forced in between, unless for a profile.
		read := func() error { return t.ask("Read", clients, nil) }
		if t.Profiles == "" {
			err = read()
		} else {
			_, err = t.measure(fmt.Sprint(i), read)
		}
		peak, peakErr := peakRSS(t.kube.PID)
		if err := errors.Join(err, peakErr); err != nil {
			return err
		}
		peaks = append(peaks, peak)
	}
	t.ordinaryPeak = peaks[0]
	return t.record(peaks[0], peaks[len(peaks)-1])
}

// worstBurst lists when etcd has taken the writes, and the cache has not.
func worstBurst(t *trial) error {
	all := Writes{Dataset: t.Dataset, Indexes: sequence(t.Dataset.Objects, t.Dataset.Objects), Batched: true}
	for range 8 {
		if err := t.ask("Write", all, nil); err != nil {
			return err
		}
	}
	// Stock may list only a part of the last revision, so that has one key.
	if err := t.ask("Write", Writes{Dataset: t.Dataset, Indexes: []int{0}}, nil); err != nil {
		return err
	}
	if _, err := t.cpuOfOneRound(jsonList, 4); err != nil {
		return err
	}
	peak, err := peakRSS(t.kube.PID)
	return errors.Join(err, t.record(peak))
}

// relaunch replaces the server, and returns before the new one listens.
func (t *trial) relaunch() error {
	t.kube.Kill()
	config := t.kubeConfig()
	config.Identity = &t.kube.Identity
	next, err := localkube.Launch(config)
	if err == nil {
		t.kube = next
	}
	return err
}

// worstRestart has the clients knock from before the new process listens, so that they meet its fill.
func worstRestart(t *trial) error {
	clients, err := t.clients(jsonList.paged(), 10)
	if err == nil {
		err = t.relaunch()
	}
	if err != nil {
		return err
	}
	clients.Insistent = true
	if err := errors.Join(t.ask("Read", clients, nil), t.kube.AwaitReady(context.Background()), t.awaitFill()); err != nil {
		return err
	}
	peak, err := peakRSS(t.kube.PID)
	return errors.Join(err, t.recordQuotient(peak, t.ordinaryPeak))
}

// everyLoad is every kind of read.
func (t *trial) everyLoad() []load {
	return append(t.uncachedLoads(), load{jsonList, 2}, load{jsonList.plain(), 1}, load{jsonList.paged(), 4}, load{tableList.paged(), 1},
		load{metadataList, 1}, load{cborList, 1}, load{jsonWatchList, 2}, load{protobufOrJSONList, 1})
}

// sizing is the guide's sum in docs/performance.md, for everyLoad.
type sizing struct{ budget, goMemLimit, container int }

func (t *trial) sizing() sizing {
	const kb, mb = 1000, 1000_000
	objects, responses := t.Dataset.Objects, 0
	for _, l := range t.everyLoad() {
		responses += l.clients
	}
	budget := max(objects*4*kb/2, 16<<20) // four formats
	inUse := 60*mb + objects*13*kb/10 + budget + budget/4 + responses*4*mb + 15*mb
	if t.Dataset.Shape == dataset.Unstructured {
		inUse += 700 * kb
	} else {
		inUse += objects * 12 * kb / 10
	}
	goMemLimit := inUse * 3 / 2
	return sizing{budget: budget, goMemLimit: goMemLimit, container: goMemLimit*11/10 + 110*mb}
}

// worstLimited makes every kind of read at once. It does so again, and restarts the server under them.
func worstLimited(t *trial) error {
	readAll := func(insistent bool) error {
		loads := t.everyLoad()
		return parallel(len(loads), func(i int) error {
			clients, err := t.clients(loads[i].reading, loads[i].clients)
			if clients.Insistent = insistent; err != nil {
				return err
			}
			return t.ask("Read", clients, nil)
		})
	}
	if err := readAll(false); err != nil {
		return err
	}
	answered := make(chan error, 1)
	go func() { answered <- readAll(true) }()
	time.Sleep(t.long(time.Second))
	before, err := peakRSS(t.kube.PID)
	if err := errors.Join(err, t.relaunch(), <-answered, t.kube.AwaitReady(context.Background()), t.awaitFill()); err != nil {
		return err
	}
	after, err := peakRSS(t.kube.PID)
	peak, limit := max(before, after), float64(t.sizing().container)
	if err == nil && peak > limit {
		err = fmt.Errorf("a container of %s would have been killed at %s", report.Bytes.Format(limit), report.Bytes.Format(peak))
	}
	return errors.Join(err, t.recordQuotient(peak, limit))
}
