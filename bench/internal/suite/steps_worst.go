package suite

import (
	"context"
	"errors"
	"fmt"

	"github.com/crowsnest/crowsnest/bench/internal/report"
	"github.com/crowsnest/crowsnest/integration/localkube"
)

// A load is some clients that read all objects at once.
type load struct {
	reading
	clients int
}

// dearLoads are those for which no bytes are kept.
func (t *trial) dearLoads() []load {
	exact, indented := jsonList, jsonList.plain()
	exact.query, indented.query = fmt.Sprint("?resourceVersionMatch=Exact&resourceVersion=", t.beforeStart), "?pretty=true"
	return []load{{tableList, 4}, {exact, 4}, {indented, 2}, {yamlList, 1}}
}

// peaksAfter returns the peak RSS after four JSON lists, and then after each dear load.
func (t *trial) peaksAfter() (peaks []float64, err error) {
	for i, l := range append([]load{{jsonList, 4}}, t.dearLoads()...) {
		clients, err := t.clients(l.reading, l.clients)
		if err != nil {
			return nil, err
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
			return nil, err
		}
		peaks = append(peaks, peak)
	}
	t.ordinaryPeak, t.worstPeak = peaks[0], peaks[len(peaks)-1]
	return peaks, nil
}

func worstPeaks(t *trial) error {
	peaks, err := t.peaksAfter()
	if err != nil {
		return err
	}
	return t.record(peaks...)
}

func worstGrowth(t *trial) error {
	return errors.Join(t.record(t.worstPeak-t.ordinaryPeak), t.recordQuotient(1, report.Bytes, t.worstPeak, t.ordinaryPeak))
}

func worstAtScale(t *trial) error {
	if _, err := t.peaksAfter(); err != nil {
		return err
	}
	return worstGrowth(t)
}

// worstRestart has the clients knock from before the new process listens, so that they meet its fill.
func worstRestart(t *trial) (err error) {
	clients, err := t.clients(jsonList.paged(), 10)
	if err != nil {
		return err
	}
	t.kube.Kill()
	config := t.kubeConfig()
	config.Identity = &t.kube.Identity
	restarted, err := localkube.Launch(config)
	if err != nil {
		return err
	}
	t.kube, clients.Insistent = restarted, true
	if err := errors.Join(t.ask("Read", clients, nil), t.kube.AwaitReady(context.Background()), t.awaitFill()); err != nil {
		return err
	}
	peak, err := peakRSS(t.kube.PID)
	return errors.Join(err, t.recordQuotient(0, report.Bytes, peak, t.ordinaryPeak))
}
